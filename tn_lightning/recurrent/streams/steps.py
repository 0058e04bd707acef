"""Between each stream's own steps, (t, ...), and the lanes of a batch, (T, B, ...)."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..._internal.arrays import as_tensor, moved
from ..._internal.tree import Children, children, leaves, map_leaves, map_tensors, replace_tensors, tensors
from ..stateful.lanes import Nest, Path
from ..stateful.outputs import per_sequence

Key = TypeVar("Key", bound=Hashable)

_SHORT_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32}


def as_steps(inputs: Mapping[Key, Any], floats: torch.dtype) -> tuple[dict[Key, Nest], dict[Key, int]]:
    """Return each stream's input as tensors, and its number of steps. Lists of reals become `floats`."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"Give the inputs by stream, as {{key: steps}}, not as a {type(inputs).__name__}.")
    converted, lengths = dict(inputs), {}
    for key, input in inputs.items():
        if isinstance(key, Tensor):
            raise TypeError("A tensor cannot name a stream, as equal tensors are different keys; use item().")
        if isinstance(input, Tensor) and (shape := input.shape):
            lengths[key] = shape[0]
            continue
        try:
            converted[key] = map_leaves(partial(_as_tensor, floats=floats), input, _fields)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"The input of the stream {key!r} is no array of numbers: {error}") from error
        shapes = [tuple(each.shape) for each in tensors(converted[key])]
        if len({each[:1] for each in shapes}) != 1 or () in shapes:
            raise ValueError(
                f"The input of the stream {key!r} has the shapes {shapes}, but time must be the first axis "
                "of each; one step is (1, ...)."
            )
        lengths[key] = shapes[0][0]
    return converted, lengths


def to_lanes(keys: Sequence[Hashable], inputs: list[Nest], example: Nest) -> Nest:
    """Return inputs side by side, the longest first, with the types and device of an example (1, 1, ...).

    Steps of another kind are refused here: a network may broadcast them, and cannot name their stream.
    """
    if isinstance(example, Tensor):
        steps = [_like(example, each, key) for key, each in zip(keys, inputs, strict=True)]
        even = steps[0].shape == steps[-1].shape
        return (torch.stack(steps, 1) if even else pad_sequence(steps)).to(example.device)
    fields, parts = dict(leaves(example)), [dict(leaves(input)) for input in inputs]
    for key, part in zip(keys, parts, strict=True):
        if part.keys() != fields.keys():
            raise ValueError(
                f"The stream {key!r} has the fields {_names(part)}, but the first input had {_names(fields)}."
            )
    batches = (to_lanes(keys, [part[path] for part in parts], like) for path, like in fields.items())
    return replace_tensors(example, batches)


def _like(example: Tensor, field: Nest, key: Hashable) -> Tensor:
    if isinstance(field, Tensor) and field.shape[1:] == example.shape[2:]:
        if field.dtype == example.dtype:
            return field
        short = field.dtype in _SHORT_INTEGERS and example.dtype == torch.long
        if short or torch.promote_types(field.dtype, example.dtype) == example.dtype:
            return field.to(example.dtype)
    form = f"{tuple(field.shape[1:])} in {field.dtype}" if isinstance(field, Tensor) else "several fields"
    raise ValueError(
        f"The stream {key!r} has steps of {form}, but the first input had steps of "
        f"{tuple(example.shape[2:])} in {example.dtype}. Convert them; time is the first axis, so one step "
        "is (1, ...)."
    )


def as_lane(field: Tensor, device: torch.device) -> Tensor:
    """Return a field (t, ...) as one lane of at least one step. Tokens become int64, as in a chunk."""
    tokens = field.dtype in _SHORT_INTEGERS and field.ndim == 1
    lane = field[:, None] if len(field) else field.new_zeros(1, 1, *field.shape[1:])
    return lane.to(device, torch.long if tokens else field.dtype)


def from_lanes(output: Nest, lanes: int) -> Sequence[Nest]:
    """Return a copy of each lane's output; a view would keep all others' alive, and save them with it."""
    if isinstance(output, Tensor):
        return torch.unbind_copy(output, 1)  # type: ignore[func-returns-value, return-value]
    nothing = [torch.tensor(torch.nan)] * lanes  # An auxiliary loss belongs to no one stream.
    fields = [from_lanes(each, lanes) if each.ndim else nothing for each in tensors(output)]
    return [replace_tensors(output, own) for own in zip(*fields, strict=True)]


def from_calls(outputs: list[Nest], lanes: int) -> Sequence[Nest]:
    """Return what `from_lanes` does for successive calls, of which each has the first lanes of the last."""
    if len(outputs) == 1:
        return from_lanes(outputs[0], lanes)
    grids = [next(x for x in tensors(each) if x.ndim).shape[:2] for each in outputs]
    ids = [torch.arange(grid[1], device="cpu").expand(grid) for grid in grids]
    return per_sequence(outputs, ids, lanes, torch.split_with_sizes_copy)  # type: ignore[arg-type]


def window_of(input: Nest, first: int, stop: int, lanes: int) -> Nest:
    """Return some steps of the first lanes."""
    return map_tensors(lambda x: x[first:stop, :lanes].contiguous(), input)


def lanes_at(nest: Nest, lanes: Tensor) -> Nest:
    """Return a copy of some lanes of time-major tensors. A single number has none, and stays."""
    return map_tensors(lambda x: x.index_select(1, moved(lanes, x.device)) if x.ndim else x, nest)


def first_step(nest: Nest) -> Nest:
    """Return a copy of the first step (B, ...). A single number belongs to no stream, and becomes NaN."""
    return map_tensors(lambda x: x[0].clone() if x.ndim else torch.tensor(torch.nan), nest)


def joined(join: Callable[[list[Tensor], int], Tensor], nests: list[Nest], axis: int = 0) -> Nest:
    """Stack or concatenate nests, field by field. A single number belongs to no step, and stays one."""
    if isinstance(nests[0], Tensor):
        return join(nests, axis)
    parts = [dict(leaves(nest)) for nest in nests]
    fields = ([part[path] for part in parts] for path, leaf in parts[0].items() if isinstance(leaf, Tensor))
    return replace_tensors(nests[0], (join(field, axis) if field[0].ndim else field[0] for field in fields))


def _fields(input: object) -> Children:
    return children(input) if isinstance(input, Mapping | tuple) else None  # A list holds steps.


def _as_tensor(values: object, floats: torch.dtype) -> Tensor:
    tensor = as_tensor(values)
    return tensor.to(floats) if isinstance(values, list) and tensor.is_floating_point() else tensor


def _names(fields: Mapping[Path, Tensor]) -> list[str]:
    return [".".join(map(str, path)) for path in fields if path]
