"""A source is never written."""

import dataclasses
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

import tn_lightning as tnl
from tn_lightning.data import as_dataset
from tn_lightning.data.copying import LONG_BYTES
from tn_lightning.data.reader import EpochReader

SIZE = 4


class Rows(torch.utils.data.Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"input": self.x[index]}


class ManyRows(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class OwnGet(tnl.Dataset):
    def __init__(self, x):
        self.x = x

    def size(self):
        return len(self.x)

    def get(self, index):
        return {"input": self.x[index]}


class OwnBatch(OwnGet):
    def get_batch(self, indices):
        return {"input": self.x[: len(indices)]}  # All rows are alike.


class Awaited(OwnGet):
    async def get(self, index):
        return {"input": self.x[index]}


def archived(x):
    with tnl.IndexedDatasetWriter("input.idx", dtype="float32", append=True) as writer:
        writer.add_rows(x)
    return tnl.IndexedDataset("input", max_load=SIZE)


SOURCES = [
    Rows,
    ManyRows,
    OwnGet,
    OwnBatch,
    Awaited,
    archived,
    lambda x: tnl.TensorDataset({"input": x}),
    lambda x: tnl.TableDataset([{"input": row} for row in x]),
    lambda x: tnl.ListDataset([{"input": row} for row in x]),
    lambda x: tnl.ListDataset(range(SIZE), lambda index: {"input": x[index]}),
    lambda x: tnl.TableDataset(range(SIZE)).transform(lambda index: {"input": x[index]}),
    lambda x: torch.utils.data.Subset(Rows(x), range(SIZE)),
]


def mapped(shape, dtype=np.float32):
    array = np.memmap("mapped", dtype, "w+", shape=shape)
    array[:] = 1
    return array


def halve(x):
    x /= 2
    return x


def halve_input(sample):
    sample["input"] /= 2
    return sample


# Each layer, and the factor by which it changes the samples.
LAYERS = [
    (lambda d: d.transform(halve, "input"), 0.5),
    (lambda d: d.transform(halve_input), 0.5),
    (lambda d: d.transform(halve, "input", batched=True), 0.5),
    (lambda d: d.transform(halve_input, batched=True), 0.5),
    (lambda d: d.filter(lambda sample: halve_input(sample) is not None), 1),
    (lambda d: d.filter(lambda x: halve(x)[:, 0] > 0, "input", batched=True), 1),
    (lambda d: d.balance(lambda sample: len(halve_input(sample))), 1),
    (lambda d: d.shuffle(), 1),
    (lambda d: d.concat(d), 1),
]

READS = [
    lambda d: d[1],
    lambda d: d[:2],
    lambda d: next(iter(DataLoader(d, 2))),
    lambda d: next(iter(tnl.DatasetIterator(d, seed=0))),
    lambda d: EpochReader(d, 0, 0).batch(np.arange(2), 0),
    lambda d: EpochReader(d, 0, 0).sample(1, 0),
    lambda d: d.batch(2, merge=lambda values: torch.as_tensor(halve(values[0]) * 2))[0],
]


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=12)
@given(
    st.sampled_from([torch.ones, lambda shape: np.ones(shape, np.float32), mapped]),
    st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4),
)
def test_no_stack_writes_to_its_source(source, ones, layers):
    x = ones((SIZE, 3))
    dataset, wanted = as_dataset(source(x)), 1
    for wrap, factor in layers:
        dataset, wanted = wrap(dataset), wanted * factor
    for read in READS * 2:
        assert (read(dataset)["input"] == wanted).all()
    assert (x == 1).all()


@dataclasses.dataclass
class Box:
    values: np.ndarray


class Thing:
    def __init__(self):
        self.count = 0


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("make", "edit", "look"),
    [
        (lambda: Box(np.ones(2)), lambda box: halve(box.values), lambda box: box.values.sum()),
        (Thing, lambda thing: setattr(thing, "count", 1), vars),
        (lambda: [["a"], ["b"]], lambda words: words[0].append("c"), list),
        (lambda: bytearray(2), bytearray.clear, bytes),
        (lambda: Image.new("L", (8, 8)), lambda image: image.thumbnail((2, 2)), lambda image: image.size),
    ],
)
def test_objects_are_copied_too(make, edit, look, batched):
    def apply(value):
        edit(value[0] if batched else value)
        return [0] * len(value) if batched else 0

    value = make()
    for source in (
        tnl.TableDataset([{"input": value}]),
        tnl.TensorDataset({"input": [value]}),
        Rows([value]),
    ):
        edited = as_dataset(source).transform(apply, "input", batched=batched)
        edited[0], edited[:], edited.__getitems__([0])
        as_dataset(source).batch(1).transform(lambda batch: edit(batch[0]), "input")[0]
    assert look(value) == look(make())


