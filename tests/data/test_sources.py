import asyncio
import collections
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data as torch_data

import tn_lightning as tnl
from tests.data.helpers import assert_same, ids, numbered
from tn_lightning.data import as_dataset
from tn_lightning.data.loading.workers import prefetch
from tn_lightning.data.reader import EpochReader


class Squares(tnl.Dataset):
    def __init__(self):
        self._samples = [i * i for i in range(5)]

    def size(self):
        return len(self._samples)

    def get(self, index):
        return self._samples[index]


def test_a_subclass_is_a_torch_dataset():
    squares = Squares()
    assert isinstance(squares, torch_data.Dataset)
    assert (len(squares), squares[2], squares[-1], squares[np.int64(3)]) == (5, 4, 16, 9)
    assert list(squares) == [0, 1, 4, 9, 16]
    assert (
        squares[1::2].tolist()
        == squares[[1, -2]].tolist()
        == squares[torch.tensor([1, 3])].tolist()
        == [1, 9]
    )
    assert [batch.tolist() for batch in torch_data.DataLoader(squares, 3)] == [[0, 1, 4], [9, 16]]


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (5, IndexError, "index 5 is outside its 5 samples"),
        (-6, IndexError, "index -6"),
        ([0, 7], IndexError, "index 7"),
        ([], ValueError, "at least one"),
        ([0.5], TypeError, "integers"),
        (torch.tensor([True] * 5), TypeError, "integers"),
    ],
)
def test_bad_indices(index, error, message):
    with pytest.raises(error, match=message):
        Squares().shuffle()[index]


def test_a_subclass_without_its_methods_is_told_which():
    with pytest.raises(NotImplementedError, match=r"Empty must define `size\(\)` and `get"):
        len(type("Empty", (tnl.Dataset,), {})())


def test_an_overridden_get_is_not_passed_by():
    class Doubled(tnl.TensorDataset):
        def get(self, index):
            return {"x": super().get(index)["x"] * 2}

    doubled = Doubled({"x": torch.arange(4)})
    assert doubled.sample([3, 1]).get_batch([0, 1])["x"].tolist() == [6, 2]
    assert len(doubled.filter(lambda x: x > 3, "x")) == 2


def test_a_source_may_give_its_batches_as_arrays():
    class Stored(tnl.Dataset):
        images = np.arange(8).reshape(4, 2)

        def size(self):
            return 4

        def get(self, index):
            return self.images[index], f"name {index}"

        def get_batch(self, indices):
            return self.images[indices], [f"name {index}" for index in indices]

    picked = Stored().sample([3, 0])
    expected = (torch.tensor([[6, 7], [0, 1]]), ["name 3", "name 0"])
    assert_same(picked[:], expected)
    assert_same(picked.transform(torch.from_numpy, 0)[:], expected)


def test_importing_the_data_layer_leaves_lightning_alone():
    code = "import sys, tn_lightning as tnl; tnl.data.as_dataset([1]); sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: x,
        lambda x, y: (x, y),
        lambda x, y: [x, y],
        Pair,
        lambda x, y: {"input": {"a": x, "b": x}, "target": y},
    ],
)
def test_samples_and_batches_keep_their_containers(build):
    x, y = torch.randn(5, 2), torch.arange(5)
    tensors = tnl.TensorDataset(build(x.numpy(), y))
    for dataset in (tensors, tnl.TableDataset(tensors), tensors.concat(tensors).transform(lambda s: s)):
        assert_same(dataset[3], build(x[3], y[3]))
        batch = dataset.get_batch([4, 0])
        assert type(batch) is type(build(x, y))
        assert_same(batch, build(x[[4, 0]], y[[4, 0]]))


