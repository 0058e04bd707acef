"""Keep users' functions from writing to a source: they get a copy, or a view that cannot be written."""

import copy
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import ARRAYS, SMALL_BYTES
from .._internal.files import locate
from .._internal.tree import Children, children, map_leaves, map_tensors, tensors
from .nests import map_fields

LONG_BYTES = 16 << 20
"""Above this size an array that may be memory-mapped is a long series, which is lent and not copied."""

_IMMUTABLE = {bool, int, float, complex, str, bytes, type(None)}
_CURE = (
    f"An array of over {LONG_BYTES >> 20} MiB that may be memory-mapped is lent, not copied, and cannot be "
    "edited in place; write `x = x + 1` for `x += 1`, or copy it first."
)


def copy_sample(sample: Any, lent: list[Any] | None = None) -> Any:
    """Return a sample, or a batch, that can be edited without a change to the original.

    A large `numpy.memmap` is mapped again, copy-on-write, and so stays unread.

    Args:
        sample: Any value.
        lent: If given, long series are not copied. They become unwritable views, and are added to it.
    """

    def copy_leaf(leaf: Any) -> Any:
        if type(leaf) in _IMMUTABLE:
            return leaf
        if not isinstance(leaf, ARRAYS):
            return _copy_object(leaf)
        size = leaf.numel() * leaf.itemsize if isinstance(leaf, Tensor) else leaf.nbytes
        large = size > (LONG_BYTES if lent is None else SMALL_BYTES)
        if large and not isinstance(leaf, Tensor | np.ma.MaskedArray) and (location := locate(leaf)):
            return location.open()
        if lent is not None and size > LONG_BYTES and _may_be_mapped(leaf):
            lent.append(leaf)
            return _unwritable(leaf)
        return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

    return map_leaves(copy_leaf, sample, _containers)


def copy_objects(batch: Any) -> Any:
    """Return a collated batch that can be edited. Its tensors are copies already, but its objects are not."""
    if isinstance(batch, Tensor):
        return batch
    return map_fields(lambda field: field if isinstance(field, Tensor) else copy_sample(field), batch)


def call_on_copy(fn: Callable[[Any], Any], view: Any) -> Any:
    """Return `fn` of a sample that may be a view of its source, which it then cannot change."""
    lent: list[Any] = []
    try:
        result = fn(copy_sample(view, lent))
    except ValueError as error:  # NumPy's refusal to write is one.
        if lent:
            error.add_note(_CURE)
        raise
    return map_tensors(_plain, result) if lent else result


def _may_be_mapped(array: Tensor | np.ndarray) -> bool:
    """Return whether an array's memory may be a file's, since its own library has not allocated it."""
    if isinstance(array, Tensor):
        return array.layout is torch.strided and not array.untyped_storage().resizable()
    base = array.base
    return _may_be_mapped(base) if isinstance(base, ARRAYS) else base is not None


def _containers(nest: Any) -> Children:
    """Leave a list of numbers or strings whole, since it is copied in one call."""
    return None if isinstance(nest, list) and _IMMUTABLE.issuperset(map(type, nest)) else children(nest)


def _copy_object(value: Any) -> Any:
    if isinstance(value, list):
        return copy.copy(value)
    if isinstance(value, np.number | PurePath | _UnwritableStore):
        return value
    if hasattr(value, "shape") and hasattr(value, "__setitem__") and not hasattr(value, "__add__"):
        return _UnwritableStore(value)
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, pickle.PicklingError):  # It is a handle, such as an open file.
        return value


def _unwritable(array: Tensor | np.ndarray) -> Tensor | np.ndarray:
    if isinstance(array, Tensor):
        return array.as_subclass(_Unwritable)
    view = array.view()
    view.flags.writeable = False
    return view


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, _Unwritable) else tensor


class _UnwritableStore:
    """Reads an array that stays in its file and has no arithmetic, as those of HDF5 and Zarr."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.shape[0]

    def __getitem__(self, which: Any) -> Any:
        return self._array[which]

    def __setitem__(self, which: Any, value: Any) -> None:
        raise RuntimeError("A transform cannot write to an array in a file; read it first, as in `x = x[:]`.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array[...], dtype)

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else getattr(self._array, name)


class _Unwritable(Tensor):
    """A view that refuses to be written, as do the views made from it. torch has no such flag."""

    _WRITES = re.compile(
        r"[a-z]\w*_|_foreach\w+_|__(set|setitem|i(add|sub|mul|pow|mod|(true|floor)?div|and|x?or|[lr]shift))__"
    )

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        in_place = kwargs.get("inplace") or cls._WRITES.fullmatch(func.__name__.partition(".")[0])
        written = [*args, *kwargs.values()][0] if in_place else kwargs.get("out")
        if any(isinstance(tensor, cls) for tensor in tensors(written)):
            raise RuntimeError(_CURE)
        lent = {_memory(_plain(each)) for each in tensors((args, kwargs)) if isinstance(each, cls)}

        def guard(result: Any) -> Any:
            shared = isinstance(result, np.ndarray) and isinstance(result.base, Tensor)
            owner = result.base if shared else result
            return _unwritable(result) if isinstance(owner, Tensor) and _memory(owner) in lent else result

        result = func(*map_tensors(_plain, args), **map_tensors(_plain, kwargs))
        return map_leaves(guard, result, _containers)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)
