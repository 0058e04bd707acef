"""A dataset knows the splits behind it."""

import json
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset, random_split

import tn_lightning as tnl
from tests.data.helpers import global_state, ids, numbered
from tn_lightning._internal.splits import HasSplits, check_splits, record_splits
from tn_lightning.data import as_dataset

PARTS = {"train": 0.75, "val": 0.25}


def prints(dataset):
    return json.loads(json.dumps(as_dataset(dataset).split_fingerprints()))


def check(train, test):
    check_splits(prints(train), prints(test))


def refused(train, test, difference):
    with pytest.raises(ValueError, match=f"{difference}.*unchecked"):
        check(train, test)


class Held(torch.utils.data.Dataset):
    """A wrapper in torch's style."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def by_torch(dataset, seed):
    parts = random_split(dataset, list(PARTS.values()), torch.Generator().manual_seed(seed))
    return dict(zip(PARTS, parts, strict=True))


SOURCES = [
    lambda order: tnl.TensorDataset({"id": order}),
    lambda order: tnl.TableDataset([{"id": i} for i in order]),
    lambda order: tnl.ListDataset([f"images/{i}" for i in order], lambda name: {"id": int(name[7:])}),
    lambda order: tnl.ListDataset(range(len(order)), lambda i: {"id": order[i]}),
    lambda order: as_dataset(Held([{"id": i} for i in order])),
    lambda order: tnl.TensorDataset({"id": order[:9]}) + tnl.TensorDataset({"id": order[9:]}),
]
SPLITS = [
    lambda d, seed: d.shuffle(seed).split(PARTS),
    lambda d, seed: d.shuffle(seed).split(PARTS, groups=lambda sample: sample["id"] // 2),
    lambda d, seed: d.shuffle(0).split({"rest": 0.9, "test": 0.1})["rest"].shuffle(seed).split(PARTS),
    lambda d, seed: d.shuffle(seed).concat(d.sample([])).split(PARTS),
    by_torch,
    lambda d, seed: {name: Held(part) for name, part in by_torch(d, seed).items()},
]
ABOVE = [
    as_dataset,
    lambda d: as_dataset(d).shuffle(replacement=True).transform(dict),
    lambda d: tnl.ConcatDataset([d, []]).filter(bool),
]


@settings(max_examples=150)
@given(
    st.sampled_from(SOURCES),
    st.sampled_from(SPLITS),
    st.sampled_from(ABOVE),
    st.sampled_from(["nothing", "seed", "order", "size"]),
    st.integers(30, 200),
    st.integers(1, 100),
)
def test_a_change_between_training_and_testing_is_refused(source, split, above, change, size, seed):
    order = list(range(size))
    train = above(split(source(order), 0)["train"])
    if change == "order":
        order = np.random.default_rng(seed).permutation(size).tolist()
    val = split(source([size] * (change == "size") + order), seed * (change == "seed"))["val"]
    if change == "nothing":
        check(train, val)
        assert not set(ids(train)) & set(ids(val))
    else:
        refused(train, val, "another split")


def test_the_message_says_what_differs():
    def parts(source, seed=0, partitions=PARTS):
        return source.shuffle(seed).split(partitions)

    train = parts(numbered(40))["train"]
    refused(train, parts(numbered(41)), "has 41 samples, and had 40")
    refused(train, parts(numbered(40), seed=1), "other members")
    refused(train, parts(numbered(40), partitions={"val": 10, "train": 30}), "its parts are")
    refused(train, parts(numbered(40), partitions={"train": 20, "val": 20}), "'val': 20}, and were")
    refused(train, parts(tnl.TensorDataset(numbered(40).shuffle(3)[:])), "other content")
    refused(
        train, Subset(numbered(40), [*ids(train)[:3], *ids(parts(numbered(40))["val"])]), "3 of its samples"
    )


def test_what_cannot_leak_passes():
    parts = numbered(40).shuffle(0).split(PARTS)
    other = numbered(50).split(PARTS)["val"]
    assert isinstance(parts, HasSplits) and prints(numbered().shuffle().batch(2)) == []
    check(parts["train"], numbered(50))
    check(numbered(40), parts["val"])
    check(parts["train"], parts["val"].split(PARTS)["val"])
    check(parts["train"], Subset(parts["val"], [0, 1]))
    check(parts["train"], Subset(numbered(50), [0, 1]))
    check(parts["train"], parts["train"] + numbered(5))
    check(parts["train"], other.unchecked().batch(2))
    assert ids(other.unchecked()) == ids(other)
    check_splits(record_splits(prints(parts["train"]), prints(other)), prints(other))
    assert record_splits([], prints(other)) == []


def test_transforms_reordering_and_devices_change_nothing(device):
    def undecodable(_):
        raise AssertionError("A sample was decoded.")

    part = numbered(40).shuffle(0).split(PARTS)["val"]
    before = prints(part)
    part.resample()
    transformed = numbered(40).transform(undecodable).shuffle(0).split(PARTS)["val"].transform(undecodable)
    assert prints(part) == prints(part.to(device)) == prints(transformed) == before


def test_a_fingerprint_is_the_same_everywhere_and_in_every_release():
    source = tnl.TableDataset(
        {"x": np.arange(2000.0) + i, "name": f"n{i}", "words": [i, 2]} for i in range(40)
    )
    assert prints(source.shuffle(0).split(PARTS)["val"]) == [
        {
            "kind": "split",
            "parts": "{'train': 30, 'val': 10}",
            "members": "6345d5927c4605c7",
            "divides": "132369a3b7f24fa6",
            "size": 40,
            "content": {
                "index": "73b2849c56a09ad2",
                "field 'x'": "8e6f0c7abe325eab",
                "field 'name'": "f2c30bf4d5812823",
                "field 'words'": "ed03c10fa624abbb",
            },
            "used": "eAHrcyhg0AAABUMBZw==",
        }
    ]


def test_the_folder_of_the_files_changes_nothing():
    def part(folder):
        names = [f"{folder}/{i}/image.png" for i in range(9)]
        return tnl.ListDataset(names, open, path=folder).split(PARTS)["val"]

    assert prints(part("/home/a")) == prints(part("C:\\data\\b")) == prints(part("."))


def test_a_sources_random_augmentation_changes_nothing():
    def parts(noise, labels=range(20)):
        return tnl.ListDataset(range(20), lambda i: (np.full(3, i) + noise(), labels[i])).split(PARTS)

    before = global_state()
    train = parts(np.random.default_rng().random)["train"]
    check(train, parts(np.random.rand)["val"])
    check(train, parts(float)["val"])
    refused(train, parts(float, range(20)[::-1])["val"], "other content")
    assert global_state() == before


def test_torchvisions_transforms_change_nothing():
    class Vision(torch.utils.data.Dataset):
        def __init__(self, transform, first=0):
            self.transform, self.target_transform, self.transforms = transform, None, None
            self.first = first

        def __len__(self):
            return 20

        def __getitem__(self, index):
            image = Image.new("L", (8, 8), self.first + index)
            return self.transform(image) if self.transform else image, 0

    source = Vision(lambda image: image.resize((4, 4)))
    train = Subset(source, range(15))
    check(train, Subset(Vision(np.array), range(15, 20)))
    refused(train, Subset(Vision(np.array, first=1), range(15, 20)), "other content")
    assert source[0][0].size == (4, 4)


def test_periods():
    def periods(text, partitions=PARTS, warmup=0):
        tape = np.frombuffer(text, np.uint8)
        return tnl.TableDataset([{"input": tape[:-1], "target": tape[1:]}]).split_time(partitions, warmup)

    text = np.random.default_rng(0).bytes(50_000)
    train = periods(text)["train"]
    check(train, periods(text, warmup=5)["val"])
    refused(train, periods(b"A new paragraph. " + text)["val"], "other content")
    refused(train, periods(text[20_000:] + text[:20_000])["val"], "other content")
    refused(train, periods(text, {"train": 0.5, "val": 0.5})["val"], "its parts are")


def test_an_archive_that_has_grown():
    def parts():
        with tnl.IndexedDatasetWriter("x.idx", dtype="bfloat16", append=True) as writer:
            writer.add_rows(torch.arange(8.0))
        return tnl.IndexedDataset("x").split(PARTS)

    refused(parts()["train"], parts()["val"], "has 16 samples, and had 8")


def test_ten_million_samples_take_no_decoding_and_little_time():
    loaded = []
    source = tnl.ListDataset(range(10**7), lambda i: loaded.append(i) or i)
    part = source.shuffle(0).split({"train": 0.9, "val": 0.1})["train"]
    start = time.process_time()
    found = part.split_fingerprints()
    check_splits(found, found)
    assert time.process_time() - start < 1
    assert len(loaded) == 16
