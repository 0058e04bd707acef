"""Walk nests: values in tuples, lists, mappings and dataclasses.

Lightning's `apply_to_collection` cannot name a leaf or walk two nests in step, and it passes over the fields
of a frozen dataclass in silence.
"""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lightning_utilities.core.apply_func import is_dataclass_instance, is_namedtuple
from torch import Tensor

Children = Iterable[tuple[Any, Any]] | None


def children(nest: Any) -> Children:
    """Return the (key, value) pairs of a container, or None for a leaf."""
    if isinstance(nest, dict):
        return nest.items()
    if isinstance(nest, tuple | list):
        return enumerate(nest)
    if nest is None or isinstance(nest, Tensor | str | int | float):
        return None
    if isinstance(nest, Mapping):
        return nest.items()
    if is_dataclass_instance(nest):
        return [(f.name, getattr(nest, f.name)) for f in dataclasses.fields(nest) if hasattr(nest, f.name)]
    return enumerate(nest) if isinstance(nest, deque | UserList) else None


def rebuild(nest: Any, values: Iterable[Any]) -> Any:
    """Return a container of the same kind and keys with new values."""
    kind = type(nest)
    if kind is dict:
        return dict(zip(nest, values, strict=True))
    if kind is tuple:
        return tuple(values)
    if isinstance(nest, tuple | list):
        return kind(*values) if is_namedtuple(nest) else kind(values)
    pairs = [(key, value) for (key, _), value in zip(children(nest) or (), values, strict=True)]
    if isinstance(nest, Mapping) and not isinstance(nest, dict | UserDict):
        try:  # A shallow copy of such a mapping may share its entries with the original.
            return kind(dict(pairs))
        except TypeError:
            return dict(pairs)
    clone = copy.copy(nest)
    put = kind.__setitem__ if isinstance(nest, Mapping | deque | UserList) else object.__setattr__
    for key, value in pairs:
        put(clone, key, value)
    return clone


def map_leaves(function: Callable[[Any], Any], nest: Any, split: Callable[[Any], Children] = children) -> Any:
    """Return the same structure with `function` applied to each leaf. `split` opens containers."""
    if isinstance(nest, Tensor):
        return function(nest)
    if type(nest) is dict:
        return {key: map_leaves(function, value, split) for key, value in nest.items()}
    if (pairs := split(nest)) is None:
        return function(nest)
    return rebuild(nest, [map_leaves(function, value, split) for _, value in pairs])


def leaves(nest: Any, split: Callable[[Any], Children] = children) -> Iterator[tuple[tuple, Any]]:
    """Yield each leaf after the keys that lead to it."""
    if (pairs := split(nest)) is None:
        yield (), nest
    for key, value in pairs or ():
        for path, leaf in leaves(value, split):
            yield (key, *path), leaf


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """Return the same structure with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def tensors(nest: Any) -> list[Tensor]:
    """List the tensors, in the order in which `map_tensors` meets them."""
    if isinstance(nest, Tensor):
        return [nest]
    return [tensor for _, value in children(nest) or () for tensor in tensors(value)]


def replace_tensors(nest: Any, replacements: Iterable[Tensor]) -> Any:
    """Return the same structure with other tensors, which come in the order of `tensors`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), nest)
