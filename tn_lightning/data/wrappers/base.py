"""Base classes of the layers that stand on other datasets."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from torch.types import Device

from ..._internal.rng import derive_seed
from ..dataset import Dataset, as_dataset
from ..indices import permutation
from ..seeding import Read


def layers(dataset: Dataset) -> Iterator[Dataset]:
    """Yield every layer of a stack, from the top."""
    yield dataset
    for child in dataset._layers_below():
        yield from layers(child)


def pinned(dataset: Dataset) -> Dataset:
    """Give a copy of a stack's wrappers that no later `resample` or `select` reaches.

    The copy is shallow: wrappers replace their tables of indices, and never edit them.
    """
    return dataset._rewrap(pinned)


class Layer(Dataset):
    """A dataset over one or more others."""

    # The splits beneath whose `select` changes what this layer stands on, and what they had selected.
    _switches: Sequence[Any] = ()
    _selected: Sequence[str | None] = ()

    # Every `select` in this process replaces the token, so a read need not ask each of many splits.
    _latest_select: ClassVar[object] = object()
    _followed: object = None

    def to(self, device: Device) -> Dataset:
        return self._rewrap(lambda child: child.to(device))

    def _for_epoch(self, seed: int) -> Dataset:
        return self._rewrap(lambda child: child._for_epoch(seed))

    def _stand_on(self, children: Sequence[Dataset]) -> None:
        self._stack_height = max(self._stack_height, 1 + max(child._stack_height for child in children))
        self._lends_views = any(child._lends_views for child in children)
        self._switches = [
            s for child in children if isinstance(child, Layer) for s in child._offered_switches()
        ]
        self._selected = [switch.selected for switch in self._switches]

    def _offered_switches(self) -> Sequence[Any]:
        return self._switches

    def _follow(self) -> None:
        """Build again if a split beneath has been switched to another part."""
        if self._switches and self._followed is not (latest := Layer._latest_select):
            if (selected := [switch.selected for switch in self._switches]) != self._selected:
                self._build()
                self._selected = selected
            self._followed = latest

    def _build(self) -> None:
        """Work out whatever depends on the samples beneath."""


class Wrapper(Layer):
    """A dataset over one other.

    Attributes:
        dataset: The wrapped dataset.
    """

    def __init__(self, dataset: Any) -> None:
        self._wrap(as_dataset(dataset))

    def size(self) -> int:
        return self._below.size()

    def to(self, device: Device) -> Dataset:
        moved = self._rewrap(lambda below: below.to(device))
        if self._below is not self.dataset:
            moved._below = pinned(moved.dataset)
        return moved

    def _wrap(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._below = dataset  # what is read: the same, or a pinned copy
        self._in_random_order = type(self)._in_random_order or dataset._in_random_order
        self.batched = type(self).batched or dataset.batched
        self._stand_on([dataset])

    def _map(self, indices: np.ndarray) -> np.ndarray:
        """Give the indices beneath of the samples that these are made from."""
        return indices

    def _layers_below(self) -> Sequence[Dataset]:
        return (self._below,)

    def _rewrap(self, change: Callable[[Dataset], Dataset]) -> Self:
        self._follow()
        clone = copy.copy(self)
        clone._wrap(change(self._below))
        return clone

    def _pass_down(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.dataset.exec(name, *args, **kwargs)


class IndexMap(Wrapper):
    """A wrapper whose sample i is the sample `table[i]` beneath."""

    _table: np.ndarray | range

    @property
    def _gathers_rows(self) -> bool:  # type: ignore[override]
        return self._below._gathers_rows

    def size(self) -> int:
        return len(self._current())

    def get(self, index: int) -> Any:
        index = int(self._current()[index])
        return self._below._read_one(index)

    def _current(self) -> np.ndarray | range:
        if self._switches:
            self._follow()
        return self._table

    def _map(self, indices: np.ndarray) -> np.ndarray:
        table = self._current()
        if isinstance(table, range):
            return indices + table.start if table.start else indices
        return table.take(indices).astype(np.int64, copy=False)

    def _fetch_batch(self, indices: np.ndarray, read: Read) -> Any:
        indices = self._map(indices)
        return self._below._read_batch(indices, read)

    def _fetch_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        indices = self._map(indices)
        return self._below._read_samples(indices, read)

    def _narrowed_to(self, key: Any) -> Dataset:
        return self._rewrap(lambda below: below._narrowed_to(key))


class Subset(IndexMap):
    """Fixed members of a stack, which is pinned so that nothing done to it changes them."""

    _reorders = 0

    def __init__(self, dataset: Any, members: np.ndarray | range) -> None:
        super().__init__(dataset)
        self._below = pinned(self.dataset)
        self._table = members

    def resample(self) -> None:
        """Put the same members in a new random order."""
        self._reorders += 1
        self._table = reordered(self._current(), derive_seed("members", self._reorders))

    def _for_epoch(self, seed: int) -> Dataset:
        return self._rewrap(lambda below: below)


def reordered(table: np.ndarray | range, seed: int) -> np.ndarray:
    """Give a table's entries in an order that follows from the seed."""
    order = permutation(len(table), seed)
    if isinstance(table, range):
        return order + table.start if table.stop <= 2**31 else order.astype(np.int64) + table.start
    return table[order]
