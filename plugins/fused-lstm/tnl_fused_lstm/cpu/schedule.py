"""Deal the lanes of a call to groups of threads, and number their positions in the order of the work."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from tn_lightning.recurrent.layers import RNNCall

from .kernels.compiler import cached

_BLOCK = 352  # About how many positions of a group go through the products without recurrence at a time.
_NO_RESET = np.zeros((0, 0), bool)


class Schedule(NamedTuple):
    """The positions that exist: group by group, step by step, and within a step longest lane first.

    Attributes:
        capacity: The most positions that a group has in one block.
        lanes: `(groups, width)`: each group's lanes, longest first, then -1.
        starts: `(groups, steps + 2)`: the first position of each group and step; then the end, twice.
        blocks: The steps at which blocks begin, and the end.
        rows: `(directions, positions)`: each position's row of the input and output.
        resets: For each position, 1 if it starts from zeros. Empty if none does.
        addresses: Those of the five arrays, as the kernels count them; 0 for an empty one.
    """

    capacity: int
    lanes: np.ndarray
    starts: np.ndarray
    blocks: np.ndarray
    rows: np.ndarray
    resets: np.ndarray
    addresses: tuple[int, ...]


def plan(call: RNNCall, groups: int) -> Schedule:
    """Schedule a call. Every group gets a position, provided that so many lanes have one."""
    if call.lengths is None:
        lengths, order = np.array([call.input.shape[0]] * call.h.shape[1]), np.arange(call.h.shape[1])
    else:
        lengths, order = call.lengths.astype(np.int64), (-call.lengths).argsort(kind="stable")
    reset = _NO_RESET if call.reset is None else call.reset.copy()
    return Schedule(*planner()(lengths, order, reset, groups, call.directions, call.packed))


@functools.cache
def planner() -> Callable[..., tuple]:
    """Return the compiled part of `plan`."""
    integers = numba.int64[::1]
    arguments = integers, integers, numba.boolean[:, ::1], numba.int64, numba.int64, numba.boolean
    return cached(numba.njit, _plan, arguments, boundscheck=True)


def _plan(
    lengths: np.ndarray, order: np.ndarray, reset: np.ndarray, groups: int, directions: int, packed: bool
) -> tuple:
    steps = lengths[order[0]]
    lanes, totals = _deal(lengths, order, groups)
    first_rows, alive = np.zeros(steps + 1, np.int64), len(lengths)
    for step in range(steps):
        while packed and lengths[alive - 1] <= step:
            alive -= 1
        first_rows[step + 1] = first_rows[step] + alive

    starts = np.empty((groups, steps + 2), np.int64)
    rows = np.empty((directions, totals.sum()), np.int64)
    resets = np.empty(totals.sum() if reset.size else 0, np.int64)
    position = 0
    for group in range(groups):
        for step in range(steps + 2):
            starts[group, step] = position
            for lane in lanes[group]:
                if lane < 0 or lengths[lane] <= step:
                    break
                rows[0, position] = first_rows[step] + lane
                if directions == 2:
                    rows[1, position] = first_rows[lengths[lane] - 1 - step] + lane
                if reset.size:
                    resets[position] = reset[step, lane]
                position += 1

    blocks, capacity = _cut(starts, totals.max())
    addresses = _address(lanes), _address(starts), _address(blocks), _address(rows), _address(resets)
    return capacity, lanes, starts, blocks, rows, resets, addresses


@numba.njit(boundscheck=True)
def _deal(lengths: np.ndarray, order: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each lane, longest first, to the group with the fewest positions. Count the positions of each."""
    totals, counts = np.zeros(groups, np.int64), np.zeros(groups, np.int64)
    seats = np.empty((len(order), 2), np.int64)
    for i, lane in enumerate(order):
        group = totals.argmin()
        seats[i, 0], seats[i, 1] = group, counts[group]
        totals[group] += lengths[lane]
        counts[group] += 1
    lanes = np.full((groups, counts.max()), -1, np.int64)
    for i, lane in enumerate(order):
        lanes[seats[i, 0], seats[i, 1]] = lane
    return lanes, totals


@numba.njit(boundscheck=True)
def _cut(starts: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """Cut the steps into blocks, the same for every group so that all threads meet equally often."""
    steps = starts.shape[1] - 2
    size = -(-most // max(1, (most + _BLOCK // 2) // _BLOCK))
    blocks, count, capacity = np.zeros(steps + 1, np.int64), 0, 0
    for step in range(1, steps + 1):
        largest = 0
        for row in starts:
            largest = max(largest, row[step] - row[blocks[count]])
        if largest >= size or step == steps:
            count += 1
            blocks[count], capacity = step, max(capacity, largest)
    return blocks[: count + 1], capacity


@numba.njit
def _address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data) // 4 if array.size else 0  # type: ignore[return-value]
