"""Fit sequences into lanes: whole, in blocks that can be reordered, or cut where a lane is full."""

from collections import Counter
from typing import NamedTuple, TypeVar

import numpy as np

Steps = TypeVar("Steps", int, np.ndarray)


class Blocks(NamedTuple):
    """Pieces of sequences in blocks. The pieces of a block are adjacent and in order.

    Attributes:
        size: For each block, the steps of a lane that it takes up.
        pieces: For each block, its number of pieces.
        sequence: For each piece, its sequence.
        offset: For each piece, its first step within the block.
    """

    size: np.ndarray
    pieces: np.ndarray
    sequence: np.ndarray
    offset: np.ndarray


def one_each(lengths: np.ndarray, unit: int) -> Blocks:
    """Give each sequence a block of its own, of whole `unit`s; empty sequences get none."""
    sequence = np.flatnonzero(lengths)
    size = _round_up(lengths[sequence], unit)
    return Blocks(size, np.ones_like(size), sequence, np.zeros_like(size))


def ending_with_chunks(lengths: np.ndarray, chunk: int) -> Blocks:
    """Give each sequence whole chunks. A long one ends with them, so its label's gradient reaches far."""
    blocks = one_each(lengths, chunk)
    # Its first chunk keeps two steps: batch normalization has no statistics of a single position.
    spare = np.minimum(blocks.size - lengths[blocks.sequence], max(chunk - 2, 0))
    return blocks._replace(offset=np.where(blocks.size > chunk, spare, 0))


def for_labels(lengths: np.ndarray, chunk: int) -> Blocks:
    """Pack so that a label's gradient reaches its whole sequence, or at least half a chunk of a longer one.

    A sequence is its whole chunks and a remainder of 1 to `chunk` steps. Remainders are packed into chunks,
    the largest that fits first. A long sequence puts its remainder last in that chunk and runs on through
    whole ones. A second long one may come first, ending with its remainder, if that is half a chunk or more.
    """
    sequences = np.flatnonzero(lengths)
    # A kind is twice the remainder, plus one for a long sequence.
    kinds = 2 * ((lengths[sequences] - 1) % chunk + 1) + (lengths[sequences] > chunk)
    order = np.argsort(kinds, kind="stable")
    names, firsts, counts = (
        each.tolist() for each in np.unique(kinds[order], return_index=True, return_counts=True)
    )
    left, cursor = Counter(dict(zip(names, counts, strict=True))), dict(zip(names, firsts, strict=True))
    parts = []
    while left:
        pattern = _pattern(left, chunk)
        times = min(left[kind] // uses for kind, uses in Counter(pattern).items())
        members = np.empty((times, len(pattern)), np.int64)
        for column, kind in enumerate(pattern):
            members[:, column] = sequences[order[cursor[kind] : cursor[kind] + times]]
            cursor[kind] += times
            left[kind] -= times
        left = +left
        parts.append(
            _lay_out(members, lengths[members], chunk, leading=sum(kind % 2 for kind in pattern) == 2)
        )
    return Blocks(*map(np.concatenate, zip(*parts, strict=True)))


def _pattern(left: Counter[int], chunk: int) -> list[int]:
    """Choose the kinds that share one chunk, in their order."""
    room = chunk
    short: list[int] = []
    long: list[int] = []
    for kind in sorted(left, reverse=True):
        size, taken = kind // 2, long if kind % 2 else short
        for _ in range(min(left[kind], room // size)):
            if taken is long and long and (len(long) == 2 or long[0] // 2 * 2 < chunk):
                break
            taken.append(kind)
            room -= size
    return long[:-1] + short + long[-1:]


def _lay_out(members: np.ndarray, lengths: np.ndarray, chunk: int, leading: bool) -> Blocks:
    """Align each row's sequences to the end of whole chunks, except for a leading long one."""
    size = _round_up(lengths.sum(1), chunk)
    offset = size[:, None] - lengths[:, ::-1].cumsum(1)[:, ::-1]
    if leading:
        offset[:, 0] = 0
    return Blocks(size, np.full(len(size), members.shape[1]), members.ravel(), offset.ravel())


class CutPieces(NamedTuple):
    """For each piece, its lane and what `Lane` says of it."""

    lane: np.ndarray
    length: np.ndarray
    sequence: np.ndarray
    first: np.ndarray
    unscored: np.ndarray


def cut_across_lanes(
    lengths: np.ndarray, loads: np.ndarray, chunk: int, unit: int, warmup: int, phase: float | None
) -> CutPieces:
    """Lay sequences end to end, and cut where a lane is full.

    Args:
        lengths: Each sequence's number of steps, or 0 to leave it out.
        loads: The steps that each lane holds already.
        chunk: The steps in a chunk.
        unit: Pieces start at its multiples: 1, or `chunk`.
        warmup: As in `Schedule`.
        phase: As in `Schedule`.
    """
    warmup = _round_up(warmup, unit)
    sequence = np.flatnonzero(lengths)
    first, stop = np.zeros_like(sequence), lengths[sequence]
    if phase is not None:
        # A sequence's head goes to the very end. That moves all that follows it, unless sequences start with
        # chunks: then each of the longest gives up its own.
        moved = np.flatnonzero(stop > warmup + chunk)
        moved = moved[:1] if unit == 1 else moved[np.argsort(-stop[moved], kind="stable")[: len(loads)]]
        first[moved] = heads = warmup + _head(stop[moved], chunk, unit, phase)
        sequence, first, stop = (
            np.append(sequence, sequence[moved]),
            np.append(first, 0 * heads),
            np.append(stop, heads),
        )
    size = _round_up(stop - first, unit)
    ends, total = size.cumsum(), int(size.sum())
    level = _round_up(total + int(loads.sum()), len(loads) * unit) // len(loads)
    lane_ends = np.maximum(level - loads, 0).cumsum().clip(max=total)
    edges = np.union1d([0], np.union1d(ends, lane_ends))
    starts = edges[:-1]
    which = np.searchsorted(ends, starts, side="right")
    begin = first[which] + starts - (ends - size)[which]
    length, unscored = np.minimum(np.diff(edges), stop[which] - begin), np.minimum(begin, warmup)
    lane = np.searchsorted(lane_ends, starts, side="right")
    return CutPieces(lane, length + unscored, sequence[which], begin - unscored, unscored)


def _head(lengths: np.ndarray, chunk: int, unit: int, phase: float) -> np.ndarray:
    """Return the steps to take off each sequence. It takes up the same room at every phase."""
    if unit == 1:
        return np.full_like(lengths, int(phase * chunk))
    # A head shorter than the last chunk's part costs one more chunk, any other none. Take the wider range.
    last = (lengths - 1) % chunk + 1
    low, high = np.where(2 * last > chunk + 1, 1, last), np.where(2 * last > chunk + 1, last, chunk + 1)
    return low + (phase * (high - low)).astype(np.int64)


def _round_up(steps: Steps, unit: int) -> Steps:
    return -(-steps // unit) * unit
