"""Sources over Python lists."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.types import Device

from ..._internal.arrays import ARRAYS, is_numeric, to_tensor
from ..._internal.pickling import sends_closures
from ..collate import collate
from ..dataset import Dataset
from ..indices import check_count
from ..nests import map_leaves, own
from ..seeding import Read
from .packed import compact


class TableDataset(Dataset):
    """A shallow copy of samples in memory.

    Args:
        samples: Any iterable of samples. Later changes to it do not reach the dataset.
    """

    _lends_views = True

    def __init__(self, samples: Iterable[Any]) -> None:
        if isinstance(samples, Mapping | str):
            raise TypeError(
                f"TableDataset: expected a list of samples, not a {type(samples).__name__}; for named "
                "fields, use TensorDataset."
            )
        self._items = compact(samples)

    def size(self) -> int:
        return len(self._items)

    def get(self, index: int) -> Any:
        return own(self._items[index], limit=-1)

    def to(self, device: Device) -> Dataset:
        def move(leaf: Any) -> Any:
            return to_tensor(leaf).to(device) if isinstance(leaf, ARRAYS) and is_numeric(leaf) else leaf

        moved = copy.copy(self)
        moved._items = compact(map_leaves(move, sample) for sample in self._items)
        return moved

    def _fetch_batch(self, indices: np.ndarray, read: Read) -> Any:
        return collate(self._fetch_samples(indices, Read(borrows=True)))

    def _fetch_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        items = self._items
        samples = [items[index] for index in indices.tolist()]
        return samples if read.borrows else [own(sample, -1 if read.lazy else math.inf) for sample in samples]


@sends_closures
class ListDataset(Dataset):
    """Sample i is `load(items[i])`.

    Args:
        items: A list, a tensor or array, or the path of a UTF-8 text file with one item a line. Blank lines
            and the spaces around an item are dropped.
        load: Makes a sample from an item. Without it, the items are the samples.
        path: A folder to put before each item.
        max_load: Use only this many items, from the start.
    """

    def __init__(
        self,
        items: Iterable[Any] | str | os.PathLike,
        load: Callable[[Any], Any] | None = None,
        path: str | os.PathLike | None = None,
        *,
        max_load: int | None = None,
    ) -> None:
        if load is not None and not callable(load):
            raise TypeError(f"ListDataset: `load` must be a function of one item; got {load!r}.")
        if max_load is not None:
            max_load = check_count("ListDataset", "max_load", max_load)
        self._items: Sequence[Any] | Tensor | np.ndarray
        if isinstance(items, str | os.PathLike):
            self._items = compact(_read_lines(Path(items), max_load))
        elif isinstance(items, Tensor | np.ndarray | range):
            self._items = items[:max_load]
        else:
            self._items = compact(itertools.islice(items, max_load))
        self.load = load
        self.path = None if path is None else os.fspath(path)

    def size(self) -> int:
        return len(self._items)

    def get(self, index: int) -> Any:
        item = self._item(index)
        return item if self.load is None else self.load(item)

    def _item(self, index: int) -> Any:
        item = self._items[index]
        if self.path is not None:
            return os.path.join(self.path, str(item.item() if isinstance(item, Tensor) else item))
        return item if type(item) in (str, int) else own(item)

    def _fetch_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        items = [self._item(index) for index in indices.tolist()]
        if self.load is None:
            return items
        return read.each(self._stack_height, self.load, items, indices)


def _read_lines(file: Path, limit: int | None) -> list[str]:
    try:
        with file.open(encoding="utf-8-sig") as text:
            lines = list(itertools.islice(filter(None, map(str.strip, text)), limit))
        if not any("\0" in line for line in lines):
            return lines
    except UnicodeDecodeError:
        pass
    raise ValueError(f"ListDataset: {file} is not UTF-8 text; save it as UTF-8, with one item a line.")
