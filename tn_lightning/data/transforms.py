"""Small functions for building transforms. All of them can be pickled."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import as_tensor, is_numeric
from .._internal.rng import derive_seed, fresh_seed
from .collate import Merge, RaggedError, collate, stack
from .indices import permutation
from .nests import take

__all__ = [
    "compose",
    "identity",
    "make_batch",
    "map_values",
    "merge",
    "merge_keys",
    "normalize",
    "pad",
    "randperm",
]

Function = Callable[[Any], Any]


def identity(value: Any) -> Any:
    """Return the value itself."""
    return value


def compose(*functions: Function | Iterable[Function]) -> Function:
    """Return a function that applies the functions, or one list of them, from first to last."""
    return functools.partial(_compose, _listed(functions))


def merge(*functions: Function | Iterable[Function]) -> Function:
    """Return a function from one input to the tuple of each function's result for it."""
    return functools.partial(_merge, _listed(functions))


def map_values(fn: Function) -> Callable[[Mapping[Any, Any]], dict[Any, Any]]:
    """Return a function that applies `fn` to every value of a mapping."""
    return functools.partial(_map_values, fn)


def merge_keys(samples: Iterable[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Turn a list of mappings into a mapping of lists."""
    merged: dict[Any, list[Any]] = {}
    for sample in samples:
        for key, value in sample.items():
            merged.setdefault(key, []).append(value)
    return merged


def make_batch(merge: Merge | Mapping[Any, Merge] | None = None) -> Callable[[Sequence[Any]], Any]:
    """Return a function from a list of samples to a batch, fit for a DataLoader's `collate_fn`.

    Args:
        merge: Joins the list of one field's values, or maps some fields to such functions. By default
            they are stacked.
    """
    return functools.partial(collate, merge=merge)


def pad(value: float = 0, *, lengths: bool = False) -> Merge:
    """Return a merge that pads a field's values at the end of each axis, to the largest among them.

    Args:
        value: What to pad with. For class targets, the criterion's `ignore_index` keeps padding unscored.
        lengths: Return `(padded, lengths)`, with each value's length on its first axis.
    """
    return functools.partial(_pad, value, lengths)


def randperm(size: int, *, seed: int | None = None) -> Callable[[int], int]:
    """Return a fixed random permutation of 0 to `size` - 1 as a function of the index, fit for `perm=`.

    Args:
        size: The number of indices.
        seed: Fixes the permutation. By default it follows torch's global generator.
    """
    return functools.partial(_look_up, permutation(size, fresh_seed() if seed is None else derive_seed(seed)))


def normalize(threshold: float = 0.0, *, batched: bool = False) -> Function:
    """Return a function that subtracts a tensor's mean and divides by its unbiased deviation.

    Args:
        threshold: Divide only if the deviation is above this.
        batched: Normalize each row by itself, for use in a batched transform.
    """
    return functools.partial(_normalize, threshold, batched)


def is_pad(merge: object) -> bool:
    """Return whether a merge only pads, and so neither edits nor keeps the values that it joins."""
    if isinstance(merge, Mapping):
        return all(map(is_pad, merge.values()))
    return isinstance(merge, functools.partial) and merge.func is _pad


def _listed(functions: Sequence[Any]) -> list[Function]:
    listed = list(functions[0] if len(functions) == 1 and not callable(functions[0]) else functions)
    for fn in listed:
        if not callable(fn):
            raise TypeError(f"A transform must be callable; got {fn!r}.")
    return listed


def _compose(functions: list[Function], value: Any) -> Any:
    for fn in functions:
        value = fn(value)
    return value


def _merge(functions: list[Function], value: Any) -> tuple:
    return tuple(fn(value) for fn in functions)


def _map_values(fn: Function, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: fn(value) for key, value in mapping.items()}


def _look_up(order: np.ndarray, index: int) -> int:
    return order.item(index)


def _normalize(threshold: float, batched: bool, values: Any) -> Tensor:
    tensor = as_tensor(values)
    tensor = tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())
    flat = tensor.reshape(len(tensor) if batched else 1, -1)
    deviation, mean = torch.std_mean(flat, dim=1, keepdim=True, correction=int(flat.shape[1] > 1))
    return ((flat - mean) / torch.where(deviation > threshold, deviation, 1)).reshape(tensor.shape)


def _pad(value: float, with_lengths: bool, values: list[Any]) -> Any:
    if not any(map(is_numeric, values)):
        return stack(values)
    tensors = [as_tensor(item) for item in values]
    shapes = [tensor.shape for tensor in tensors]
    if len(set(map(len, shapes))) > 1:
        found = sorted(set(map(tuple, shapes)))
        raise RaggedError(f"Cannot pad values that differ in their number of axes: {found}.")
    if not shapes[0]:
        return torch.stack(tensors)
    filled = [tensor for tensor in tensors if tensor.numel()]  # An empty list has no type of its own.
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in filled or tensors[:1]})
    if not (dtype.is_floating_point or dtype.is_complex) and torch.tensor(value).to(dtype).item() != value:
        raise ValueError(
            f"Cannot pad {dtype} values with {value}; convert the field, or pad with another value."
        )
    lengths = np.array([shape[0] for shape in shapes])
    if len(shapes[0]) == 1:  # Sentences are so short that a call for each would be most of the cost.
        joined = torch.cat([*filled, tensors[0].new_full((1,), value, dtype=dtype)])
        steps, starts = np.arange(lengths.max()), lengths.cumsum() - lengths
        where = np.where(steps < lengths[:, None], starts[:, None] + steps, len(joined) - 1)
        padded = take(joined, where.ravel()).view(where.shape)
    else:
        padded = tensors[0].new_full((len(tensors), *map(max, zip(*shapes, strict=True))), value, dtype=dtype)
        for row, tensor in enumerate(tensors):
            padded[row][tuple(map(slice, tensor.shape))] = tensor
    return (padded, torch.from_numpy(lengths)) if with_lengths else padded
