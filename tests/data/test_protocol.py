"""Wrappers that are written outside the package join the read protocol."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import tn_lightning as tnl
from tests.data.helpers import assert_same, global_state, ids, numbered
from tn_lightning._internal.splits import check_splits
from tn_lightning.data import WrapperDataset
from tn_lightning.data.reader import EpochReader

HALVES = {"train": 0.5, "val": 0.5}


class EveryOther(WrapperDataset):
    """The even samples or the odd ones, as each epoch draws."""

    offset = 0

    def size(self):
        return len(self.dataset) // 2

    def map_indices(self, indices):
        return 2 * indices + self.offset

    def for_epoch(self, seed):
        drawn = super().for_epoch(seed)
        drawn.offset = random.Random(seed).randrange(2)
        return drawn


class Jitter(WrapperDataset):
    def read_request(self, request):
        samples = request.as_form("samples").read(self.dataset)
        return request.deliver(request.map(self, self.jitter, samples))

    def jitter(self, sample):
        sample["input"] += np.random.rand()
        return sample


def epoch(dataset, batch_size, number=0):
    reader = EpochReader(dataset, 0, number)
    starts = range(0, len(reader), batch_size)
    batches = [reader.batch(np.arange(start, start + batch_size), start) for start in starts]
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def test_mapped_indices_reach_the_source_in_one_call():
    calls = []

    class Logged(tnl.TensorDataset):
        def get_batch(self, indices):
            calls.append(indices.tolist())
            return super().get_batch(indices)

    picked = EveryOther(Logged(numbered().fields))
    assert picked.sample([4, 0, 1]).batch(3)[0]["id"].tolist() == [8, 0, 2]
    assert calls == [[8, 0, 2]]
    assert ids(picked) == next(iter(DataLoader(picked, 5)))["id"].tolist() == [0, 2, 4, 6, 8]
    assert ids([picked[-1], picked.get(-1)]) == [8, 8]


def test_a_wrapper_draws_for_each_epoch_and_so_do_the_layers_beneath():
    picked = EveryOther(numbered())
    assert {epoch(picked.shuffle(), 5, number)["id"].min().item() for number in range(8)} == {0, 1}
    assert ids(picked) == [0, 2, 4, 6, 8]
    over_a_draw = Jitter(numbered().shuffle(size=5))
    assert len({tuple(epoch(over_a_draw, 5, number)["id"].tolist()) for number in range(3)}) == 3


def test_a_wrappers_code_is_seeded_by_position_and_gets_copies():
    source = numbered(12)
    noisy, before = Jitter(Jitter(source)), global_state()
    assert_same(epoch(noisy, 1), epoch(noisy, 12))
    assert not epoch(noisy, 12, number=1)["input"].equal(epoch(noisy, 12)["input"])
    assert global_state() == before
    noisy[0]
    assert_same(source[:], numbered(12)[:])


def test_splits_are_traced_through_a_wrapper():
    def part(seed, name):
        return Jitter(EveryOther(numbered(40).shuffle(seed)).split(HALVES)[name]).split_fingerprints()

    check_splits(part(0, "train"), part(0, "val"))
    with pytest.raises(ValueError, match="6 of its samples were in the training part"):
        check_splits(part(0, "train"), part(1, "val"))
    groups = np.arange(40) // 10
    assert set(groups[ids(EveryOther(numbered(40)).split(HALVES, groups=groups)["val"])]) == {2, 3}


def test_a_wrapper_that_repeats_samples_is_not_split():
    class Twice(EveryOther):
        def map_indices(self, indices):
            return indices // 2

    with pytest.raises(ValueError, match="repeats samples after Twice"):
        Twice(numbered()).split(HALVES)


def test_a_wrapper_with_its_own_size_needs_its_own_indices_or_get():
    class Half(WrapperDataset):
        def size(self):
            return len(self.dataset) // 2

    class Odd(Half):
        def get(self, index):
            return self.dataset[2 * index + 1]

    with pytest.raises(NotImplementedError, match=r"Half .* must define `map_indices`"):
        Half(numbered())[0]
    parts = Odd(numbered(8)).split(HALVES)
    assert parts["val"][:]["id"].tolist() == [5, 7]
    assert parts["val"].split_fingerprints()[0]["size"] == 4
