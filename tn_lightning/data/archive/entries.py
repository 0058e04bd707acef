"""Turn what a writer is given into an entry's bytes and shape, changing no value unnoticed."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from ..._internal.arrays import as_tensor, is_numeric, raw_bytes
from .index import KINDS, MAX_RANK, Kind
from .records import encode

_TORCHNET_NAMES = {
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "table": "record",
}


def find_kind(dtype: torch.dtype | DTypeLike) -> Kind:
    """Return the kind for a torch or NumPy type, its name, or Torchnet's name for it."""
    name = str(dtype).removeprefix("torch.") if isinstance(dtype, str | torch.dtype) else np.dtype(dtype).name
    for kind in KINDS:
        if kind.name == _TORCHNET_NAMES.get(name, name):
            return kind
    known = ", ".join(kind.name for kind in KINDS)
    raise ValueError(f"IndexedDatasetWriter: an archive cannot hold {dtype!r}; the types are {known}.")


def to_bytes(value: object, kind: Kind) -> tuple[bytes | memoryview, Sequence[int]]:
    """Return an entry's bytes and shape."""
    if kind.name == "record":
        value = encode(value)
    elif isinstance(value, str | os.PathLike | bytes | bytearray):
        if kind.name != "uint8":
            raise TypeError(f"IndexedDatasetWriter: files and bytes need a uint8 archive, not {kind.name}.")
        value = bytes(value) if isinstance(value, bytes | bytearray) else Path(value).read_bytes()
    if isinstance(value, bytes):
        return value, [len(value)]
    if not is_numeric(value) and not (isinstance(value, list) and not value):
        raise TypeError(
            f"IndexedDatasetWriter: an archive of {kind.name} cannot hold a {type(value).__name__}; use "
            '`dtype="record"`, or one archive per field.'
        )
    tensor = as_tensor(value)
    if tensor.ndim > MAX_RANK:
        raise ValueError(f"IndexedDatasetWriter: an entry may have {MAX_RANK} axes; got {tensor.ndim}.")
    return raw_bytes(tensor if tensor.dtype == kind.dtype else _convert(tensor, kind)).data, tensor.shape


def _convert(tensor: Tensor, kind: Kind) -> Tensor:
    """Convert to the archive's type. Only the rounding of floating-point numbers may change a value."""
    if tensor.is_complex():
        raise TypeError(
            f'IndexedDatasetWriter: {kind.name} cannot hold complex numbers; use `dtype="record"`.'
        )
    converted = tensor.to(kind.dtype)
    if kind.dtype.is_floating_point and tensor.is_floating_point():
        changed = converted.isinf() != tensor.isinf()
    else:
        changed = (converted.to(tensor.dtype) != tensor) | (converted.double() != tensor.double())
    if changed.any():
        example = tensor.reshape(-1)[int(changed.reshape(-1).nonzero()[0])].item()
        raise ValueError(
            f"IndexedDatasetWriter: {kind.name} cannot hold the value {example}; convert the entry, or "
            "use a wider `dtype`."
        )
    return converted
