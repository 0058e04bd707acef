"""Walking the tensors in nested tuples, lists, mappings and dataclasses."""

from collections.abc import Callable, Iterable
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """Give the same structure with `function` applied to each tensor."""
    return apply_to_collection(nest, Tensor, function, allow_frozen=True)


def tensors(nest: Any) -> list[Tensor]:
    """List the tensors, in the order in which `map_tensors` meets them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, nest)
    return found


def replace_tensors(nest: Any, replacements: Iterable[Tensor]) -> Any:
    """Give the same structure with other tensors, which come in the order of `tensors`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), nest)
