"""Moving rows of a tensor to positions that the host has worked out, without waiting for the device."""

import numpy as np
import torch
from torch import Tensor

from ..._internal.arrays import moved


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, behind the work that is queued there."""
    tensor = torch.from_numpy(array)
    return moved(tensor.pin_memory() if device.type == "cuda" else tensor, device)


def take(tensor: Tensor, index: np.ndarray) -> Tensor:
    """Replace the second-last axis by the entries that `index` names, with zeros where it is -1."""
    flat, holes = index.ravel(), np.flatnonzero(index < 0)
    entries, empty = send(np.append(flat.clip(0), holes), tensor.device).split([flat.size, holes.size])
    result = tensor.index_select(-2, entries)
    return (result.index_fill_(-2, empty, 0) if holes.size else result).unflatten(-2, index.shape)


def invert(index: np.ndarray, shape: torch.Size) -> np.ndarray:
    """Return the index that takes entries back to a tensor of this shape, from which `index` took them."""
    inverse, present = np.full(shape.numel(), -1), np.flatnonzero(index >= 0)
    inverse[index.ravel()[present]] = present
    return inverse.reshape(shape)
