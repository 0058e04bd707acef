"""Check and store arrays of indices."""

import operator
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor

from .._internal.arrays import as_array

Indices = Sequence[int] | np.ndarray | Tensor


def check_indices(indices: Indices, dataset: Sized) -> np.ndarray:
    """Return indices into the dataset as an int64 array, with negative ones counted from the end."""
    array, size, name = as_array(indices), len(dataset), type(dataset).__name__
    if array.size == 0:
        raise ValueError(f"{name}: a batch needs at least one index.")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(
            f"{name}: indices must be a row of integers; got {array.dtype} of shape {array.shape}."
        )
    low, high = int(array.min()), int(array.max())
    if low < -size or high >= size:
        raise IndexError(f"{name}: index {high if high >= size else low} is outside its {size} samples.")
    array = array.astype(np.int64, copy=False)
    return array if low >= 0 else array % size


def index_type(size: int) -> type[np.signedinteger]:
    """Return the type in which to keep indices below `size`: 4 bytes each where that is enough."""
    return np.int32 if size <= 2**31 else np.int64


def permutation(size: int, seed: int) -> np.ndarray:
    """Return 0 to `size` - 1 in an order that follows from the seed."""
    order = np.arange(size, dtype=index_type(size))
    stable_generator(seed).shuffle(order)
    return order


def stable_generator(seed: int) -> np.random.RandomState:
    """Return NumPy's older kind of generator, whose draws no release may change: a split must not move."""
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32])


def check_count(owner: str, name: str, value: Any, least: int = 0) -> int:
    """Return an argument that must be a whole number as an int."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{owner}: `{name}` must be a whole number; got {value!r}.")
    if value < least:
        raise ValueError(f"{owner}: `{name}` must be at least {least}; got {value}.")
    return operator.index(value)
