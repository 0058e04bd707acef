"""Join values of unequal shape by padding them."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import is_numeric, to_tensor
from .collate import RaggedError, stack

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclasses.dataclass(frozen=True)
class Pad:
    """The merge that `transforms.pad` gives. It neither edits nor keeps the values, so they can be lent."""

    value: float
    with_lengths: bool

    def __call__(self, values: list[Any]) -> Any:
        if not any(map(is_numeric, values)):
            return stack(values)
        tensors = values if set(map(type, values)) == {Tensor} else [to_tensor(item) for item in values]
        shapes = [tensor.shape for tensor in tensors]
        if len(set(map(len, shapes))) > 1:
            found = sorted(set(map(tuple, shapes)))
            raise RaggedError(f"Cannot pad values that differ in their number of axes: {found}.")
        if not shapes[0]:
            return torch.stack(tensors)
        lengths = np.array([shape[0] for shape in shapes])
        if len(shapes[0]) == 1:  # Sentences are so short that a call for each would be most of the cost.
            joined = torch.cat(tensors if lengths.all() else [t for t in tensors if t.numel()] or tensors)
            padded = self._filled(joined, joined.dtype, (len(tensors), lengths.max()))
            starts = np.arange(len(tensors)) * padded.shape[1] - (lengths.cumsum() - lengths)
            places = torch.from_numpy(starts.repeat(lengths) + np.arange(len(joined)))
            bits = _SIGNED.get(joined.dtype)  # torch cannot index into the wider unsigned types
            target, source = (padded.view(bits), joined.view(bits)) if bits else (padded, joined)
            target.view(-1)[places] = source
        else:
            dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
            padded = self._filled(tensors[0], dtype, (len(tensors), *map(max, zip(*shapes, strict=True))))
            for number, tensor in enumerate(tensors):
                padded[number][tuple(map(slice, tensor.shape))] = tensor
        return (padded, torch.from_numpy(lengths)) if self.with_lengths else padded

    def _filled(self, like: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        exact = not dtype.is_floating_point and not dtype.is_complex
        if exact and self.value and torch.tensor(self.value).to(dtype).item() != self.value:
            raise ValueError(
                f"Cannot pad {dtype} values with {self.value}; convert the field, or pad with another value."
            )
        return like.new_full(shape, self.value, dtype=dtype)
