"""Store nested records as JSON and raw bytes, so that reading one never runs code.

A record is the length of its JSON (little-endian uint64), the JSON, and the bytes of its arrays. In the JSON,
null, booleans, numbers, strings and lists stand for themselves, and everything else is an object with one
key: `dict` (a list of pairs), `tuple`, `bytes` (offset, length), or `tensor` or `array` (type, shape, offset,
length).
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._internal.arrays import as_array, raw_bytes

_TYPE_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_TYPES = {name: getattr(torch, name) for name in [*_TYPE_NAMES.split(), "complex64", "complex128"]}


def encode(record: object) -> bytes:
    """Return a record's bytes."""
    blobs = bytearray()

    def put(data: bytes | memoryview) -> list[int]:
        start = len(blobs)
        blobs.extend(data)
        return [start, len(blobs) - start]

    def describe(value: object) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [describe(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [describe(item) for item in value]}
        if isinstance(value, Mapping):
            return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        if isinstance(value, bytes):
            return {"bytes": put(value)}
        if isinstance(value, Tensor) and (name := str(value.dtype).removeprefix("torch.")) in _TYPES:
            return {"tensor": [name, list(value.shape), *put(raw_bytes(value).data)]}
        if isinstance(value, np.ndarray) and value.dtype.name in _TYPES:
            data = as_array(value).astype(value.dtype.name, copy=False).tobytes()
            return {"array": [value.dtype.name, list(value.shape), *put(data)]}
        raise TypeError(
            f"A record cannot hold {value!r:.60} ({type(value).__name__}); it takes mappings, lists, tuples, "
            "numbers, strings, bytes, None, and numeric tensors and arrays."
        )

    text = json.dumps(describe(record), separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + blobs


def decode(data: np.ndarray) -> Any:
    """Return the record in those bytes. Damage raises one of `DECODE_ERRORS`."""
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")

    def blob(start: int, length: int) -> np.ndarray:
        if start < 0 or length < 0 or end + start + length > len(data):
            raise ValueError("an array lies outside the record")
        return data[end + start : end + start + length]

    def build(node: dict[str, Any]) -> Any:
        ((tag, content),) = node.items()
        if tag in ("dict", "tuple"):
            return dict(content) if tag == "dict" else tuple(content)
        if tag == "bytes":
            return blob(*content).tobytes()
        name, shape, start, length = content
        dtype, copied = _TYPES[name], blob(start, length).copy()
        tensor = (torch.from_numpy(copied).view(dtype) if length else torch.empty(0, dtype=dtype)).view(shape)
        return tensor.numpy() if tag == "array" else tensor

    return json.loads(data[8:end].tobytes(), object_hook=build)


DECODE_ERRORS = (ValueError, TypeError, KeyError, RuntimeError)
