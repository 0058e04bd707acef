import copy
import gc
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import tn_lightning as tnl
from tests.data.helpers import DRAWS, assert_same, global_state, ids, numbered
from tn_lightning._internal.pickling import Pickled
from tn_lightning.data.loading.workers import Workers, prefetch

pytestmark = pytest.mark.usefixtures("no_worker_left")
backends = pytest.mark.parametrize("backend", ["process", "thread"])


def forked(backend):
    """For what cannot be pickled, or leaves a worker no time to start. Python 3.14 would not fork."""
    return {"backend": backend, "start_method": "fork" if backend == "process" else None}


def loading(load, size=10):
    return tnl.ListDataset(range(size), load)


@pytest.mark.parametrize(
    "make",
    [
        tnl.DatasetIterator,
        lambda *a, **k: tnl.DatasetIterator(*a, **k, seed=0),
        lambda *a, **k: tnl.ParallelDatasetIterator(*a, **k, ordered=True),
        lambda *a, **k: tnl.ParallelDatasetIterator(*a, **k, ordered=True, backend="thread"),
        lambda *a, **k: tnl.ParallelDatasetIterator(*a, **k, num_workers=0),
    ],
)
def test_perm_then_transform_then_filter(make):
    iterator = make(range(6), perm=lambda i: 5 - i, transform=lambda x: x * 10, filter=lambda x: x >= 20)
    assert list(iterator) == list(iterator()) == [50, 40, 30, 20]
    with pytest.raises(TypeError, match="no length"):
        len(iterator)
    assert len(make(range(6))) == 6
    assert list(make([])) == []


def test_exec_reaches_the_dataset_beneath():
    iterator = tnl.DatasetIterator(numbered().split({"train": 7, "val": 3}).shuffle().batch(4))
    iterator.exec("select", "val")
    assert [sorted(batch["id"].tolist()) for batch in iterator] == [[7, 8, 9]]


@backends
@pytest.mark.parametrize("by_closure", [False, True])
def test_workers_follow_select_and_resample(backend, by_closure):
    def build(_=None):
        return numbered(30).split({"train": 10, "val": 20}).shuffle(seed=random.getrandbits(30))

    source = {"closure": build} if by_closure else {"dataset": build()}
    iterator = tnl.ParallelDatasetIterator(**source, backend=backend, ordered=True)
    assert sorted(ids(iterator)) == list(range(10))
    iterator.exec("select", "val")
    first = ids(iterator)
    iterator.exec("resample")
    second = ids(iterator)
    assert sorted(first) == sorted(second) == list(range(10, 30))
    assert first != second
    assert iterator.exec("size") == [20, 20]
    assert iterator.exec_single("size") == len(iterator) == 20


@backends
def test_init_and_closure_run_in_each_worker(backend):
    local = threading.local()

    class Own(tnl.Dataset):
        def __init__(self, worker_id):
            self.note = (worker_id, local.worker_id, "plain")

        def mark(self):
            self.note = (*self.note[:2], "marked")

        def size(self):
            return 8

        def get(self, index):
            time.sleep(0.01)
            assert local.worker_id == self.note[0]
            return self.note

    def init(worker_id):
        local.worker_id = worker_id

    iterator = tnl.ParallelDatasetIterator(closure=Own, init=init, **forked(backend))
    iterator.exec_single("mark")
    assert set(iterator) == {(0, 0, "marked"), (1, 1, "plain")}
    assert not hasattr(local, "worker_id")


@backends
def test_a_closure_that_gives_workers_different_shards_is_refused(backend):
    with pytest.raises(ValueError, match="worker 1 has 5 samples"):
        list(tnl.ParallelDatasetIterator(closure=lambda worker: range(4 + worker), backend=backend))


@backends
def test_unordered_yields_the_first_that_is_ready(backend):
    released = multiprocessing.Event()
    samples = iter(
        tnl.ParallelDatasetIterator(loading(lambda i: i or released.wait(20) * 0), backend=backend)
    )
    first = next(samples)
    released.set()
    assert first != 0
    assert sorted([first, *samples]) == list(range(10))


