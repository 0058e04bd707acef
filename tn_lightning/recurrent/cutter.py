"""Filling chunks from the sequences that a schedule has put into some lanes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .chunk import Chunk
from .schedule import Lane
from .sequence import Form, Path, Sequence

Arrays = dict[Path, np.ndarray]
"""A chunk's fields by path, each of shape (steps, lanes, ...)."""

_MASK, _RESET, _ID = ("mask",), ("reset",), ("sequence_id",)


class Cutter:
    """Cuts chunks out of lanes. It loads a sequence when a lane reaches it, and holds it until it ends."""

    def __init__(self, lanes: list[Lane], chunk: int, form: Form, load: Callable[[int], Sequence]) -> None:
        self.lanes, self.chunk, self.form, self.load = lanes, chunk, form, load
        self._ends = [lane.start + lane.length for lane in lanes]
        self._last = [int(ends[-1]) for ends in self._ends]
        self._tables = [np.stack(lane, axis=1) for lane in lanes]
        self._held: dict[int, Sequence] = {}
        # A cut sequence stands in several lanes, and is held until the last of them is through with it.
        cut = np.concatenate([[], *(lane.sequence[lane.first + lane.unscored > 0] for lane in lanes)])
        self._needed_until: dict[int, int] = {}
        for lane, ends in zip(lanes, self._ends, strict=True) if len(cut) else ():
            for piece in np.flatnonzero(np.isin(lane.sequence, cut)):
                index = int(lane.sequence[piece])
                self._needed_until[index] = max(int(ends[piece]), self._needed_until.get(index, 0))

    def cut(self, number: int) -> Arrays:
        """Return a chunk of the lanes that have not run out."""
        begin, end = number * self.chunk, (number + 1) * self.chunk
        arrays = idle(self.form, self.chunk, sum(last > begin for last in self._last))
        held, self._held = self._held, {}
        for column in range(arrays[_ID].shape[1]):
            for start, length, index, first, unscored in self._pieces(column, begin, end):
                sequence = held.get(index) or held.setdefault(index, self.load(index))
                low, high = max(start, begin), min(start + length, end)
                rows = slice(low - begin, high - begin)
                _copy(sequence, slice(first + low - start, first + high - start), arrays, rows, column)
                if low == start:
                    arrays[_RESET][low - begin, column] = True
                if low < start + unscored:
                    arrays[_MASK][low - begin : min(start + unscored, end) - begin, column] = False
                if start + length > end:
                    self._held[index] = sequence
        self._held |= {
            index: held[index] for index, until in self._needed_until.items() if until > end and index in held
        }
        return arrays

    def _pieces(self, column: int, begin: int, end: int) -> list[list[int]]:
        """Return the fields of `Lane` for each of a lane's pieces between two steps."""
        first, stop = (
            self._ends[column].searchsorted(begin, "right"),
            self.lanes[column].start.searchsorted(end),
        )
        return self._tables[column][first:stop].tolist()


def _copy(sequence: Sequence, steps: slice, arrays: Arrays, rows: slice, column: int) -> None:
    for path, field in sequence.steps.items():
        arrays[path][rows, column] = field[steps]
    arrays[_ID][rows, column] = sequence.index
    if not sequence.label:
        arrays[_MASK][rows, column] = True if sequence.mask is None else sequence.mask[steps]
    elif steps.stop == sequence.length:
        for path, field in sequence.label.items():
            arrays[path][rows.stop - 1, column] = field
        arrays[_MASK][rows.stop - 1, column] = sequence.mask is None or sequence.mask[steps.stop - 1]


def idle(form: Form, steps: int, lanes: int) -> Arrays:
    """Return a chunk with nothing in it."""
    arrays = {path: np.zeros((steps, lanes, *shape), dtype) for path, (shape, dtype) in form.items()}
    arrays[_MASK], arrays[_RESET] = np.zeros((steps, lanes), bool), np.zeros((steps, lanes), bool)
    arrays[_ID] = np.full((steps, lanes), -1, np.int64)
    return arrays


def interleave(parts: list[Arrays]) -> Arrays:
    """Join the chunks of cutters that have every n-th lane each."""
    if len(parts) == 1:
        return parts[0]
    lanes = sum(part[_ID].shape[1] for part in parts)
    arrays = {
        path: np.empty((len(field), lanes, *field.shape[2:]), field.dtype) for path, field in parts[0].items()
    }
    for number, part in enumerate(parts):
        for path, field in part.items():
            arrays[path][:, number :: len(parts)] = field
    return arrays


def as_chunk(arrays: Arrays, least_positions: int = 1) -> Chunk:
    """Make a Chunk. Steps at either end on which every lane is idle are left off, down to a least size."""
    used = np.flatnonzero((arrays[_ID] >= 0).any(axis=1))
    size, lanes = arrays[_ID].shape
    least = -(-least_positions // lanes)
    start = max(min(used[0], size - least), 0) if len(used) else 0
    steps = slice(start, max(used[-1] + 1 if len(used) else 0, start + least))
    fields: dict[str, Any] = {"input": None, "target": None}
    for path, array in arrays.items():
        place = fields
        for key in path[:-1]:
            place[key] = place.get(key) or {}
            place = place[key]
        place[path[-1]] = torch.from_numpy(array[steps])
    return Chunk(fields)
