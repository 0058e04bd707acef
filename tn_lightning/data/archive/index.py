"""Read, check and write an archive's index.

The index is all little-endian int64: the magic, the version, the type's code, the element size, the number of
tensors N, the sum of their ranks S; then N + 1 offsets into the sizes, N + 1 offsets into the data file (in
elements), and the S sizes.
"""

import math
import os
import struct
from array import array
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from ..._internal.files import map_file

MAGIC = b"TNTIDX\0\0"
HEADER = struct.Struct("<8s5q")
MAX_RANK = 64

# An index of up to this many entries is checked whole when it is opened; a larger one, entry by entry.
_BLOCK = 1 << 16


class ArchiveError(ValueError):
    """A file is damaged, or is not part of the archive that it was given as.

    Example:
        >>> _ = Path("notes.idx").write_text("no index")
        >>> tnl.IndexedDatasetReader("notes.idx")
        Traceback (most recent call last):
        tn_lightning.data.archive.index.ArchiveError: ...notes.idx is not a Torchnet index...
    """


class Kind(NamedTuple):
    """What an archive holds: tensors of one type, or records."""

    name: str
    code: int
    dtype: torch.dtype


KINDS = [
    *(
        Kind(name, code, getattr(torch, name))
        for code, name in enumerate(["uint8", "int8", "int16", "int32", "int64", "float32", "float64"], 1)
    ),
    Kind("uint16", 8, torch.uint16),  # With an element size of 1, this code stands for Lua tables.
    # The rest are this library's own.
    Kind("record", 100, torch.uint8),
    Kind("bool", 101, torch.bool),
    Kind("float16", 102, torch.float16),
    Kind("bfloat16", 103, torch.bfloat16),
]


class Index:
    """A memory-mapped index.

    Attributes:
        kind: What the archive holds.
        count: The number of entries.
        elements: The number of elements in the data file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            self.kind, self.count, ranks = self._parse(file.read(HEADER.size), length)
            table = map_file(file, length)[HEADER.size :].view("<i8")
        self.rank_offsets, self.offsets, self.sizes = np.split(table, [self.count + 1, 2 * self.count + 2])
        self.elements = self.offsets.item(-1)
        if self.rank_offsets[0] or self.offsets[0] or self.rank_offsets[-1] != ranks or self.elements < 0:
            raise self.damaged("its offsets do not span its contents")
        if self.count <= _BLOCK:
            self.check()

    def damaged(self, why: str) -> ArchiveError:
        """Return the error for a damaged index."""
        return ArchiveError(f"{self.path} is damaged: {why}. Restore it from a copy, or write it again.")

    def _parse(self, header: bytes, length: int) -> tuple[Kind, int, int]:
        if not header or not MAGIC.startswith(header[:8]):
            raise ArchiveError(
                f"{self.path} is not a Torchnet index: it begins with {header[:8]!r}, not {MAGIC!r}."
            )
        if len(header) < HEADER.size:
            raise self.damaged(f"it is cut short at {length} bytes")
        _, version, code, element_size, count, ranks = HEADER.unpack(header)
        if version != 1:
            raise ArchiveError(f"{self.path} has version {version} of the index format; only 1 is known.")
        if code == 8 and element_size == 1:
            raise ArchiveError(
                f"{self.path} holds Lua tables, which only Lua can load; export them as tensors."
            )
        kind = next((k for k in KINDS if (k.code, k.dtype.itemsize) == (code, element_size)), None)
        if kind is None:
            raise ArchiveError(
                f"{self.path} holds an unknown type: code {code}, with {element_size}-byte elements."
            )
        if min(count, ranks) < 0 or length != HEADER.size + 8 * (2 * count + 2 + ranks):
            raise self.damaged(f"it claims {count} entries with {ranks} sizes, but has {length} bytes")
        return kind, count, ranks

    def entry(self, number: int) -> tuple[int, int, list[int]]:
        """Return an entry's first element, its end and its shape."""
        start, stop = self.offsets[number : number + 2].tolist()
        first, last = self.rank_offsets[number : number + 2].tolist()
        if 0 <= start <= stop <= self.elements and 0 <= first <= last <= min(
            first + MAX_RANK, len(self.sizes)
        ):
            shape = self.sizes[first:last].tolist()
            if start == stop and not shape:
                return start, stop, [0]  # Lua's empty tensor has no axes.
            if math.prod(shape) == stop - start and (min(shape, default=1) > 0 or _is_empty_shape(shape)):
                return start, stop, shape
        raise self.damaged(f"the offsets and the shape of entry {number} do not agree")

    def check(self) -> None:
        """Check every entry."""
        for start in range(0, self.count, _BLOCK):
            offsets, rank_offsets = (a[start : start + _BLOCK + 1] for a in (self.offsets, self.rank_offsets))
            ranks = np.diff(rank_offsets)
            if rank_offsets.min() < 0 or ranks.min() < 0 or ranks.max() > MAX_RANK or offsets.min() < 0:
                raise self.damaged("its offsets are out of order")
            if rank_offsets[-1] > len(self.sizes) or offsets.max() > self.elements:
                raise self.damaged("its offsets point past its contents")
            products = np.ones(len(ranks))
            for axis in range(ranks.max()):
                has = np.flatnonzero(ranks > axis)
                products[has] = np.minimum(
                    products[has] * self.sizes[rank_offsets[has] + axis].clip(0), 2.0**63
                )
            for number in np.flatnonzero((products != np.diff(offsets)) | (products == 0)).tolist():
                self.entry(start + number)

    def common_shape(self, count: int) -> list[int] | None:
        """Return the shape of the first `count` entries, if they have the same."""
        _, elements, shape = self.entry(0)
        rank = self.rank_offsets.item(1)
        if self.offsets[count] != count * elements or self.rank_offsets[count] != count * rank:
            return None
        for start in range(0, count, _BLOCK):
            stop = min(start + _BLOCK, count)
            sizes = self.sizes[start * rank : stop * rank]
            if (
                (np.diff(self.offsets[start : stop + 1]) != elements).any()
                or (np.diff(self.rank_offsets[start : stop + 1]) != rank).any()
                or not np.array_equal(sizes[:rank], self.sizes[:rank])
                or not np.array_equal(sizes[rank:], sizes[: len(sizes) - rank])
            ):
                return None
        return shape


def _is_empty_shape(shape: list[int]) -> bool:
    return min(shape) == 0 and math.prod(filter(None, shape)) < 2**48


def draft_path(index_path: Path) -> Path:
    """Return where the next index is written. While it exists, data past the index is a writer's leftover."""
    return index_path.with_name(index_path.name + ".partial")


def write_index(
    file: BinaryIO, kind: Kind, old: Index | None, ranks: array, lengths: array, sizes: array
) -> None:
    """Write the old entries, and new ones by their ranks, their numbers of elements and all their sizes."""
    zero = np.zeros(1, np.int64)
    rank_offsets, offsets = (old.rank_offsets, old.offsets) if old else (zero, zero)
    old_sizes = old.sizes if old else zero[:0]
    count = len(offsets) - 1 + len(ranks)
    file.write(HEADER.pack(MAGIC, 1, kind.code, kind.dtype.itemsize, count, len(old_sizes) + len(sizes)))
    for before, steps in ((rank_offsets, ranks), (offsets, lengths)):
        file.writelines(np.asarray(part, "<i8").data for part in (before, before[-1] + np.cumsum(steps)))
    file.writelines(np.asarray(part, "<i8").data for part in (old_sizes, sizes))