@backends
@pytest.mark.parametrize("ordered", [False, True])
def test_prefetch_is_bounded_and_a_break_leaves_no_worker(backend, ordered, no_worker_left):
    dataset = loading(lambda i: Path(f"loaded-{i}").touch() or i, 30)
    iterator = tnl.ParallelDatasetIterator(dataset, backend=backend, ordered=ordered, prefetch=2)
    for _ in iterator:
        time.sleep(0.15)
        assert len(list(Path().glob("loaded-*"))) <= 2 * 2 + 1
        break
    no_worker_left()
    assert sorted(iterator) == list(range(30))


@backends
def test_no_worker_outlives_the_last_sample(backend, no_worker_left):
    samples = iter(tnl.ParallelDatasetIterator(range(3), backend=backend))
    assert sorted(next(samples) for _ in range(3)) == [0, 1, 2]
    no_worker_left()


@backends
@pytest.mark.parametrize("local", [False, True])
def test_an_error_keeps_its_cause_and_names_the_index(backend, local, no_worker_left):
    class LocalError(Exception):
        pass

    def load(i):
        if i == 3:
            raise (LocalError if local else OSError)("unreadable")

    expected = OSError if not local else LocalError if backend == "thread" else RuntimeError
    with pytest.raises(expected, match=r"(?s)unreadable.*index 3") as caught:
        list(tnl.ParallelDatasetIterator(loading(load), backend=backend))
    no_worker_left()  # although the traceback is still held
    assert caught.value


@backends
def test_a_stop_iteration_in_users_code_does_not_end_the_pass_silently(backend):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(tnl.ParallelDatasetIterator(loading(lambda _: next(iter(()))), backend=backend))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loading(lambda _: next(iter(()))))


@backends
def test_an_error_in_init(backend):
    with pytest.raises(ZeroDivisionError):
        list(tnl.ParallelDatasetIterator(range(9), init=lambda worker: 1 / (1 - worker), backend=backend))


def test_a_killed_worker_is_reported_with_its_index():
    def load(i):
        if i == 3:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match=r"(?s)worker process died.*index 3"):
        list(tnl.ParallelDatasetIterator(loading(load)))


def test_a_result_that_cannot_be_sent_is_an_error_not_a_hang():
    with pytest.raises(TypeError, match="pickle"):
        list(tnl.ParallelDatasetIterator(loading(lambda _: threading.Lock()), timeout=20))


@backends
def test_a_timeout(backend):
    dataset = loading(lambda i: time.sleep((600 if backend == "process" else 0.8) * (i == 2)))
    with pytest.raises(TimeoutError, match=r"0\.3 seconds.*index 2"):
        list(tnl.ParallelDatasetIterator(dataset, **forked(backend), timeout=0.3, ordered=True))


@backends
def test_ctrl_c(backend):
    parent = os.getpid()

    def load(i):
        if i == 1:
            time.sleep(0.2)
            os.kill(parent, signal.SIGINT)
        time.sleep(600 if backend == "process" else 0.5)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(tnl.ParallelDatasetIterator(loading(load), backend=backend))
    finally:
        signal.signal(signal.SIGINT, usual)


def test_random_transforms_do_not_depend_on_the_workers():
    def passes(make, **options):
        iterator = make(range(6), transform=lambda _: [draw() for draw in DRAWS.values()], **options)
        return [list(iterator), list(iterator)]

    expected = passes(tnl.DatasetIterator, seed=1)
    assert len(np.unique(expected)) == 2 * 6 * len(DRAWS)
    unseeded = []
    for count in (0, 2):
        assert passes(tnl.ParallelDatasetIterator, num_workers=count, ordered=True, seed=1) == expected
        torch.manual_seed(0)
        unseeded.append(passes(tnl.ParallelDatasetIterator, num_workers=count, ordered=True))
    assert unseeded[0] == unseeded[1]
    assert unseeded[0][0] != unseeded[0][1]


