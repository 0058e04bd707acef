import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tn_lightning.recurrent.loading.schedule import Schedule

lengths_lists = st.lists(st.integers(0, 40), min_size=1, max_size=40).filter(any)


def pieces(schedule, lanes, seed):
    return [
        list(zip(*map(np.ndarray.tolist, lane[:4]), strict=True))
        for lane in schedule.epoch(range(lanes), seed)
    ]


@settings(max_examples=300)
@given(
    lengths_lists, st.integers(1, 6), st.integers(1, 12), st.booleans(), st.sampled_from(["", "label", "cut"])
)
def test_every_position_comes_once_in_an_epoch_of_fixed_length(lengths, lanes, chunk, mid_chunk, mode):
    schedule = Schedule(
        np.array(lengths), lanes, chunk, mid_chunk=mid_chunk, labelled=mode == "label", cut=mode == "cut"
    )
    assert list(schedule.chunks) == sorted(schedule.chunks, reverse=True)
    for seed in (None, 1, 2):
        seen = []
        for lane, chunks in zip(pieces(schedule, lanes, seed), schedule.chunks, strict=True):
            end = 0
            for start, length, sequence, first in lane:
                assert start >= end and length > 0
                assert mid_chunk or start % chunk == 0 or (mode == "label" and length > chunk)
                assert mode == "cut" or (first, length) == (0, lengths[sequence])
                end = start + length
                seen += [(sequence, first + step) for step in range(length)]
            assert -(-end // chunk) == chunks
        assert sorted(seen) == [
            (index, step) for index, length in enumerate(lengths) for step in range(length)
        ]


@settings(max_examples=200)
@given(lengths_lists, st.integers(1, 4), st.integers(1, 12))
def test_a_label_sees_its_whole_sequence_or_half_a_chunk(lengths, lanes, chunk):
    schedule = Schedule(np.array(lengths), lanes, chunk, mid_chunk=True, labelled=True)
    for lane in pieces(schedule, lanes, seed=3):
        for start, length, _, _ in lane:
            reached = min(length, (start + length - 1) % chunk + 1)
            assert reached == length if length <= chunk else reached >= chunk / 2


@given(lengths_lists, st.integers(1, 4), st.integers(1, 12))
def test_a_label_sees_its_whole_sequence_or_nearly_a_chunk_without_refills(lengths, lanes, chunk):
    schedule = Schedule(np.array(lengths), lanes, chunk, mid_chunk=False, labelled=True)
    for lane in pieces(schedule, lanes, seed=3):
        for start, length, _, _ in lane:
            assert (start + length - 1) % chunk + 1 >= (length if length <= chunk else chunk - 1)


@pytest.mark.parametrize(("low", "high"), [(1, 20), (1, 64), (20, 200), (65, 129), (200, 600)])
@pytest.mark.parametrize("labelled", [False, True])
def test_lanes_are_full(low, high, labelled):
    lengths = np.random.default_rng(0).integers(low, high, 5000)
    schedule = Schedule(lengths, 16, 64, mid_chunk=True, labelled=labelled)
    assert lengths.sum() / (schedule.chunks[0] * 64 * 16) > (0.95 if labelled else 0.98)


@pytest.mark.parametrize("lengths", [[10_000], [2000] * 5, [9000, 3, 5, 992]])
def test_a_stream_is_cut_to_fill_all_lanes_with_few_cuts(lengths):
    lanes = pieces(Schedule(np.array(lengths), 4, 10, mid_chunk=True, cut=True), 4, None)
    assert [sum(piece[1] for piece in lane) for lane in lanes] == [2500] * 4
    assert sum(map(len, lanes)) <= len(lengths) + 3


def test_order_follows_the_seed_and_sequences_change_lanes():
    schedule = Schedule(np.random.default_rng(0).integers(1, 6, 200), 4, 8, mid_chunk=True)
    assert pieces(schedule, 4, 1) == pieces(schedule, 4, 1)
    first, second = ({piece[2] for piece in pieces(schedule, 4, seed)[0]} for seed in (1, 2))
    assert len(first & second) < len(first) / 2


def test_a_process_computes_its_own_lanes_alone():
    schedule = Schedule(np.arange(50), 6, 4, mid_chunk=True)
    for own, same in zip(schedule.epoch(range(1, 6, 2), 5), schedule.epoch(range(6), 5)[1::2], strict=True):
        assert all(map(np.array_equal, own, same))
