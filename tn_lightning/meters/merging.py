"""How a meter's states merge, and how they travel to a file or another process.

A state is a number, an array, or a list, tuple or dict of these. Its merge rule takes the running state,
which it may change, and a later part, which it must not change.
"""

import io
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._internal.distributed import in_process_group
from .arrays import Array, as_tensor, filled, together

Merge: TypeAlias = Callable[[Any, Any], Any]
State: TypeAlias = dict[str, Any]

PENDING = 256
"""How many small parts a state may hold before they are folded into one."""

_PLAIN = {int, float, bool, str, type(None)}


def add(state: Array, part: Array) -> Array:
    """Merge sums."""
    if type(state) is not type(part):
        state, part = together(state, part)
    return state + part


class Cells(NamedTuple):
    """A sparse part of a table of counts: each of the flat `places` gains its weight, or 1."""

    shape: tuple[int, ...]
    places: Array
    weights: Array | None = None


def add_cells(state: Array | None, part: Cells | Array | None) -> Array | None:
    """Merge tables of float64 counts, where None is an empty one. The cost follows the part's size."""
    if not isinstance(part, Cells):
        return state if part is None else add(0.0 if state is None else state, part)
    shape, places, weights = part
    if state is None:
        with torch.inference_mode(False):  # A state must stay writable after a validation run.
            state = filled(shape, 0, places)
    elif type(state) is not type(places):
        state, places, weights = together(state, places, weights)
    cells = state.reshape(-1)
    if isinstance(cells, Tensor):
        cells.index_add_(
            0, places, filled((1,), 1, cells).expand(len(places)) if weights is None else weights
        )
    elif weights is None and len(places) > len(cells):
        cells += np.bincount(places, minlength=len(cells))
    else:
        np.add.at(cells, places, 1.0 if weights is None else weights)
    return state


def extend(state: list, part: list) -> list:
    """Merge lists."""
    state.extend(part)
    return state


def reduce_stacked(reduce: Callable[[Tensor], Tensor], state: Tensor, part: Tensor) -> Tensor:
    """Merge with a torchmetrics reduction, which takes the states stacked on a new first axis."""
    state, part = torch.as_tensor(state), torch.as_tensor(part)
    if state.is_cuda or part.is_cuda:
        device = (part if part.is_cuda else state).device
        state, part = state.to(device, non_blocking=True), part.to(device, non_blocking=True)
    return reduce(torch.stack(torch.broadcast_tensors(state, part)))


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild a nest with `function` applied to its arrays and tensors, and NumPy's numbers as Python's."""
    if isinstance(tree, dict):
        return {
            key: item if type(item) in _PLAIN else map_arrays(function, item) for key, item in tree.items()
        }
    if isinstance(tree, (list, tuple)):
        items = [item if type(item) in _PLAIN else map_arrays(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, (np.ndarray, Tensor)):
        return function(tree)
    return tree.item() if isinstance(tree, np.generic) else tree


def portable(tree: Any) -> Any:
    """Copy a nest as CPU tensors and primitives, which load under `weights_only`."""
    with torch.inference_mode(False):
        return map_arrays(lambda array: as_tensor(array).detach().to("cpu", copy=True), tree)


def pack(tree: Any) -> Tensor:
    """Write a portable nest as one tensor of bytes."""
    buffer = io.BytesIO()
    torch.save(tree, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()


def unpack(packed: Tensor) -> Any:
    """Read what `pack` wrote, without running any code from it."""
    return torch.load(io.BytesIO(packed.cpu().numpy().tobytes()), weights_only=True)


def gather(tree: Any, gather_tensors: Callable[..., list[Tensor]], group: Any) -> list[Any]:
    """Give every process's portable nest, in the order of the ranks.

    The states travel as bytes, so their shapes and types need not agree: a process may have seen nothing.
    """
    with torch.inference_mode(False):  # Gloo writes into the buffers from a thread of its own.
        packed = pack(tree)
        if in_process_group() and "gloo" not in dist.get_backend(group):
            packed = packed.to(torch.accelerator.current_accelerator())
        return [unpack(each) for each in gather_tensors(packed, group=group)]
