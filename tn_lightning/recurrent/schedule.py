"""Which steps of which sequence stand where: a pure function of lengths, seed and epoch."""

import heapq
from typing import NamedTuple

import numpy as np

from ..data.indices import stable_generator
from . import packing


class Lane(NamedTuple):
    """The pieces of sequences in one lane during one epoch, in order.

    Attributes:
        start: Each piece's first step in the lane.
        length: Its number of steps.
        sequence: Its sequence.
        first: Its first step in that sequence; above 0 only where a stream was cut.
    """

    start: np.ndarray
    length: np.ndarray
    sequence: np.ndarray
    first: np.ndarray


class Schedule:
    """Deals sequences to the lanes of all processes once, balanced by length.

    An epoch only reorders each lane and exchanges sequences of equal length, so every epoch has the same
    number of chunks. Lanes are numbered from the longest, so those that have run out are the last ones.

    Args:
        lengths: Each sequence's number of steps.
        lanes: The lanes of all processes together.
        chunk: The steps in a chunk.
        mid_chunk: Whether a sequence may start inside a chunk.
        labelled: Keep enough of each sequence in its last chunk for its label to learn from.
        cut: Pour sequences longer than a chunk across the lanes, so that all are equally full.

    Attributes:
        chunks: For each lane that has any data, its number of chunks.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        lanes: int,
        chunk: int,
        *,
        mid_chunk: bool,
        labelled: bool = False,
        cut: bool = False,
    ) -> None:
        unit = 1 if mid_chunk else chunk
        whole = np.where(lengths > chunk, 0, lengths) if cut else lengths
        blocks = packing.for_labels(whole, chunk) if labelled and mid_chunk else packing.one_each(whole, unit)
        lane, loads = _deal(blocks.size, lanes)
        self._length, self._first = lengths[blocks.sequence], np.zeros_like(blocks.sequence)
        self._exchangeable = len(blocks.sequence)
        if cut:
            poured, (poured_lane, length, first) = _pour(lengths - whole, loads, unit)
            blocks = packing.Blocks(*map(np.concatenate, zip(blocks, poured, strict=True)))
            lane = np.concatenate([lane, poured_lane])
            self._length, self._first = (
                np.concatenate([self._length, length]),
                np.concatenate([self._first, first]),
            )
            loads = np.bincount(lane, blocks.size, lanes).astype(np.int64)
        longest_first = np.argsort(-loads, kind="stable")
        self.chunks = -(-loads[longest_first[: np.count_nonzero(loads)]] // chunk)
        self._blocks = blocks
        self._first_piece = blocks.pieces.cumsum() - blocks.pieces
        self._by_lane = _groups(np.argsort(longest_first)[lane])
        self._by_length = _groups(self._length[: self._exchangeable])

    def epoch(self, lanes: range, seed: int | None) -> list[Lane]:
        """Lay out some of the lanes, in an order that follows from `seed`, or in the dataset's if None."""
        sequence, orders = self._blocks.sequence, self._by_lane
        if seed is not None:
            random, sequence = stable_generator(seed), sequence.copy()
            for equals in self._by_length:
                if len(equals) > 1:
                    sequence[equals] = random.permutation(sequence[equals])
            orders = [random.permutation(order) for order in orders]
        return [self._lane(orders[lane], sequence) for lane in lanes if lane < len(self.chunks)]

    def _lane(self, order: np.ndarray, sequence: np.ndarray) -> Lane:
        size, count = self._blocks.size[order], self._blocks.pieces[order]
        pieces = np.repeat(self._first_piece[order] - (count.cumsum() - count), count) + np.arange(
            count.sum()
        )
        start = np.repeat(size.cumsum() - size, count) + self._blocks.offset[pieces]
        return Lane(start, self._length[pieces], sequence[pieces], self._first[pieces])


def _groups(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct key, by ascending key."""
    narrow = keys.astype(np.min_scalar_type(keys.max(initial=0)))  # NumPy sorts short integers by radix.
    order = np.argsort(narrow, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _deal(sizes: np.ndarray, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each block, the largest first, to the emptiest lane. Returns the blocks' lanes and the loads."""
    order = np.concatenate(_groups(sizes)[::-1])
    heap = list(range(lanes))  # A lane's entry is its load times the number of lanes, plus its number.
    entries = [heapq.heapreplace(heap, heap[0] + size) for size in (sizes[order] * lanes).tolist()]
    lane = np.empty_like(sizes)
    lane[order] = np.array(entries, np.int64) % lanes
    return lane, np.bincount(lane, sizes, lanes).astype(np.int64)


def _pour(lengths: np.ndarray, loads: np.ndarray, unit: int) -> tuple[packing.Blocks, tuple[np.ndarray, ...]]:
    """Lay sequences end to end and cut where a lane is full. Also gives lanes, lengths and starts."""
    whole = packing.one_each(lengths, unit)
    total = int(whole.size.sum())
    level = -(-(total + int(loads.sum())) // (len(loads) * unit)) * unit
    sequence_ends = whole.size.cumsum()
    lane_ends = np.maximum(level - loads, 0).cumsum().clip(max=total)
    edges = np.union1d([0], np.union1d(sequence_ends, lane_ends))
    starts, size = edges[:-1], np.diff(edges)
    which = np.searchsorted(sequence_ends, starts, side="right")
    sequence, first = whole.sequence[which], starts - (sequence_ends - whole.size)[which]
    blocks = packing.Blocks(size, np.ones_like(size), sequence, np.zeros_like(size))
    lane = np.searchsorted(lane_ends, starts, side="right")
    return blocks, (lane, np.minimum(size, lengths[sequence] - first), first)
