"""Sources over Python lists."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.types import Device

from ..._internal.arrays import ARRAYS, as_tensor, is_numeric
from ..._internal.pickling import sends_closures
from ..copying import call_on_copy
from ..dataset import Dataset
from ..indices import check_count
from ..nests import map_fields
from ..request import ReadRequest
from .packed import compact


class TableDataset(Dataset):
    """A shallow copy of samples in memory.

    Args:
        samples: Any iterable of samples, or a data frame, whose rows become dicts. Later changes to it do
            not reach the dataset.

    Example:
        >>> tnl.TableDataset([{"word": "a", "count": 2}, {"word": "b", "count": 5}])[:]
        {'word': ['a', 'b'], 'count': tensor([2, 5])}
    """

    def __init__(self, samples: Iterable[Any]) -> None:
        if isinstance(samples, Mapping | str):
            raise TypeError(
                f"TableDataset: expected a list of samples, not a {type(samples).__name__}; for named "
                "fields, use TensorDataset."
            )
        self._items = compact(_by_row(samples))

    def size(self) -> int:
        return len(self._items)

    def get(self, index: int) -> Any:
        return _in_new_containers(self._items[index])

    def read_request(self, request: ReadRequest) -> Any:
        samples = [self._items[index] for index in request.indices.tolist()]
        return list(map(_in_new_containers, samples)) if request.form == "views" else request.deliver(samples)

    def to(self, device: Device) -> Dataset:
        def move(leaf: Any) -> Any:
            return as_tensor(leaf).to(device) if isinstance(leaf, ARRAYS) and is_numeric(leaf) else leaf

        moved = copy.copy(self)
        moved._items = compact(map_fields(move, sample) for sample in self._items)
        return moved

    def _raw_reader(self) -> Callable[[int], Any]:
        return self._items.__getitem__


@sends_closures
class ListDataset(Dataset):
    """Sample i is `load(items[i])`.

    Args:
        items: A list, a tensor, an array or a data frame, or the path of a UTF-8 text file with one item a
            line. Blank lines and the spaces around an item are dropped.
        load: Makes a sample from an item. Without it, the items are the samples.
        path: A folder to put before each item.
        max_load: Use only this many items, from the start.

    Example:
        >>> list(tnl.ListDataset(["a.txt", "b.txt"], str.upper))
        ['A.TXT', 'B.TXT']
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
            self._items = compact(itertools.islice(_by_row(items), max_load))
        self.load = load
        self.path = None if path is None else os.fspath(path)

    def size(self) -> int:
        return len(self._items)

    def get(self, index: int) -> Any:
        item = self._items[index]
        if self.path is not None:
            item = os.path.join(self.path, str(item.item() if isinstance(item, Tensor) else item))
        if self.load is None:
            return _in_new_containers(item)
        return self.load(item) if type(item) in (str, int) else call_on_copy(self.load, item)

    def _raw_reader(self) -> Callable[[int], Any] | None:
        # A name stands for a sample's content; a number says only where it is.
        first = self._items[0] if len(self._items) else None
        numbered = is_numeric(first) and not isinstance(first, list) and not getattr(first, "ndim", 0)
        return None if numbered and self.load is not None else self._items.__getitem__


def _in_new_containers(sample: Any) -> Any:
    if isinstance(sample, ARRAYS):
        return sample
    if type(sample) is dict:  # The usual kind, at a third of the cost.
        return {key: _in_new_containers(value) for key, value in sample.items()}
    return map_fields(lambda field: field.copy() if type(field) is list else field, sample)


def is_frame(source: Any) -> bool:
    """Return whether this is a table of named columns, as pandas and polars have."""
    return hasattr(source, "columns") and hasattr(source, "__array__")


def _by_row(samples: Any) -> Iterable[Any]:
    """Return the rows of a data frame, which would itself yield its columns or their names."""
    if not is_frame(samples):
        return samples
    names = list(samples.column_names if hasattr(type(samples), "column_names") else samples.columns)
    columns = [np.array(samples[name]) for name in names]
    return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _read_lines(file: Path, limit: int | None) -> list[str]:
    try:
        with file.open(encoding="utf-8-sig") as text:
            lines = list(itertools.islice(filter(None, map(str.strip, text)), limit))
        if not any("\0" in line for line in lines):
            return lines
    except UnicodeDecodeError:
        pass
    raise ValueError(f"ListDataset: {file} is not UTF-8 text; save it as UTF-8, with one item a line.")