def test_closures_tensors_maps_and_archives_reach_spawned_workers():
    with tnl.IndexedDatasetWriter("x.idx", "x.bin", "int64") as writer:
        writer.add([5])
    np.save("map.npy", np.full((2, 2**18), 7))
    offset = 100
    sources = [
        tnl.IndexedDataset("x", standalone=True),
        np.load("map.npy", mmap_mode="r"),
        torch.ones(2, 2**19),
    ]
    dataset = tnl.ConcatDataset(sources).transform(lambda x: int(x[0]) + offset)
    iterator = tnl.ParallelDatasetIterator(
        dataset, 1, init=lambda _: None, filter=lambda x: x > 0, ordered=True, start_method="spawn"
    )
    assert list(iterator) == [105, 107, 107, 101, 101]


def test_a_closure_under_spawn():
    step = 3
    iterator = tnl.ParallelDatasetIterator(
        closure=lambda _: range(0, 9, step), num_workers=1, start_method="spawn"
    )
    assert list(iterator) == [0, 3, 6]


def test_a_program_that_ends_in_the_middle_of_a_pass_ends_quietly():
    code = (
        "import tn_lightning as tnl\n"
        "passes = [iter(tnl.ParallelDatasetIterator(range(99), backend=b)) for b in ('process', 'thread')]\n"
        "[next(samples) for samples in passes]"
    )
    ended = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=False
    )
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_memory_map_travels_as_its_place_in_the_file():
    np.save("map.npy", np.arange(2**20).reshape(4, -1))
    view = np.load("map.npy", mmap_mode="r")[1:, ::-1]
    pickled = Pickled((view, tnl.TensorDataset(view.base)))
    assert len(pickled.data) < 2000
    assert not pickled.shared
    array, dataset = pickled.load()
    assert np.array_equal(array, view)
    assert dataset[1][0] == 2**18


@pytest.mark.parametrize("count", [0, 2])
def test_prefetch_gives_results_unchanged_and_draws_nothing(count, no_worker_left):
    big = torch.arange(2.0**20)
    values = [
        big[5:9],
        big[::2],
        big,
        torch.tensor(True),
        torch.ones(0, 2),
        big[:3].bfloat16(),
        np.ones(2),
        (1, "a"),
    ]
    before = global_state()
    results = prefetch(lambda i: values[i], range(len(values)), num_workers=count)
    assert_same([next(results) for _ in values], values)
    no_worker_left()
    assert global_state() == before


