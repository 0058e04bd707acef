"""Randomness follows from the seed, the epoch and the position, and from nothing else."""

import asyncio
import json
import random
import threading

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tn_lightning as tnl
from tests.data.helpers import DRAWS, global_state, ids, numbered, seed_globals
from tn_lightning._internal.rng import derive_seed
from tn_lightning.data.reader import EpochReader, load_stack_state, stack_state
from tn_lightning.testing import check_resume

ZEROS = tnl.TensorDataset(torch.zeros(12, dtype=torch.float64))


def epoch(dataset, batch_size, seed=0, number=0, start=0):
    reader = EpochReader(dataset, seed, number)
    places = range(start, len(reader), batch_size)
    return torch.cat(
        [reader.batch(np.arange(p, min(p + batch_size, len(reader))), p) for p in places]
    ).tolist()


def test_derived_seeds_are_stable_and_distinct():
    assert derive_seed(1, "a") == derive_seed(np.int64(1), "a") == 6981746708062104105
    assert len({derive_seed(*parts) for parts in [(1, 2), (2, 1), (3, 0), (12,), ("1", 2), (1, 2, 0)]}) == 6


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.draw()


class Awaiting(tnl.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def size(self):
        return 12

    async def get(self, index):
        first = self.draw()
        await asyncio.sleep(0.0001 * (index % 3))
        return first + self.draw()


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize(
    "build",
    [
        lambda draw: ZEROS.transform(lambda x: x + draw()),
        lambda draw: ZEROS.sample([0] * 12).transform(lambda x: x + draw()).transform(lambda x: x - draw()),
        lambda draw: tnl.ListDataset(range(12), lambda _: draw()),
        lambda draw: tnl.ShuffleDataset(Drawing(draw)),
        Awaiting,
    ],
)
def test_draws_follow_from_the_place(build, kind):
    dataset = build(DRAWS[kind])
    seed_globals(1)
    np.random.randn(), random.gauss(0, 1)  # each leaves a spare value
    before = global_state()
    whole = epoch(dataset, 12)
    assert global_state() == before
    seed_globals(2)
    assert epoch(dataset, 1) == epoch(dataset, 5) == whole
    assert epoch(dataset, 4, start=7) == whole[7:]
    assert len({*whole, *epoch(dataset, 12, number=1), *epoch(dataset, 12, seed=1)}) == 36


@pytest.mark.parametrize("spare", [False, True])
@pytest.mark.parametrize("kind", DRAWS)
def test_a_draw_that_only_some_samples_make_is_seeded_too(kind, spare):
    def sometimes(x):
        return x.add_(DRAWS[kind]() if x in (7, 10) else 0.5)

    dataset = tnl.TableDataset(torch.arange(12.0)).transform(sometimes)
    seed_globals(1)
    if spare:
        np.random.randn(), random.gauss(0, 1)
    before = global_state()
    results = [epoch(dataset, size) for size in (1, 4, 12)]
    assert global_state() == before
    assert results[0] == results[1] == results[2]
    assert results[0][6] == 6.5


def test_a_source_that_first_draws_late_is_read_once():
    calls = []

    def load(index):
        calls.append(index)
        return random.random() if index >= 4 else 0.0

    epoch(tnl.ListDataset(range(12), load), 4)
    assert calls == list(range(12))


def test_another_thread_may_draw_during_a_batched_transform():
    def tanh(x):
        thread = threading.Thread(target=random.random)
        thread.start()
        thread.join()
        return x.tanh()

    assert epoch(ZEROS.transform(tanh, batched=True), 4) == [0] * 12


def test_an_in_memory_stack_does_not_pay_for_numpys_and_pythons_states(monkeypatch):
    stack = ZEROS.shuffle().split({"a": 8, "b": 4})["a"].transform(torch.tanh, batched=True)
    monkeypatch.setattr(np.random, "get_state", None)
    monkeypatch.setattr(random, "getstate", None)
    assert epoch(stack, 4) == [0] * 8


def test_a_source_with_getitems_is_asked_and_seeded_once_for_each_batch():
    calls = []

    class Batching(Drawing):
        def __getitems__(self, indices):
            calls.append(indices)
            return [self.draw() for _ in indices]

    dataset = Batching(random.random)
    whole = epoch(dataset, 6)
    assert calls == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
    assert epoch(dataset, 6, start=6) == whole[6:]
    assert len({*whole, *epoch(dataset, 6, number=1)}) == 24


def test_the_draws_are_those_of_the_first_release():
    def noise(x):
        return x + int(torch.randint(100, ())) + 100 * np.random.randint(100) + 10**4 * random.randrange(100)

    loaded = tnl.ListDataset([0, 0, 0], noise)
    stack = (loaded + tnl.TensorDataset(torch.zeros(3).long()).transform(noise)).shuffle(seed=1)
    batched = stack.transform(noise).transform(noise, batched=True, random=True).batch(3).transform(noise)
    reader = EpochReader(batched, 5, 2)
    assert [reader.sample(i, i, lazy=False).tolist() for i in range(2)] == [
        [1334407, 766826, 1437368],
        [2243045, 3058079, 2544603],
    ]


def test_samples_inside_batches_draw_by_their_own_place():
    dataset = ZEROS.transform(lambda x: x + random.random())
    reader = EpochReader(dataset.batch(5), 0, 0)
    assert torch.cat([reader.sample(i, i) for i in range(3)]).tolist() == epoch(dataset, 12)


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_batched_transform_is_seeded_for_each_batch(kind, batch_first):
    def read(declared, position):
        source = ZEROS.batch(4) if batch_first else ZEROS
        dataset = source.transform(lambda x: x + DRAWS[kind](), batched=True, random=declared)
        return EpochReader(dataset, 0, 0).batch(np.arange(2), position).tolist()

    before = global_state()
    assert read(True, 0) == read(True, 0) != read(True, 4)
    if kind == "torch":
        assert read(False, 0) == read(True, 0)
    assert global_state() == before


@pytest.mark.parametrize(("kind", "workers"), [("torch", 0), ("numpy", 0), ("python", 0), ("numpy", 1)])
def test_undeclared_draws_of_a_batched_transform_are_new_each_epoch_and_survive_a_resume(kind, workers):
    def data():
        points = tnl.TensorDataset({"input": torch.zeros(4, 1), "target": torch.ones(4, 1)})
        noisy = points.transform(lambda x: x + DRAWS[kind](), "input", batched=True)
        return tnl.DataModule(train=noisy, batch_size=2, num_workers=workers, seed=0)

    loader = data().train_dataloader()
    assert len({batch["input"][0].item() for _ in range(2) for batch in loader}) == 4
    check_resume(lambda: (tnl.SGDEngine(torch.nn.Linear(1, 1), torch.nn.MSELoss(), lr=0.1), data()))


def test_an_error_names_the_sample_and_restores_the_generators():
    before = global_state()
    with pytest.raises(ZeroDivisionError, match="index 3"):
        epoch(tnl.ListDataset(range(6), lambda i: random.random() / (i - 3)).shuffle(), 6)
    assert global_state() == before


def test_another_numpy_bit_generator():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        dataset = ZEROS.transform(lambda x: x + np.random.rand())
        assert epoch(dataset, 1) == epoch(dataset, 12)
        assert np.random.rand() == np.random.RandomState(np.random.PCG64(0)).rand()
    finally:
        np.random.set_bit_generator(usual)


def test_a_sample_is_a_view_of_its_source():
    tape, tensor = np.memmap("tape", np.uint8, "w+", shape=100), torch.zeros(2, 50)
    sample = EpochReader([{"input": tape, "target": tensor}], 0, 0).sample(0, 0)
    assert sample["input"] is tape
    assert sample["target"] is tensor
    row = EpochReader(tnl.TensorDataset(tensor).sample([1]), 0, 0).sample(0, 0)
    assert row.data_ptr() == tensor[1].data_ptr()


def test_a_reader_can_be_pickled_and_ignores_later_changes():
    shuffled = numbered().shuffle()
    reader = EpochReader(shuffled.transform(lambda s: s["id"] + random.random()), 0, 0)
    expected = reader.batch(np.arange(10), 0)
    shuffled.resample()
    assert cloudpickle.loads(cloudpickle.dumps(reader)).batch(np.arange(10), 0).equal(expected)


@pytest.mark.cuda
def test_draws_on_a_gpu_are_seeded_and_restored():
    def read(declared, place):
        dataset = ZEROS.to("cuda").transform(torch.rand_like, batched=True, random=declared)
        return EpochReader(dataset, 0, 0).batch(np.arange(4), place).tolist()

    before = torch.cuda.get_rng_state()
    assert read(True, 0) == read(True, 0) != read(True, 4)
    per_sample = ZEROS.to("cuda").transform(torch.rand_like)
    assert epoch(per_sample, 1) == epoch(per_sample, 12)
    assert read(False, 0) == read(True, 0)
    assert torch.cuda.get_rng_state().equal(before)


@pytest.mark.parametrize("options", [{"replacement": True}, {"size": 20}])
def test_a_shuffle_that_leaves_samples_out_draws_for_each_epoch(options):
    def drawn(number, global_seed=0):
        seed_globals(global_seed)
        return epoch(tnl.TensorDataset(torch.arange(50)).shuffle(**options), 50, number=number)

    assert {index for number in range(20) for index in drawn(number)} == set(range(50))
    assert drawn(3) == drawn(3, global_seed=1)
    fixed = tnl.TensorDataset(torch.arange(50)).shuffle(**options)
    assert epoch(torch.utils.data.Subset(fixed, range(10)), 10, number=1) == fixed[:10].tolist()


def test_origins_name_a_sample_in_every_draw():
    source = numbered(6)
    stack = (source.balance("target") + source.transform(torch.neg, "id").shuffle(size=3)).shuffle(size=8)
    seen = {}
    for number in range(10):
        reader = EpochReader(stack, 0, number)
        for origin, sample in zip(reader.origins(np.arange(8)), reader.samples(np.arange(8), 0), strict=True):
            assert seen.setdefault(origin, sample["id"]) == sample["id"]
    assert len(seen) == 12


def changeable():
    split = numbered(30).shuffle(0).split({"a": 20, "b": 10})
    kept = split.filter(lambda sample: sample["id"] > 3)
    shuffled, balanced, part = kept.shuffle(), numbered().balance("target", seed=1), split["a"]
    other = numbered().split({"a": 5, "b": 5})
    changes = [layer.resample for layer in (other, kept, shuffled, balanced, part)]
    changes += [lambda: balanced.resample(7), lambda: (split.select("b"), other.select("b"))]
    return (shuffled + balanced + part + other).transform(abs, "id"), changes


@given(*[st.lists(st.integers(0, 6), max_size=6)] * 2)
def test_what_resample_and_select_have_changed_can_be_restored(saved, other):
    (stack, changes), (restored, other_changes) = changeable(), changeable()
    for number in saved:
        changes[number](), len(stack)
    for number in other:
        other_changes[number]()
    load_stack_state(restored, json.loads(json.dumps(stack_state(stack))))
    assert ids(restored) == ids(stack)
