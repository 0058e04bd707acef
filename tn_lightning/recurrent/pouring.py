"""Cutting long sequences across the lanes, so that all are equally full."""

from typing import NamedTuple, TypeVar

import numpy as np

Steps = TypeVar("Steps", int, np.ndarray)


class Poured(NamedTuple):
    """For each piece, its lane and what `Lane` says of it."""

    lane: np.ndarray
    length: np.ndarray
    sequence: np.ndarray
    first: np.ndarray
    unscored: np.ndarray


def pour(
    lengths: np.ndarray, loads: np.ndarray, chunk: int, unit: int, warmup: int, phase: float | None
) -> Poured:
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
    return Poured(lane, length + unscored, sequence[which], begin - unscored, unscored)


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
