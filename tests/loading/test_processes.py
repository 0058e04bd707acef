"""Each sample once on two processes, whatever the data draws and whether or not it shards itself."""

import contextlib

import pytest
import torch

from tests.distributed.test_processes import LIMIT, started
from tests.loading import jobs
from tests.loading.support import values


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("two")):
        with started("-m", "tests.loading.jobs") as process:
            errors = process.communicate(timeout=LIMIT)[1]
        assert process.returncode == 0, errors[-4000:]
        return [torch.load(f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", jobs.ONCE)
@pytest.mark.parametrize("stage", ["seen", "validated"])
def test_each_sample_comes_once(ranks, name, stage):
    for epoch in range(2):
        batches = [batch for rank in ranks for number, _, batch in rank[name][stage] if number == epoch]
        assert sorted(value for batch in batches for value in batch) == list(range(jobs.COUNT))


@pytest.mark.parametrize("name", jobs.RESUMABLE)
def test_a_resume_ends_as_unbroken(ranks, name):
    for rank in ranks:
        whole, rest = rank[name], rank[f"{name}, resumed"]
        assert rest["seen"] == [entry for entry in whole["seen"] if entry[1] >= 8]
        assert rest["weight"] == whole["weight"]


def test_a_distributed_sampler_is_told_the_epoch(ranks):
    seen = ranks[0]["distributed sampler"]["seen"]
    assert seen[0][2] != next(batch for epoch, _, batch in seen if epoch == 1)


def test_a_plain_module_restores_each_process_s_own_state(ranks):
    assert all(rank["plain, resumed"] == rank["plain"][8:] for rank in ranks)


def test_rebalanced_sequences_are_those_of_one_process_with_all_the_lanes(ranks):
    loader = jobs.rebalanced(lanes=4).train_dataloader()
    together = [sorted(one + two) for one, two in zip(*(rank["sequences"] for rank in ranks), strict=True)]
    assert together == [sorted(values(chunk)) for _ in range(3) for chunk in loader]


@pytest.mark.parametrize("message", jobs.REFUSED)
def test_what_cannot_be_shared_is_refused_on_every_process(ranks, message):
    assert all(message in rank[message] for rank in ranks)