def test_an_array_in_a_file_can_be_read_but_not_written():
    class Stored:
        """Acts as an HDF5 dataset does."""

        shape, dtype, values = (4,), np.dtype(float), np.ones(4)

        def __getitem__(self, which):
            return self.values[which].copy()

        def __setitem__(self, which, value):
            self.values[which] = value

    source = tnl.TableDataset([Stored()]).transform(lambda x: x)
    assert source.transform(lambda x: halve(x[1:]).sum() + np.sum(x) + len(x) + x.shape[0])[0] == 13.5
    with pytest.raises(RuntimeError, match="cannot write to an array in a file"):
        source.transform(lambda x: x.__setitem__(0, 0))[:]
    assert Stored.values.all()


def test_a_handle_is_passed_as_it_is():
    Path("text").write_text("words")
    with open("text") as file:
        assert tnl.TableDataset([file]).transform(lambda opened: opened.read())[0] == "words"


@pytest.mark.parametrize("source", [Rows, OwnGet, *SOURCES[6:10]])
@pytest.mark.parametrize("steps", [300_000, LONG_BYTES // 4 + 1])
def test_the_file_of_a_memory_map_never_changes(source, steps):
    def blank(x):
        torch.as_tensor(x)[1000:2000] = 0
        return x[:3000].sum()

    series = mapped((1, steps))
    edited = as_dataset(source(series)).sample([0]).transform(blank, "input")
    assert edited[:]["input"] == 2000
    if steps > 300_000 and isinstance(edited.dataset.dataset, tnl.TensorDataset):
        with pytest.raises(RuntimeError, match="cannot be edited in place"):
            edited[0]
    else:
        assert edited[0]["input"] == 2000
    assert np.fromfile("mapped", np.float32).all()


LONG = torch.from_numpy(np.ones(LONG_BYTES // 4 + 1, np.float32))  # torch cannot tell it from a file's


@pytest.mark.parametrize(
    "edit",
    [
        halve,
        lambda x: x[5:9].zero_(),
        lambda x: x.__setitem__(slice(5, 9), 0),
        lambda x: x.detach().view(-1, 1).T.data.mul_(2),
        lambda x: torch.neg(x, out=x),
        lambda x: torch.nn.functional.threshold(x, 2, 0, True),
        lambda x: torch.nn.init.constant_(x, 0),
        lambda x: x.split(10**6)[1].__ipow__(0),
        lambda x: halve(x.numpy()),
        lambda x: halve(np.asarray(x)[:5]),
    ],
)
def test_a_long_series_refuses_every_edit(edit):
    with pytest.raises((RuntimeError, ValueError), match="cannot be edited in place"):
        tnl.TableDataset([LONG]).transform(edit)[0]
    assert LONG.min() == LONG.max() == 1


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_a_large_sample_in_ordinary_memory_and_a_large_batch_may_be_edited(ones):
    large = ones(len(LONG))
    assert tnl.ListDataset([0], lambda _: large).transform(halve)[0].max() == 0.5
    assert tnl.TableDataset([large]).batch(1).transform(halve)[0].max() == 0.5
    assert large.min() == 1


def test_a_long_series_is_lent_and_what_is_made_from_it_may_be_edited():
    source = tnl.TableDataset([LONG])
    view, made = source.transform(lambda x: (x[1:], halve(x[:2] + 3)))[0]
    assert (type(view), view.data_ptr(), made.tolist()) == (torch.Tensor, LONG[1:].data_ptr(), [2, 2])
    assert source.transform(halve)[:].max() == 0.5
    with pytest.raises(ValueError, match="cannot be edited in place"):
        tnl.TableDataset([LONG.numpy()]).transform(halve)[0]


@pytest.mark.parametrize("source", [Rows, *SOURCES[6:8]])
def test_a_transformed_memory_map_trains_in_flat_memory(source):
    tape = np.memmap("tape", np.uint8, "w+", shape=(1, 2 * 10**8))
    series = as_dataset(source(tape)).transform(
        lambda s: {"input": s["input"][:-1], "target": s["input"][1:]}
    )
    train = series.transform(lambda x: x[:], "input").split_time({"train": 0.9, "val": 0.1})["train"]
    data = tnl.SequenceDataModule(train, lanes=4, chunk=8, stream=True)
    before = psutil.Process().memory_info().rss
    tracemalloc.start()
    try:
        train.split_fingerprints()
        chunks = iter(data.train_dataloader())
        assert next(chunks)["input"].shape == (8, 4)
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**7
    finally:
        tracemalloc.stop()
    assert psutil.Process().memory_info().rss - before < 10**8
