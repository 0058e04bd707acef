"""Convert between tensors, NumPy arrays, numbers and bytes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

ARRAYS = (Tensor, np.ndarray)
NUMBERS = (int, float, complex, np.number, np.bool_)

# Above this size an array counts as a long series, which is handed on as a view rather than read.
SMALL_BYTES = 1 << 20

IN_NUMPY = {
    *(torch.bool, torch.uint8, torch.uint16, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


def is_numeric(value: Any) -> bool:
    """Tell whether a tensor can hold the value."""
    while isinstance(value, list) and value:
        value = value[0]
    return (
        value.dtype.kind in "biufc"
        if isinstance(value, np.ndarray)
        else isinstance(value, (Tensor, *NUMBERS))
    )


def as_array(values: Any) -> np.ndarray:
    """Give a tensor on any device, a list or an array as a NumPy array."""
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def as_tensor(array: np.ndarray) -> Tensor:
    """Share an array's memory where torch can, and copy it where not."""
    shareable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.astype(array.dtype.newbyteorder("="), order="C"))


def to_tensor(value: Any) -> Tensor:
    """Convert a numeric value; Python's floats become float64, as they do in torch's DataLoader."""
    return value if isinstance(value, Tensor) else as_tensor(np.asarray(value))


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """Give a tensor's elements, in order, as an array of bytes."""
    if tensor.dtype in IN_NUMPY:
        return tensor.numpy(force=True).ravel().view(np.uint8)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy() if len(flat) else np.empty(0, np.uint8)
