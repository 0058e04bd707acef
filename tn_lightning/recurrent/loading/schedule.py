"""Which steps of which sequence stand where: a pure function of lengths, seed and epoch."""

import copy
import heapq
from typing import NamedTuple, Self

import numpy as np

from ...data.indices import stable_generator
from . import packing


class Lane(NamedTuple):
    """The pieces of sequences in one lane during one epoch, in order.

    Attributes:
        start: Each piece's first step in the lane.
        length: Its number of steps.
        sequence: Its sequence.
        first: Its first step in that sequence; above 0 only where a stream was cut.
        unscored: How many of its first steps only warm the state up, being scored in another piece.
    """

    start: np.ndarray
    length: np.ndarray
    sequence: np.ndarray
    first: np.ndarray
    unscored: np.ndarray


class Schedule:
    """Deals sequences to the lanes of all processes once, balanced by length.

    An epoch only reorders each lane and exchanges sequences of equal length, so every epoch has the same
    number of chunks. Lanes are numbered from the longest, so those that have run out are the last ones.

    Args:
        lengths: Each sequence's number of steps.
        lanes: The lanes of all processes together.
        chunk: The steps in a chunk.
        mid_chunk: Whether a sequence may start inside a chunk.
        labelled: Keep enough of each sequence in its last chunk for its label to learn from. For that, even
            without `mid_chunk`, a long one starts inside a chunk, after idle steps.
        cut: Cut sequences longer than a chunk across the lanes, so that all are equally full.
        warmup: Steps by which a piece that starts at a cut begins earlier.
        phase: From 0 to 1; moves the cuts, and with them the chunks' boundaries, by that part of a chunk.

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
        warmup: int = 0,
        phase: float | None = None,
    ) -> None:
        unit = 1 if mid_chunk else chunk
        whole = np.where(lengths > chunk, 0, lengths) if cut else lengths
        if labelled:
            blocks = (
                packing.for_labels(whole, chunk) if mid_chunk else packing.ending_with_chunks(whole, chunk)
            )
        else:
            blocks = packing.one_each(whole, unit)
        lane, loads = _deal(blocks.size, lanes)
        self._length = lengths[blocks.sequence]
        self._first = self._unscored = np.zeros_like(self._length)
        self._by_length = _groups(self._length)
        if cut:
            pieces = packing.cut_across_lanes(lengths - whole, loads, chunk, unit, warmup, phase)
            added = packing.one_each(pieces.length, unit)._replace(sequence=pieces.sequence)
            blocks = packing.Blocks(*map(np.concatenate, zip(blocks, added, strict=True)))
            lane, self._length = np.append(lane, pieces.lane), np.append(self._length, pieces.length)
            self._first = np.append(self._first, pieces.first)
            self._unscored = np.append(self._unscored, pieces.unscored)
            loads = np.bincount(lane, blocks.size, lanes).astype(np.int64)
        longest_first = np.argsort(-loads, kind="stable")
        self.chunks = -(-loads[longest_first[: np.count_nonzero(loads)]] // chunk)
        self._blocks, self._chunk = blocks, chunk
        self._first_piece = blocks.pieces.cumsum() - blocks.pieces
        self._by_lane = _groups(np.argsort(longest_first)[lane])

    def renumbered(self, lengths: np.ndarray, reordered: np.ndarray) -> Self:
        """Return this schedule, which is for `lengths`, for the same lengths in another order."""
        numbers = np.empty_like(lengths)
        numbers[np.argsort(lengths, kind="stable")] = np.argsort(reordered, kind="stable")
        clone = copy.copy(self)
        clone._blocks = self._blocks._replace(sequence=numbers[self._blocks.sequence])
        return clone

    def epoch(self, lanes: range, seed: int | None, spare: int = 0) -> list[Lane]:
        """Lay out some of the lanes.

        Args:
            lanes: Their numbers.
            seed: That of the order, or None for the dataset's.
            spare: Chunks by which to lengthen every lane, as idle gaps between its sequences.
        """
        sequence, orders, random = self._blocks.sequence, self._by_lane, stable_generator(seed or 0)
        if seed is not None:
            sequence = sequence.copy()
            for equals in self._by_length:
                if len(equals) > 1:
                    sequence[equals] = random.permutation(sequence[equals])
            orders = [random.permutation(order) for order in orders]
        gaps = random.random_sample((len(orders), spare))
        return [self._lane(orders[lane], sequence, gaps[lane]) for lane in lanes if lane < len(self.chunks)]

    def _lane(self, order: np.ndarray, sequence: np.ndarray, gaps: np.ndarray) -> Lane:
        size, count = self._blocks.size[order], self._blocks.pieces[order]
        pieces = ranges(self._first_piece[order], self._first_piece[order] + count)
        idle = np.bincount((gaps * len(order)).astype(np.int64), minlength=len(order)) * self._chunk
        start = np.repeat((size + idle).cumsum() - size, count) + self._blocks.offset[pieces]
        return Lane(
            start, self._length[pieces], sequence[pieces], self._first[pieces], self._unscored[pieces]
        )


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the numbers of each `range(start, stop)`, end to end."""
    counts = stops - starts
    shifts = np.repeat(stops - counts.cumsum(), counts)
    return shifts + np.arange(len(shifts))


def _groups(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct key, by ascending key."""
    narrow = keys.astype(np.min_scalar_type(keys.max(initial=0)))  # NumPy sorts short integers by radix.
    order = np.argsort(narrow, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _deal(sizes: np.ndarray, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """Put each block, the largest first, into the emptiest lane. Return the blocks' lanes and the loads."""
    order = np.concatenate(_groups(sizes)[::-1])
    heap = list(range(lanes))  # A lane's entry is its load times the number of lanes, plus its number.
    entries = [heapq.heapreplace(heap, heap[0] + size) for size in (sizes[order] * lanes).tolist()]
    lane = np.empty_like(sizes)
    lane[order] = np.array(entries, np.int64) % lanes
    return lane, np.bincount(lane, sizes, lanes).astype(np.int64)
