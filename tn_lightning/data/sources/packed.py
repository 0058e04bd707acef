"""Keep a long list of names where forked workers can read it without copying it."""

import pickle
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np


class Packed(Sequence):
    """Items in one buffer.

    Reading a Python object writes its reference count, so a forked worker gradually copies every page of a
    list of strings. It copies nothing of this. The buffer holds only what this class itself has pickled.
    """

    def __init__(self, items: Sequence[Any]) -> None:
        blobs = [pickle.dumps(item) for item in items]
        self._starts = np.cumsum([0, *map(len, blobs)])
        self._buffer = b"".join(blobs)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: Any) -> Any:
        starts = self._starts
        index = index + len(self) if index < 0 else index
        return pickle.loads(self._buffer[starts.item(index) : starts.item(index + 1)])


def compact(items: Iterable[Any]) -> Sequence[Any]:
    """Return a shallow copy of the items: packed if they are many names, or small records with a name."""
    items = list(items)
    if len(items) >= 10_000 and any(isinstance(v, str | PurePath) for v in _values(items[0])):
        kinds = {type(value) for item in items for value in _values(item)}
        if all(kind in _PLAIN or issubclass(kind, PurePath) for kind in kinds):
            return Packed(items)
    return items


_PLAIN = {str, bytes, int, float, bool, type(None)}


def _values(item: Any) -> Iterable[Any]:
    return item.values() if type(item) is dict else item if type(item) in (tuple, list) else (item,)
