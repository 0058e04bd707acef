"""Checksums of samples and batches that are the same in every process and every run."""

import io
import pickle
from types import FunctionType, NoneType
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from .arrays import raw_bytes
from .tree import children

_PRIMITIVES = (str, int, float, NoneType)


def checksum(value: Any, batched: bool = False) -> int:
    """Return a sum over an item's content. A batch's goes by rows, so that no order or grouping counts."""
    if isinstance(value, _PRIMITIVES):
        return crc32(repr(value).encode())
    if isinstance(value, Tensor):
        data = raw_bytes(value if value.layout is torch.strided else value.to_dense())
    elif (fields := children(value)) is not None:
        return sum([checksum(item, batched) for _, item in fields])
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data = np.frombuffer(value.tobytes(), np.uint8)
    else:
        _Pickler(pickled := io.BytesIO()).dump(value)
        return crc32(pickled.getbuffer())
    if batched and value.ndim and data.size:
        return sum([crc32(row.data) for row in data.reshape(len(value), -1)])
    return crc32(data.data)


class _Pickler(pickle.Pickler):
    """Writes the same bytes for equal objects in any process."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # No memo, which goes by identity.

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, Tensor):  # Its pickle has the address of its memory.
            return str(checksum(value))
        return value.__name__ if isinstance(value, type | FunctionType) else None