@pytest.mark.parametrize(
    "field",
    [
        np.arange(12.0).reshape(4, 3)[::-1],
        np.arange(12.0).reshape(3, 4).T,
        np.arange(4, dtype=">i4"),
        np.frombuffer(bytes(range(4)), np.uint8),
        torch.arange(4).bfloat16(),
        np.arange(8, dtype=np.uint16)[::2],
        np.arange(4, dtype=np.uint64) + 2**63,
        np.arange(2**18).reshape(4, -1).astype(np.uint16),
        [[1, 2], [3, 4], [5, 6], [7, 8]],
        list(torch.arange(16).view(4, 4)),
        range(4),
        ["a", "b", "c", "d"],
        np.array(["a", "b", "c", "d"]),
    ],
)
def test_tensor_dataset_takes_any_layout(field):
    def plain(value):
        return value.tolist() if hasattr(value, "tolist") else value

    dataset = tnl.TensorDataset({"x": field})
    assert plain(dataset.get_batch([3, 1])["x"]) == [plain(field[3]), plain(field[1])]
    assert plain(dataset[2]["x"]) == plain(field[2])


def test_tensor_dataset_names_a_bad_field():
    with pytest.raises(ValueError, match="field 'x' has 3, field 'y' has 4"):
        tnl.TensorDataset({"x": torch.zeros(3), "y": torch.zeros(4)})
    with pytest.raises(TypeError, match=r"field 'y'.*no first axis"):
        tnl.TensorDataset({"x": torch.zeros(3), "y": 4})


def test_a_read_only_memory_map_is_neither_copied_nor_changed():
    np.save("big.npy", np.arange(2**22, dtype=np.int32).reshape(8, -1))
    dataset = tnl.TensorDataset({"x": np.load("big.npy", mmap_mode="r")[2:, ::2]})
    assert dataset[1]["x"][:2].tolist() == [3 * 2**19, 3 * 2**19 + 2]
    assert any(Path(region.path).name == "big.npy" for region in psutil.Process().memory_maps())
    assert_same(pickle.loads(pickle.dumps(dataset))[5], dataset[5])
    dataset[0]["x"].zero_()
    assert np.load("big.npy")[2, 0] == 2**20


def test_table_dataset_is_a_shallow_copy():
    samples = [{"x": torch.ones(2)}]
    table = tnl.TableDataset(samples)
    samples.append(None)
    table[0]["x"] = None
    assert len(table) == 1
    assert table[0]["x"] is samples[0]["x"]


def test_list_dataset():
    assert list(tnl.ListDataset(["a", "b", "c"], str.upper, max_load=2)) == ["A", "B"]
    assert list(tnl.ListDataset(["a"], Path, path="folder")) == [Path("folder/a")]
    assert tnl.ListDataset(torch.tensor([3, 4]), lambda i: i * 2)[:].tolist() == [6, 8]


