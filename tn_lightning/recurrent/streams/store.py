"""Keeping the states of many streams, so that a few operations read or write any of them together."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..stateful.lanes import LaneLayout, Nest


class Batch(NamedTuple):
    """Some streams, and a state with a lane for each. Those that have had no step are not `started`."""

    keys: Sequence[Any]
    state: Nest = None
    started: bool = True


class StateStore:
    """The states of streams, in one table for each shape, since a memory may grow with its stream.

    A batch that is written alone stays out of the tables until anything else is asked for. The same streams
    often come again, and then go on from it as it is.

    Attributes:
        latest: That batch.
    """

    def __init__(self, layout: LaneLayout) -> None:
        self.layout = layout
        self._table_of: dict[Hashable, _Table | None] = {}
        self._tables: dict[Hashable, _Table] = {}
        self.latest: Batch | None = None
        self._removed = 0

    def keys(self) -> Collection[Hashable]:
        """Return the live streams."""
        self._settle()
        return self._table_of.keys()

    def read(self, keys: Sequence[Hashable], lanes: int) -> Iterator[Batch]:
        """Yield copies of streams' states, in batches of up to `lanes` that keep the order of `keys`."""
        self._settle()
        groups: dict[_Table | None, list[Hashable]] = {}
        for key in keys:
            groups.setdefault(self._table_of.get(key), []).append(key)
        for table, group in groups.items():
            for first in range(0, len(group), lanes):
                part = group[first : first + lanes]
                yield (
                    Batch(part, self.layout.unflatten(table.read(part)))
                    if table
                    else Batch(part, None, False)
                )

    def write(self, batches: list[Batch]) -> None:
        """Set the states of streams, which may be new. A known one stays as it is if it has not `started`."""
        self._settle()
        if len(batches) == 1 and batches[0].started:
            self.latest = batches[0]
            return
        flat = [
            (each.keys, self.layout.flatten(each.state)) for each in batches if each.started
        ]  # May raise.
        for keys, tensors in flat:
            self._put(keys, tensors)
        for key in (key for each in batches if not each.started for key in each.keys):
            self._table_of.setdefault(key, None)

    def remove(self, key: Hashable) -> None:
        """Forget a stream."""
        self._settle()
        self._leave(self._table_of.pop(key), key)
        self._removed += 1
        if self._removed > 3 * len(self._table_of):  # A dict keeps the room of the entries that it has lost.
            self._table_of, self._removed = dict(self._table_of.items()), 0

    def _settle(self) -> None:
        if self.latest is not None:
            self._put(self.latest.keys, self.layout.flatten(self.latest.state))
            self.latest = None

    def _put(self, keys: Sequence[Hashable], tensors: list[Tensor]) -> None:
        axes = list(self.layout.axes.values())
        kind = tuple([(x.shape[:a], x.shape[a + 1 :], x.dtype) for x, a in zip(tensors, axes, strict=True)])
        if (table := self._tables.get(kind)) is None:
            table = self._tables[kind] = _Table(kind, tensors, axes)
        table.write(keys, tensors)
        for key in keys:
            if (before := self._table_of.get(key)) is not table:
                self._table_of[key] = table
                self._leave(before, key)

    def _leave(self, table: "_Table | None", key: Hashable) -> None:
        if table is not None:
            table.remove(key)
            if not table.rows:
                del self._tables[table.kind]


class _Table:
    """States of one `kind` of shapes and types, side by side. `rows` has each stream's lane."""

    def __init__(self, kind: Hashable, like: list[Tensor], axes: list[int]) -> None:
        self.kind, self.rows = kind, dict[Hashable, int]()
        self._tensors, self._axes, self._free = like, axes, list[int]()
        self._resize(0)

    def read(self, keys: Iterable[Hashable]) -> list[Tensor]:
        rows = self._index(keys)
        return [x.index_select(a, rows.to(x.device)) for x, a in zip(self._tensors, self._axes, strict=True)]

    def write(self, keys: Sequence[Hashable], tensors: list[Tensor]) -> None:
        if new := [key for key in keys if key not in self.rows]:
            if len(new) > len(self._free):
                self._resize(max(len(self.rows) + len(new), 2 * len(self.rows)))
            self.rows.update((key, self._free.pop()) for key in new)
        rows = self._index(keys)
        for each, axis, values in zip(self._tensors, self._axes, tensors, strict=True):
            each.index_copy_(axis, rows.to(each.device), values.detach())

    def remove(self, key: Hashable) -> None:
        """Free a stream's lane, and give memory back once most lanes are free."""
        self._free.append(self.rows.pop(key))
        if len(self._free) > 3 * len(self.rows):
            self._resize(2 * len(self.rows))

    def _index(self, keys: Iterable[Hashable]) -> Tensor:
        return torch.tensor([self.rows[key] for key in keys], dtype=torch.long, device="cpu")

    def _resize(self, lanes: int) -> None:
        live = len(self.rows)
        with torch.inference_mode(False), torch.no_grad():  # Later calls write here, in whatever mode.
            self._tensors = [
                torch.cat([x, x.new_zeros(*x.shape[:axis], lanes - live, *x.shape[axis + 1 :])], axis)
                for x, axis in zip(self.read(self.rows), self._axes, strict=True)
            ]
        self.rows = {key: row for row, key in enumerate(self.rows)}
        self._free = list(range(lanes - 1, live - 1, -1))
