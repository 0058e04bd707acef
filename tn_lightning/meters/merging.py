"""How the states of a metric merge, and how they travel to a file or another process."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum

from .._internal.arrays import as_tensor
from .._internal.distributed import all_gather
from .._internal.tree import map_tensors
from .arrays import Array, moved, together

T = TypeVar("T")
State: TypeAlias = dict[str, Any]
"""A metric's states by name, or a batch's part of them."""

FORMAT = 2
"""The version of snapshots."""

_ON_HOST = {int, float, np.float64, np.ndarray}


class Cells(NamedTuple):
    """A sparse part of a float64 table: each of the flat `positions` gains its weight, or 1."""

    shape: tuple[int, ...]
    positions: Array
    weights: Array | None = None


def merge(state: Any, part: Any, reduce: Any) -> Any:
    """Return a state with a later part merged in. Lists, and tables that get `Cells`, change in place."""
    if type(part) is Cells:
        return _add_cells(state, part)
    if type(state) is list:
        state += part
        return state
    if type(state) in _ON_HOST and type(part) in _ON_HOST and reduce in (dim_zero_sum, dim_zero_cat):
        return state + part if reduce is dim_zero_sum else np.concatenate((state, part))
    state, part = together([as_tensor(state), part])
    if reduce is dim_zero_sum and state.dtype == part.dtype:
        return state + part
    return _reduced([state, part], reduce)


def _add_cells(table: Array, cells: Cells) -> Array:
    shape, positions, weights = cells
    gains = 1.0 if weights is None else weights
    if not isinstance(table, Tensor) and not isinstance(positions, Tensor):
        table = table if np.ndim(table) else np.zeros(shape)
        np.add.at(table.reshape(-1), positions, gains)
        return table
    with torch.inference_mode(False):  # A table must stay writable after a validation run.
        table, positions, gains = together([table, positions, gains])
        if not table.ndim or table.is_inference():
            table = table + table.new_zeros(shape, dtype=torch.float64)
    table.view(-1).index_add_(0, positions, gains.expand(len(positions)))
    return table


def _reduced(values: Sequence[Tensor], reduce: Callable[[Any], Tensor] | None) -> Tensor:
    if reduce is dim_zero_cat:
        return dim_zero_cat(list(values))
    stacked = torch.stack(torch.broadcast_tensors(*values))
    return stacked if reduce is None else reduce(stacked)


def merge_all(metric: Metric, states: Sequence[State], device: torch.device, final: bool) -> State:
    """Merge the states of several processes into new ones on a device.

    Tensors without a reduction are stacked, as torchmetrics does for `compute`. No update can follow that,
    so it is refused unless the result is `final`.
    """
    with torch.inference_mode(False):
        states = map_tensors(lambda tensor: moved(tensor, device, copy=True), list(states))
        if len(states) == 1:
            return states[0]
        merged = {}
        for name in states[0]:
            values, reduce = [state[name] for state in states], metric._reductions[name]
            is_list = isinstance(values[0], list)
            merged[name] = [x for value in values for x in value] if is_list else _reduced(values, reduce)  # type: ignore[arg-type]
    unmerged = [name for name in merged if metric._reductions[name] is None and torch.is_tensor(merged[name])]
    if unmerged and not final:
        raise ValueError(
            f"{type(metric).__name__}: the states {unmerged} have no dist_reduce_fx, so those of several "
            "processes cannot be merged; declare one, or resume on as many processes as before."
        )
    return merged


@contextmanager
def swapped(metric: Metric, attributes: State) -> Iterator[None]:
    """Give a metric other values for some attributes, for a while."""
    before = {name: vars(metric)[name] for name in attributes}
    vars(metric).update(attributes)
    try:
        yield
    finally:
        vars(metric).update(before)


def portable(nest: T) -> T:
    """Copy a nest with its tensors on the CPU."""
    with torch.inference_mode(False):
        return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), nest)


def pack(nest: object) -> Tensor:
    """Write a portable nest as one tensor of bytes."""
    buffer = io.BytesIO()
    torch.save(nest, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()


def unpack(packed: Tensor) -> Any:
    """Read what `pack` wrote, without running any code from it."""
    return torch.load(io.BytesIO(packed.cpu().numpy().tobytes()), weights_only=True)


def gather(nest: T, metric: Metric, function: Callable | None = None, group: Any = None) -> list[T]:
    """Return every process's portable nest, by rank, through a metric's `dist_sync_fn` if it has one.

    Shapes and types need not agree, so a process may have seen nothing.
    """
    function, group = function or metric.dist_sync_fn, group or metric.process_group
    if function is None:
        return all_gather(nest, dist.get_world_size(group), group)
    with torch.inference_mode(False):  # Gloo writes into the buffers from a thread of its own.
        return [unpack(each) for each in function(pack(nest).to(metric.device), group=group)]
