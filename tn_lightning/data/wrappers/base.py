"""Base classes of the layers that stand on other datasets."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeGuard

import numpy as np
from torch.types import Device

from ..._internal.pickling import sends_closures
from ..._internal.rng import derive_seed
from ..dataset import Dataset, as_dataset, narrowed
from ..indices import permutation
from ..request import ReadRequest

Table = np.ndarray | range


def layers(dataset: Dataset) -> Iterator[Dataset]:
    """Yield every layer of a stack, from the top."""
    yield dataset
    for child in dataset._children():
        yield from layers(child)


def frozen(dataset: Dataset) -> Dataset:
    """Return a copy of a stack's wrappers that no later `resample` or `select` reaches.

    The copy is shallow: wrappers replace their tables of indices, and never edit them.
    """
    return dataset._rewrap(frozen)


class Switch(Protocol):
    """A split whose `select` changes what the layers above stand on."""

    selected: str


class Layer(Dataset):
    """A dataset over one or more others."""

    _switches: Sequence[Switch] = ()
    _selected: Sequence[str] = ()  # what the switches had selected when this layer was built

    # Every `select` in this process replaces the token, so a read need not ask each of many splits.
    _latest_select: ClassVar[object] = object()
    _followed: object = None

    def to(self, device: Device) -> Dataset:
        return self._rewrap(lambda child: child.to(device))

    def _stand_on(self, children: Sequence[Dataset]) -> None:
        self._height = max(self._height, 1 + max(child._height for child in children))
        self._switches = [s for child in children if isinstance(child, Layer) for s in child._offered()]
        self._selected = [switch.selected for switch in self._switches]

    def _offered(self) -> Sequence[Switch]:
        """Return the switches that a layer above must follow."""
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


@sends_closures
class WrapperDataset(Layer):
    """The base of a dataset that stands on one other. As it is, it passes every sample through.

    A subclass that picks or reorders samples overrides `map_indices`, and `size` if that changes. Whole
    batches then still reach the source in one call, and splits see which samples lie where. One that changes
    samples overrides `read_request`, and one that draws anew for each training epoch `for_epoch`.

    Args:
        dataset: Any map-style dataset.

    Attributes:
        dataset: The wrapped dataset.

    Example:
        >>> class Reversed(tnl.data.WrapperDataset):
        ...     def map_indices(self, indices):
        ...         return self.size() - 1 - indices
        >>> Reversed(torch.arange(5))[:2]
        tensor([4, 3])
    """

    def __init__(self, dataset: Any) -> None:
        self._wrap(as_dataset(dataset))

    def size(self) -> int:
        return self._below.size()

    def map_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the indices in the wrapped dataset of the samples that these are made from, as int64."""
        if type(self).size is not WrapperDataset.size and not is_traceable(self):
            raise NotImplementedError(
                f"{type(self).__name__} has its own size, so it must define `map_indices`."
            )
        return indices

    def read_request(self, request: ReadRequest) -> Any:
        """Pass the request on to the wrapped dataset, with the indices of `map_indices`."""
        return request.at(self.map_indices(request.indices)).read(self._below)

    def for_epoch(self, seed: int) -> Self:
        """Return a shallow copy over the wrapped dataset's draw for an epoch. An override may edit it."""
        return self._rewrap(lambda below: below.for_epoch(seed))

    def to(self, device: Device) -> Dataset:
        moved = self._rewrap(lambda below: below.to(device))
        if self._below is not self.dataset:
            moved._below = frozen(moved.dataset)
        return moved

    def _wrap(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._below = dataset  # what is read: the same, or a frozen copy
        self._in_random_order = type(self)._in_random_order or dataset._in_random_order
        self.batched = type(self).batched or dataset.batched
        self._stand_on([dataset])

    def _children(self) -> Sequence[Dataset]:
        return (self._below,)

    def _rewrap(self, change: Callable[[Dataset], Dataset]) -> Self:
        self._follow()
        clone = copy.copy(self)
        clone._wrap(change(self._below))
        return clone

    def _narrowed_to(self, key: Any) -> Dataset:
        return self._rewrap(lambda below: narrowed(below, key)) if only_picks(self) else self

    def _pass_down(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.dataset.exec(name, *args, **kwargs)


def is_traceable(layer: Dataset) -> TypeGuard[WrapperDataset]:
    """Return whether a layer is a wrapper that can say which samples beneath its own are made from."""
    return isinstance(layer, WrapperDataset) and (maps_indices(layer) or len(layer) == len(layer._below))


def maps_indices(layer: WrapperDataset) -> bool:
    """Return whether a wrapper's sample i may be made from another than sample i beneath."""
    return type(layer).map_indices is not WrapperDataset.map_indices


def only_picks(layer: Dataset) -> bool:
    """Return whether a layer is a wrapper that passes samples through unchanged."""
    return type(layer).read_request is WrapperDataset.read_request and not layer._has_newer_get


class IndexMap(WrapperDataset):
    """A wrapper whose sample i is the sample `table[i]` beneath, and whose `resample` makes a new table."""

    _table: Table

    def size(self) -> int:
        self._follow()
        return len(self._table)

    def map_indices(self, indices: np.ndarray) -> np.ndarray:
        self._follow()
        table = self._table
        if isinstance(table, range):
            return indices + table.start if table.start else indices
        return table.take(indices).astype(np.int64, copy=False)

    def _state(self) -> dict[str, Any]:
        """Return, in primitives, what `resample` and `select` change."""
        raise NotImplementedError

    def _load_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError


class Subset(IndexMap):
    """Fixed members of a stack, which is frozen so that nothing done to it changes them."""

    def __init__(self, dataset: Any, members: Table) -> None:
        super().__init__(dataset)
        self._below = frozen(self.dataset)
        self._set_members(members)

    def resample(self) -> None:
        """Put the same members in a new random order."""
        self._follow()
        self._reorders += 1
        self._table = reordered(self._table, self._reorders)

    def for_epoch(self, seed: int) -> Self:
        return self._rewrap(lambda below: below)

    def _set_members(self, members: Table) -> None:
        self._table = self._as_built = members
        self._reorders = 0

    def _state(self) -> dict[str, Any]:
        self._follow()
        return {"reorders": self._reorders}

    def _load_state(self, state: dict[str, Any]) -> None:
        self._follow()
        self._set_members(self._as_built)
        for _ in range(state["reorders"]):
            self.resample()


def reordered(table: Table, number: int) -> np.ndarray:
    """Return a table's entries in the random order of a subset's `number`-th `resample`."""
    order = permutation(len(table), derive_seed("members", number))
    if isinstance(table, range):
        return order + table.start if table.stop <= 2**31 else order.astype(np.int64) + table.start
    return table[order]
