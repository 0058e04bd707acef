"""The `lengths` and `reset` of a call: checking them, and reading them on the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .modes import is_capturing

Lengths = Tensor | np.ndarray | Sequence[int] | int


def check_reset(reset: Tensor | np.ndarray, shape: Sequence[int]) -> Tensor:
    """Return the mask as a `(T, B)` tensor, without reading it. For one lane `shape` may be `(T,)`."""
    reset = reset if isinstance(reset, Tensor) else torch.tensor(np.array(reset))
    if reset.dtype != torch.bool:
        raise TypeError(f"reset must be a bool mask, not {reset.dtype}; pass reset.bool().")
    if not torch.jit.is_tracing() and reset.shape != shape:
        raise ValueError(
            f"reset has shape {tuple(reset.shape)} but this input needs {tuple(shape)}; "
            "time is its first axis, whatever batch_first is."
        )
    return reset if reset.dim() == 2 else reset[:, None]


def check_lengths(lengths: Lengths, steps: int, lanes: int) -> Tensor:
    """Return the lengths as a `(B,)` tensor, without reading them."""
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(np.array(lengths))
    lengths = lengths if lengths.dim() else lengths[None]
    if torch.jit.is_tracing():
        return lengths
    if lengths.shape != (lanes,):
        raise ValueError(
            f"lengths has shape {tuple(lengths.shape)} but the input has {lanes} rows of {steps} steps; "
            "give one length for each row, and check batch_first."
        )
    if (lengths.is_floating_point() or lengths.dtype == torch.bool) and lanes:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}.")
    return lengths


def read_lengths(lengths: Tensor, steps: int) -> np.ndarray | None:
    """Return the lengths as an int64 array of its own, or None if every lane is full."""
    array = lengths.numpy(force=True).astype(np.int64)
    if (array == steps).all():
        return None
    if array.min() < 0 or array.max() > steps:
        raise ValueError(
            f"lengths run from {array.min()} to {array.max()} but must lie between 0 and the input's "
            f"{steps} steps; count each row's steps within this input."
        )
    return array


def read_reset(
    reset: Tensor | None, input: Tensor, lengths: np.ndarray | None = None
) -> tuple[np.ndarray | None, Tensor | None]:
    """Return a call's `reset`, as an array of its own without those past a lane's end, and `device_reset`."""
    array = None
    if reset is not None and not is_capturing(reset):
        array, reset = reset.numpy(force=True), None
        if lengths is not None:
            array = array & (np.arange(len(array))[:, None] < lengths)
        array = array.copy() if array.any() else None
    if (array is not None or lengths is not None) and is_capturing(input):
        raise ValueError(
            "Lengths, packed input and a reset on the CPU are laid out by the host, which a CUDA graph "
            "cannot repeat. Give it padded input, and any reset on the GPU."
        )
    return array, reset


def packed_lengths(batch_sizes: Tensor, rows: int) -> np.ndarray:
    """Return the lengths, longest first, of the sequences in a `PackedSequence` with `rows` rows of data."""
    sizes = batch_sizes.numpy(force=True)
    if not sizes.size or sizes[-1] < 1 or (sizes[1:] > sizes[:-1]).any() or sizes.sum() != rows:
        raise ValueError(
            f"The batch_sizes of this PackedSequence do not describe its {rows} rows of data; "
            "make it with pack_sequence or pack_padded_sequence."
        )
    return np.searchsorted(-sizes, -np.arange(sizes[0]))
