"""One kind of array for the meters' mathematics: NumPy on the host, torch on a CUDA device.

A NumPy call on a small array costs a fraction of a torch call, and the two libraries spell most operations
alike. These are the ones that they spell differently.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import as_tensor

Array: TypeAlias = Any
"""A NumPy array or a CUDA tensor; where it holds one value, also a number."""

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def library(array: Array) -> Any:
    """Return the module whose functions take `array`."""
    return torch if isinstance(array, Tensor) else np


def moved(array: Array, device: torch.device, copy: bool = False) -> Tensor:
    """Return an array as a tensor on a device. Only CUDA can safely copy without waiting."""
    return as_tensor(array).to(device, copy=copy, non_blocking=device.type == "cuda")


def together(arrays: Sequence[Array]) -> Sequence[Array]:
    """Move arrays to one device, if any of them is a tensor."""
    device = None
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, Tensor) and not (device and array.is_cpu):
            device = array.device
    return arrays if device is None else [moved(array, device) for array in arrays]


def stack(arrays: Sequence[Array]) -> Array:
    """Stack arrays of one shape, or numbers, wherever each of them is."""
    arrays = together(arrays)
    return torch.stack(list(arrays)) if isinstance(arrays[0], Tensor) else np.array(arrays)


def concatenate(arrays: Sequence[Array]) -> Array:
    """Join arrays along their first axis, wherever each of them is."""
    if len(arrays) == 1:
        return arrays[0]
    arrays = together(arrays)
    return library(arrays[0]).concatenate(arrays)


def cast(array: Array, dtype: str, copy: bool = False) -> Array:
    """Convert to the type that both libraries call `dtype`."""
    if isinstance(array, Tensor):
        return array.to(getattr(torch, dtype), copy=copy)
    return array.astype(dtype, copy=copy)


def is_float(array: Array) -> bool:
    """Return whether the elements are floating-point numbers."""
    return array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"


def floating(array: Array) -> Array:
    """Return the same values in float32, or in float64 where that is needed to hold them."""
    if is_float(array) and array.itemsize in (4, 8):
        return array
    return cast(array, "float32" if array.itemsize <= 2 else "float64")


def all_below(array: Array, limit: int) -> bool:
    """Return whether one quick pass finds int64 values on the host, all at least 0 and below `limit`."""
    if array.dtype is not _INT64 or not array.size:
        return False
    unsigned = array.view(_UINT64)  # Negative values are now the largest.
    return unsigned.item(unsigned.argmax()) < limit


def count(mask: Array) -> Array:
    """Count the true elements."""
    return mask.sum() if isinstance(mask, Tensor) else int(np.count_nonzero(mask))


def dot(first: Array, second: Array) -> Array:
    """Multiply two float64 vectors. On long ones, NumPy's BLAS would wake threads to compete with torch's."""
    if isinstance(first, Tensor) or len(first) <= 10_000:
        return first.dot(second)
    return np.float64(as_tensor(first).dot(as_tensor(second)))


def ratio(top: Array, bottom: Array) -> Array:
    """Divide in float64, where `top` is 0 wherever `bottom` is. The result is 0 there."""
    return cast(top, "float64") / (bottom + (bottom == 0))


def quotient(top: Array, bottom: Array) -> Array:
    """Divide two single values in float64, where `top` is 0 if `bottom` is. The result is then NaN."""
    if isinstance(top, Tensor) or isinstance(bottom, Tensor):
        return as_tensor(top).double() / bottom
    return top / bottom if bottom else math.nan


def largest(rows: Array, k: int) -> Array:
    """Return each row's k largest values, from the top. The rows must hold no NaN."""
    if isinstance(rows, Tensor):
        return rows.topk(min(k, rows.shape[1])).values
    return np.sort(rows)[:, : -k - 1 : -1]


def pick(rows: Array, columns: Array) -> Array:
    """Return `rows[i, columns[i]]` for each i."""
    if isinstance(rows, Tensor):
        return rows.gather(1, columns[:, None])[:, 0]
    return rows.take(np.arange(0, rows.size, rows.shape[1]) + columns)


def blocks(rows: Array) -> list[slice]:
    """Cut rows into runs whose temporary arrays stay in the host's cache, or small on a device."""
    step = max(1, (1 << 26 if isinstance(rows, Tensor) else 1 << 18) // math.prod(rows.shape[1:]))
    return [slice(start, start + step) for start in range(0, max(1, len(rows)), step)]