def test_prefetch_takes_lazy_tasks_and_can_be_closed():
    results = prefetch(lambda task: -task, range(10**15), num_workers=2)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4]
    results.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"closure": list}, "either"),
        ({"backend": "fibre"}, "backend"),
        ({"num_workers": -1}, "num_workers"),
        ({"timeout": 0}, "timeout"),
        ({"backend": "thread", "seed": 0}, "no effect on threads"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tnl.ParallelDatasetIterator(range(3), **options)


class Counted:
    def __init__(self):
        self.calls = multiprocessing.get_context("spawn").Array("i", 2)

    def __call__(self, value):
        self.calls[0] += 1
        return value


def test_lambdas_reach_the_spawned_workers_of_a_plain_dataloader():
    step, counted = 10, Counted()
    split = tnl.ListDataset(range(8), lambda item: item * step).split({"a": 6, "b": 2})
    stack = (
        split.filter(lambda x: x > 0).balance(lambda x: x).sample(lambda _, index: index).transform(counted)
    )
    batches = stack.transform(tnl.transforms.compose(lambda x: x + 1)).batch(5, merge=lambda xs: sum(xs))
    loader = torch.utils.data.DataLoader(batches, None, num_workers=1, multiprocessing_context="spawn")
    assert list(loader) == [155]
    assert counted.calls[0] == 5  # What multiprocessing shares is still shared.


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_a_timeout_names_the_index_and_not_its_place_in_the_pass(backend):
    slow = tnl.ListDataset(range(8), lambda item: time.sleep(0.6 * (item == 7)))
    with pytest.raises(TimeoutError, match=r"Being loaded: index 7\."):
        list(tnl.ParallelDatasetIterator(slow, 1, perm=[7, 0], **forked(backend), timeout=0.4))


def test_a_dataset_with_lambdas_is_pickled_and_copied():
    class Own(tnl.ListDataset):
        def __init__(self):
            super().__init__(range(3), self.double)

        def double(self, item):
            return 2 * item

    step = 1
    stack = tnl.ListDataset(range(3), lambda item: 2 * item).transform(lambda x: x + step)
    for clone in (copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert list(clone(stack)) == [1, 3, 5]
    assert list(Pickled(Own()).load()) == [0, 2, 4]


MODULE_LEVEL = np.random.default_rng(0)


class Noise:
    shared = random.Random(0)

    def __init__(self):
        self.generators = {"torch": torch.Generator().manual_seed(0), "old": np.random.RandomState(0)}

    def __call__(self):
        from_torch = torch.rand((), dtype=torch.float64, generator=self.generators["torch"]).item()
        return [from_torch, self.generators["old"].rand(), self.shared.random(), MODULE_LEVEL.random()]


@pytest.mark.parametrize("count", [1, 2])
def test_own_generators_and_workers_seeds_are_new_in_each_pass_and_worker(count):
    noise, enclosed, twin = Noise(), np.random.default_rng(1), np.random.default_rng(1)

    def draw(_):
        value = enclosed.random()
        assert twin.random() == value  # as for an image and its mask
        return [*noise(), value, torch.utils.data.get_worker_info().seed]

    def passes():
        iterator = tnl.ParallelDatasetIterator(range(count), count, transform=draw, ordered=True, seed=1)
        return [*iterator, *iterator]

    drawn = passes()
    assert len({value for values in drawn for value in values}) == 2 * count * 6
    assert passes() == drawn
    assert enclosed.random() == np.random.default_rng(1).random()


def test_a_closure_builds_the_same_dataset_from_an_own_generator_in_each_worker():
    own = np.random.default_rng(0)
    iterator = tnl.ParallelDatasetIterator(closure=lambda _: own.permutation(20).tolist())
    assert sorted(iterator) == list(range(20))


@pytest.mark.parametrize("make", [tnl.DatasetIterator, tnl.ParallelDatasetIterator])
def test_any_epoch_can_be_walked_without_changing_the_iterator(make):
    def noisy(**options):
        return make(range(5), transform=lambda index: index + random.random(), **options)

    seeded = noisy(seed=3)
    second = list(seeded.iter_epoch(1, seed=99))
    assert [sorted(seeded), sorted(seeded)] == [list(noisy().iter_epoch(0, seed=3)), second]


def test_persistent_workers_serve_pass_after_pass(no_worker_left):
    workers = Workers(lambda key: lambda task: (key / task, os.getpid()), 2, persistent=True, pin_memory=True)
    values, processes = zip(*workers.run(6, range(1, 4)), strict=True)
    assert values == (6, 3, 2)
    broken_off = workers.run(0, range(1, 99))
    next(broken_off)
    assert [value for value, _ in workers.run(2, range(1, 3))] == [2, 1]  # while the other pass is open
    assert next(broken_off)[0] == 0
    workers.close()
    broken_off.close()
    assert tuple(workers.run(12, range(1, 4))) == tuple(zip((12, 6, 4), processes, strict=True))
    with pytest.raises(ZeroDivisionError):
        list(workers.run(1, range(3)))
    no_worker_left()
    assert len(list(workers.run(1, range(1, 3)))) == 2
    workers.close()


def test_persistent_workers_end_with_their_owner(no_worker_left):
    owner = []
    owner.append(Workers(lambda _, owner=owner: abs, 1, persistent=True))
    assert list(owner[0].run(None, range(2))) == [0, 1]
    del owner
    (worker,) = multiprocessing.active_children()
    gc.collect()
    assert worker.exitcode == 0, "it has left by itself, and was not terminated after a wait"
    no_worker_left()


def test_an_error_from_a_worker_keeps_its_attributes_and_is_not_taken_for_the_loaders():
    def fail(_):
        raise RuntimeError("DataLoader timed out")

    with pytest.raises(RuntimeError, match=r"^DataLoader timed out"):
        list(tnl.ParallelDatasetIterator(loading(fail), timeout=20))
    with pytest.raises(FileNotFoundError) as caught:
        list(tnl.ParallelDatasetIterator(tnl.ListDataset(["missing"], open)))
    assert caught.value.filename == "missing"
    assert "Traceback" in str(caught.value.__cause__)
