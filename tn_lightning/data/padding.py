"""Join values of unequal shape by padding them."""

import functools
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from .._internal.arrays import as_tensor, is_numeric
from .collate import RaggedError, stack


def pad_values(value: float, with_lengths: bool, values: list[Any]) -> Any:
    """Pad one field's values with `value` and stack them. This is the merge that `transforms.pad` returns."""
    if not any(map(is_numeric, values)):
        return stack(values)
    tensors = [as_tensor(item) for item in values]
    shapes = [tensor.shape for tensor in tensors]
    if len(set(map(len, shapes))) > 1:
        found = sorted(set(map(tuple, shapes)))
        raise RaggedError(f"Cannot pad values that differ in their number of axes: {found}.")
    if not shapes[0]:
        return torch.stack(tensors)
    # An empty list has no type of its own.
    dtypes = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
    dtype = functools.reduce(torch.promote_types, dtypes)
    if not (dtype.is_floating_point or dtype.is_complex) and torch.tensor(value).to(dtype).item() != value:
        raise ValueError(
            f"Cannot pad {dtype} values with {value}; convert the field, or pad with another value."
        )
    if len(shapes[0]) == 1:
        padded = pad_sequence([tensors[0].to(dtype), *tensors[1:]], batch_first=True, padding_value=value)
    else:
        padded = tensors[0].new_full((len(tensors), *map(max, zip(*shapes, strict=True))), value, dtype=dtype)
        for row, tensor in enumerate(tensors):
            padded[row][tuple(map(slice, tensor.shape))] = tensor
    return (padded, torch.tensor([shape[0] for shape in shapes], device="cpu")) if with_lengths else padded
