"""Sync files to disk, and map them into memory so that no write reaches them."""

import mmap
import os
import sys
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np


def sync_file(file: BinaryIO) -> None:
    """Put a file's contents on the disk."""
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Put the names of a folder's new and renamed files on the disk. Windows has no way to."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


# Without this flag, Linux refuses a private mapping that is larger than its memory. Python 3.13 names it.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def map_file(file: BinaryIO, length: int) -> np.ndarray:
    """Return a file's first bytes as a copy-on-write array: torch has no read-only tensors."""
    if length == 0:
        return np.empty(0, np.uint8)
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY), np.uint8)
    return np.frombuffer(mmap.mmap(file.fileno(), length, flags=mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)


class Location(NamedTuple):
    """Where in a file an array lies."""

    path: str
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def open(self) -> np.ndarray:
        """Map the array again, copy-on-write."""
        with open(self.path, "rb") as file:
            buffer = map_file(file, os.fstat(file.fileno()).st_size)
        return np.ndarray(self.shape, self.dtype, buffer.data, self.offset, self.strides)


def locate(array: np.ndarray) -> Location | None:
    """Return the location of a `numpy.memmap`, or a view of one, whose contents are those of its file."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or not os.path.isfile(root.filename or ""):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return Location(str(root.filename), offset, array.dtype, array.shape, array.strides)
