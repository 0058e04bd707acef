"""Between each stream's own steps, (t, ...), and the lanes of a batch, (T, B, ...)."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._internal.arrays import as_tensor
from ..._internal.tree import Children, children, leaves, map_leaves, map_tensors, replace_tensors, tensors
from ..lanes import Nest

Key = TypeVar("Key", bound=Hashable)

_SHORT_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32}


def as_steps(inputs: Mapping[Key, Any]) -> tuple[dict[Key, Nest], dict[Key, int]]:
    """Return each stream's input as tensors, and its number of steps."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"Give the inputs by stream, as {{key: steps}}, not as a {type(inputs).__name__}.")
    converted, lengths = dict(inputs), {}
    for key, input in inputs.items():
        if isinstance(input, Tensor) and (shape := input.shape):
            lengths[key] = shape[0]
            continue
        try:
            converted[key] = map_leaves(_as_tensor, input, _fields)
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


def refuse_odd_streams(keys: Sequence[Hashable], input: Nest, example: Nest) -> None:
    """Raise for mistakes of new streams that no network would notice. `input` is that of the first key."""
    if any(isinstance(key, Tensor) for key in keys):
        raise TypeError(
            "A tensor cannot name a stream, since equal tensors are different keys; use its item()."
        )
    known = map_tensors(lambda each: each[:, 0], example)
    if sorted(each.ndim for each in tensors(input)) != sorted(each.ndim for each in tensors(known)):
        raise ValueError(
            f"The stream {keys[0]!r} has steps of shape {_form(input)}, but others have {_form(known)}; time "
            "is the first axis, so one step is (1, ...)."
        )


def to_lanes(keys: Sequence[Hashable], inputs: list[Nest], device: torch.device) -> Nest:
    """Return inputs of equal length side by side, as the network takes them."""
    try:
        batch = joined(torch.stack, inputs, 1)
    except (RuntimeError, KeyError, TypeError) as error:
        forms = {_form(input): key for key, input in zip(keys, inputs, strict=True)}
        if len(forms) == 1:
            raise
        listed = " and ".join(f"{key!r} has {form}" for form, key in islice(forms.items(), 2))
        raise ValueError(f"All streams need steps of one kind, but {listed}.") from error
    return map_tensors(lambda field: as_input(field, device), batch)


def as_input(field: Tensor, device: torch.device) -> Tensor:
    """Return a field (T, B, ...) on a device. Tokens become int64, as they do in a chunk."""
    tokens = field.dtype in _SHORT_INTEGERS and field.ndim == 2
    return field.to(device, torch.long) if tokens else field.to(device)


def from_lanes(output: Nest, lanes: int) -> Sequence[Nest]:
    """Return a copy of each lane's output; a view would keep all others' alive, and save them with it."""
    if isinstance(output, Tensor):
        return torch.unbind_copy(output, 1)  # type: ignore[func-returns-value, return-value]
    nothing = [torch.tensor(torch.nan)] * lanes  # An auxiliary loss belongs to no one stream.
    fields = [from_lanes(each, lanes) if each.ndim else nothing for each in tensors(output)]
    return [replace_tensors(output, own) for own in zip(*fields, strict=True)]


def joined(join: Callable[[list[Tensor], int], Tensor], nests: list[Nest], axis: int = 0) -> Nest:
    """Stack or concatenate nests, field by field. A single number belongs to no step, and stays one."""
    if isinstance(nests[0], Tensor):
        return join(nests, axis)
    parts = [dict(leaves(nest)) for nest in nests]
    if any(part.keys() != parts[0].keys() for part in parts):
        raise KeyError("The fields differ.")
    fields = ([part[path] for part in parts] for path, leaf in parts[0].items() if isinstance(leaf, Tensor))
    return replace_tensors(nests[0], (join(field, axis) if field[0].ndim else field[0] for field in fields))


def _fields(input: object) -> Children:
    return children(input) if isinstance(input, Mapping | tuple) else None  # A list holds steps.


def _as_tensor(values: object) -> Tensor:
    return torch.as_tensor(values) if isinstance(values, list) else as_tensor(values)


def _form(input: Nest) -> str:
    fields = (f"{'.'.join(map(str, path))} {tuple(each.shape[1:])}".strip() for path, each in leaves(input))
    return ", ".join(sorted(fields))