@pytest.mark.parametrize(
    "text", ["a b\né\n", "\ufeffa b\r\né", "\n\na b  \r\n \r\n\té\n\n", "a b\ré\r"], ids=ascii
)
def test_list_files_as_people_save_them(text):
    Path("list.txt").write_bytes(text.encode())
    assert list(tnl.ListDataset("list.txt", str)) == ["a b", "é"]
    assert list(tnl.ListDataset(Path("list.txt"), str, max_load=1)) == ["a b"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_list_file_in_another_encoding_is_refused(encoding):
    Path("list.txt").write_text("a\n" + "é\n" * (encoding == "cp1252"), encoding)
    with pytest.raises(ValueError, match=r"list\.txt is not UTF-8"):
        tnl.ListDataset("list.txt", str)


@pytest.mark.parametrize(
    "make", [str, lambda i: Path(str(i)), lambda i: (str(i), i), lambda i: {"file": str(i)}]
)
def test_long_lists_keep_their_items(make):
    items = [make(i) for i in range(10_000)]
    assert list(tnl.ListDataset(items)) == list(tnl.TableDataset(items)) == items


@pytest.mark.skipif(sys.platform != "linux", reason="measures forked processes")
def test_forked_workers_do_not_copy_a_million_names():
    dataset = tnl.ListDataset(
        [f"train/class-{i % 1000}/image-{i:08}.jpg" for i in range(10**6)], len
    ).shuffle()

    def growth(_):
        before = psutil.Process().memory_full_info().uss
        for start in range(0, 100_000, 500):  # enough to touch every page of a list
            dataset[start : start + 500]
        return psutil.Process().memory_full_info().uss - before

    assert max(prefetch(growth, range(2), num_workers=2, start_method="fork")) < 12e6


class VisionStyle(torch_data.Dataset):
    """Gives an image that no tensor holds, and a Python label."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert type(index) is int
        return bytearray([index] * 2), index % 2


class HuggingFaceStyle:
    """No torch base class, lists for values, and `__getitems__` for batches."""

    batch_calls = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"ids": [index, index + 1], "text": f"t{index}"}

    def __getitems__(self, indices):
        self.batch_calls += 1
        return [self[index] for index in indices]


def test_wrappers_take_other_libraries_datasets():
    images = tnl.TransformDataset(VisionStyle(), lambda image: torch.tensor(list(image)), key=0)
    assert_same(images.get_batch([3, 0]), (torch.tensor([[3, 3], [0, 0]]), torch.tensor([1, 0])))
    source = HuggingFaceStyle()
    batch = tnl.ResampleDataset(source, [2, 0])[:]
    assert_same(batch, {"ids": torch.tensor([[2, 3], [0, 1]]), "text": ["t2", "t0"]})
    assert source.batch_calls == 1


def test_torchs_containers_read_as_in_torch():
    tensors = torch_data.TensorDataset(torch.randn(6, 2), torch.arange(6))
    stack = torch_data.Subset(tensors + torch_data.Subset(tensors, [5, 1]), [7, 0, 6])
    assert_same(as_dataset(stack)[:], tuple(torch_data.default_collate([stack[i] for i in range(3)])))


@pytest.mark.parametrize("source", [{"x": [1]}, "name", iter([1]), 3])
def test_what_is_no_dataset_is_refused(source):
    with pytest.raises(TypeError, match=type(source).__name__):
        tnl.ShuffleDataset(source)


class Remote(tnl.Dataset):
    def __init__(self, failing=None):
        self.events, self.failing = [], failing

    def size(self):
        return 6

    async def get(self, index):
        self.events.append("ask")
        if index == self.failing:
            raise ConnectionError("refused")
        await asyncio.sleep(60 if self.failing else 0.001 * (6 - index))
        self.events.append("answer")
        return {"id": index}


def test_a_coroutine_batch_asks_for_all_before_awaiting_any():
    source = Remote()
    batches = tnl.CoroutineBatchDataset(source.sample([4, 0, 5, 1]).transform(lambda i: -i, "id"), 3)
    assert batches[0]["id"].tolist() == [-4, 0, -5]
    assert source.events == ["ask"] * 3 + ["answer"] * 3
    assert ids(source) == list(range(6))


def test_coroutines_work_inside_a_running_loop_and_in_workers():
    batches = tnl.CoroutineBatchDataset(Remote(), 3)

    async def notebook_cell():
        return batches[1]["id"].tolist()

    assert asyncio.run(notebook_cell()) == [3, 4, 5]
    assert [b["id"].tolist() for b in tnl.ParallelDatasetIterator(batches, ordered=True)] == [
        [0, 1, 2],
        [3, 4, 5],
    ]


def test_a_failed_request_cancels_the_others():
    source = Remote(failing=2)
    with pytest.raises(ConnectionError, match="index 2"):
        tnl.CoroutineBatchDataset(source, 4)[0]
    assert "answer" not in source.events


def test_print_shows_the_stack_with_its_sizes():
    parts = numbered(2000).shuffle(seed=1).split({"train": 0.75, "val": 0.25})
    assert str(parts["val"].transform(torch.abs, "input", batched=True).batch(128)).splitlines() == [
        "BatchDataset(4 batches, batch_size=128, include-last)",
        "  TransformDataset(500 samples, abs on 'input', batched)",
        "    Part(500 samples, 'val')",
        "      ShuffleDataset(2,000 samples, seed=1)",
        "        TensorDataset(2,000 samples, id: int64, input: float32[2], target: int64)",
    ]
    assert "train: 1,500 (selected), val: 500" in str(parts)
    assert str(tnl.ConcatDataset([parts] * 20)).endswith("... and 12 more")


def test_a_stack_moves_to_a_device(device):
    table = tnl.TableDataset({**sample, "input": sample["input"].numpy()} for sample in numbered(4))
    part = numbered(12).shuffle(seed=0).split({"a": 8, "b": 4})["a"].balance("target")
    stack = part.concat(table).transform(lambda x: x * 2, "input", batched=True)
    moved = stack.to(device)
    indices = np.array([11, 0, 9, 3])
    batch = EpochReader(moved, 0, 1).batch(indices, 0)
    assert {value.device.type for value in [*batch.values(), *moved[0].values()]} == {device}
    assert_same(
        {key: value.cpu() for key, value in batch.items()}, EpochReader(stack, 0, 1).batch(indices, 0)
    )
    assert len(moved.filter(lambda y: y == 0, "target", batched=True).balance("id")) > 0
    assert stack[0]["input"].is_cpu


def test_moving_leaves_the_original_in_place():
    stack = numbered().shuffle().batch(4)
    assert stack.to("meta")[0]["input"].is_meta
    assert stack[0]["input"].is_cpu


def test_a_source_on_disk_cannot_move():
    with pytest.raises(TypeError, match="ListDataset is not in memory"):
        tnl.ListDataset(["a"], open).shuffle().to("cpu")


def test_fields_may_be_listed_as_in_torch():
    assert tnl.TensorDataset(torch.arange(3), -torch.arange(3))[2] == (2, -2)


class Frame:
    """Acts as a pandas DataFrame does: it yields its columns' names, and is indexed by them."""

    def __init__(self, **columns):
        self.columns, self._data = list(columns), columns

    def __len__(self):
        return 3

    def __iter__(self):
        return iter(self.columns)

    def __getitem__(self, name):
        return self._data[name]

    def __array__(self, dtype=None, copy=None):
        return np.array(list(self._data.values()), object).T


class Series:
    """Acts as a pandas Series does: it yields its values, but is indexed by label."""

    iloc = None

    def __init__(self, by_label):
        self.by_label = by_label

    def __len__(self):
        return len(self.by_label)

    def __iter__(self):
        return iter(self.by_label.values())

    def __getitem__(self, label):
        return self.by_label[label]

    def __array__(self, dtype=None, copy=None):
        return np.array(list(self))


@pytest.mark.parametrize("make", [tnl.TableDataset, tnl.ListDataset, as_dataset])
def test_frames_and_series_are_read_by_row_and_position(make):
    frame = Frame(x=np.array([0.5, 1.5, 2.5], np.float32), name=np.array(["a", "b", "c"], object))
    assert_same(make(frame)[[2, 0]], {"x": torch.tensor([2.5, 0.5]), "name": ["c", "a"]})
    assert list(make(Series({2: 10, 0: 11, 1: 12}))) == [10, 11, 12]


MASKED = np.ma.masked_equal([1.0, -9999, 3], -9999)


@pytest.mark.parametrize(
    "read",
    [
        lambda: tnl.TensorDataset({"x": MASKED}),
        lambda: tnl.TensorDataset({"x": [MASKED, MASKED]}),
        lambda: as_dataset(MASKED),
        lambda: tnl.TableDataset(MASKED)[:],
        lambda: tnl.ListDataset(MASKED)[:],
        lambda: tnl.TableDataset([{"x": np.ones(3)}, {"x": MASKED}]).transform(lambda x: x, "x")[:],
        lambda: tnl.TableDataset([MASKED]).batch(1, merge=tnl.transforms.pad())[0],
        lambda: numbered(3).balance(weights=MASKED),
        lambda: tnl.TableDataset(MASKED).balance(lambda value: value),
    ],
)
def test_a_masked_entry_is_refused(read):
    with pytest.raises(ValueError, match=r"masked entries.*filled"):
        read()


def test_a_transform_may_fill_a_masked_array():
    assert tnl.TableDataset([MASKED]).transform(lambda x: x.filled(0))[:].tolist() == [[1, 0, 3]]
    assert tnl.TensorDataset(MASKED[::2])[:].tolist() == [1, 3]


def test_rows_that_mix_numbers_and_text_are_refused_by_name():
    with pytest.raises(TypeError, match=r"field 'input': it mixes numbers with other values"):
        tnl.TableDataset([{"input": [1.5, "a"]}])[:]
    with pytest.raises(TypeError, match=r"mixes numbers .* use TableDataset"):
        tnl.TensorDataset({"input": np.array([[1.5, "a"], [2.5, "b"]], object)})
