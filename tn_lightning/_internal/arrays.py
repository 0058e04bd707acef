"""Convert between tensors, NumPy arrays, numbers and bytes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

ARRAYS = (Tensor, np.ndarray)

SMALL_BYTES = 1 << 20
"""Up to this size, copying an array costs less than mapping or sharing it."""

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class MaskedError(ValueError):
    """A NumPy masked array has entries without a value."""


def is_numeric(value: Any) -> bool:
    """Return whether a tensor can hold the value."""
    while isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | int | float | complex | np.number | np.bool_)


def as_array(values: Any) -> np.ndarray:
    """Return a tensor on any device, a list or an array as a NumPy array; bfloat16 becomes float32.

    Raises:
        MaskedError: If an entry is masked, since NumPy would pass on whatever lies under the mask.
    """
    if type(values) is np.ndarray:
        return values
    if isinstance(values, Tensor):
        unknown = (dtype := values.dtype).is_floating_point and dtype not in _NUMPY_FLOATS
        return (values.float() if unknown else values).numpy(force=True)
    if _has_masked_entry(values):
        raise MaskedError(
            "A masked array has masked entries, which a tensor cannot leave out. Drop them, or give them a "
            "value with `array.filled(value)`."
        )
    return np.asarray(values)


def as_tensor(values: Any) -> Tensor:
    """Return numbers as a tensor, which shares an array's memory where torch can.

    Python's floats become float64, as they do in torch's DataLoader.
    """
    if isinstance(values, Tensor):
        return values
    array = as_array(values)
    if array.flags.writeable:
        try:
            return torch.from_numpy(array)
        except ValueError:  # torch has neither negative strides nor a foreign byte order.
            pass
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on a device. A copy to CUDA is not waited for; elsewhere that is not safe."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """Return a tensor's elements, in order, as an array of bytes."""
    if not tensor.is_floating_point() or tensor.dtype in _NUMPY_FLOATS:
        return tensor.numpy(force=True).ravel().view(np.uint8)
    return raw_bytes(tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.uint8))


def _has_masked_entry(values: Any) -> bool:
    if not isinstance(values, list | tuple):
        return np.ma.isMaskedArray(values) and np.ma.is_masked(values)
    suspect = any(issubclass(kind, np.ma.MaskedArray | list | tuple) for kind in set(map(type, values)))
    return suspect and any(map(_has_masked_entry, values))
