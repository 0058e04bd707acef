"""Filling chunks from the sequences that a schedule has put into some lanes."""

from typing import Any

import numpy as np
import torch

from ..chunk import Chunk
from .schedule import Lane, ranges
from .sequence import Form, Load, Path, Sequence

Arrays = dict[Path, np.ndarray]
"""A chunk's fields by path, each of shape (steps, lanes, ...)."""

_MASK, _RESET, _ID = ("mask",), ("reset",), ("sequence_id",)


class Cutter:
    """Cuts chunks out of lanes. It loads a sequence when a lane reaches it, and holds it until it ends."""

    def __init__(self, lanes: list[Lane], chunk: int, form: Form, load: Load) -> None:
        self.chunk, self.form, self.load = chunk, form, load
        self._pieces = pieces = Lane(*np.concatenate([np.empty((5, 0), np.int64), *lanes], axis=1))
        self._column = np.repeat(np.arange(len(lanes)), [len(lane.start) for lane in lanes])
        self._lane_ends = np.array([lane.start[-1] + lane.length[-1] for lane in lanes], np.int64)
        # With the lanes end to end, one search finds the pieces of all.
        self._offsets = np.arange(len(lanes)) * (self._lane_ends.max(initial=0) + chunk)
        self._starts = pieces.start + self._offsets[self._column]
        self._ends = self._starts + pieces.length
        # A cut sequence stands in several lanes, and is held until the last of them is through with it.
        self._needed_until = np.zeros(pieces.sequence.max(initial=0) + 1, np.int64)
        np.maximum.at(self._needed_until, pieces.sequence, pieces.start + pieces.length)
        self._held: dict[int, Sequence] = {}

    def cut(self, number: int) -> Arrays:
        """Return a chunk of the lanes that have not run out."""
        begin, held = number * self.chunk, self._held
        begins = self._offsets[self._lane_ends > begin] + begin
        arrays = idle(self.form, self.chunk, len(begins))
        found = ranges(
            self._ends.searchsorted(begins, "right"), self._starts.searchsorted(begins + self.chunk)
        )
        start, length, indices, first, unscored = (field[found] for field in self._pieces)
        start, columns = start - begin, self._column[found]
        arrays[_RESET][start[start >= 0], columns[start >= 0]] = True
        new = [index for index in dict.fromkeys(indices.tolist()) if index not in held]
        held.update({sequence.index: sequence for sequence in self.load(new)})

        # A piece fills the rows from `low` to `high`, and row r holds its sequence's step r + `shift`.
        edges = np.minimum(np.maximum([start, start + unscored, start + length], 0), self.chunk)
        table = np.vstack([indices, columns, first - start, edges]).T.tolist()
        ids, mask = arrays[_ID], arrays[_MASK]
        for index, column, shift, low, scored, high in table:
            sequence, rows = held[index], (slice(low, high), column)
            for path, field in sequence.steps.items():
                arrays[path][rows] = field[low + shift : high + shift]
            ids[rows] = index
            if sequence.label:
                scored = high - (high + shift == sequence.length)
                for path, field in sequence.label.items():
                    arrays[path][scored:high, column] = field
            own = sequence.mask
            mask[scored:high, column] = True if own is None else own[scored + shift : high + shift]
        for index in set(indices[self._needed_until[indices] <= begin + self.chunk].tolist()):
            del held[index]
        return arrays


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
