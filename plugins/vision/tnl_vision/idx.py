"""The IDX file format, in which MNIST is published."""

import gzip
import math
import os
import struct
import zlib
from typing import IO

import numpy as np

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 20


def read_idx(path: str | os.PathLike) -> np.ndarray:
    """Read an IDX file, gzipped or not, whatever it is called.

    Args:
        path: The file.

    Returns:
        Its array, in the machine's byte order.

    Raises:
        OSError: If the file is of another format, cut short, or longer than its header says.
    """
    with open(path, "rb") as file:
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        try:
            return _parse(gzip.GzipFile(fileobj=file) if zipped else file)
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise OSError(f"{path} is not a whole IDX file ({error}); copy or download it again.") from error


def _parse(stream: IO[bytes] | gzip.GzipFile) -> np.ndarray:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES:
        raise ValueError(f"it starts with {magic!r}")
    dtype, rank = np.dtype(_TYPES[magic[2]]), magic[3]
    sizes = stream.read(4 * rank)
    if len(sizes) < 4 * rank:
        raise ValueError("its header is cut short")
    shape = struct.unpack(f">{rank}I", sizes)
    expected = math.prod(shape) * dtype.itemsize
    data = bytearray()
    # Read in pieces, so that a false header reserves no memory.
    while len(data) <= expected and (piece := stream.read(_CHUNK)):
        data += piece
    if len(data) != expected:
        found = "more" if len(data) > expected else f"{len(data):,}"
        raise ValueError(f"its shape {shape} needs {expected:,} bytes, but it has {found}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
