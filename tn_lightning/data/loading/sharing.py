"""Finding out how the processes must share a stream, by comparing what it gives each of them."""

import io
import pickle
from collections.abc import Callable, Mapping
from enum import Enum
from types import FunctionType
from typing import Any
from zlib import crc32

import numpy as np
from torch import Tensor

from ..._internal.arrays import raw_bytes
from ..._internal.distributed import all_gather

# How far the processes read ahead, twice, if their first steps differ.
_CENSUS_STEPS = 128

SAY_HOW = (
    "Pass sharded=True if it gives each process a share of its own, or sharded=False if it gives each of "
    "them all the data."
)


class Sharing(Enum):
    """What a stream gives to several processes."""

    ALIKE = "All get the same items, and each keeps its turn's."
    DEALT = "All would get the same samples in other orders or forms, so the first reads for all."
    SHARDED = "Each gets a share of its own."


def find_sharing(read: Callable[[int], tuple[list[int], bool]], world: int, stage: str) -> Sharing:
    """Compare the start of an epoch between the processes, which all call this together.

    The loader goes on checking the answer as it reads.

    Args:
        read: Starts the epoch anew, under the same seed on every process. Given a number of steps, it
            returns their items' checksums and whether the stream has run out.
        world: The number of processes.
        stage: Names the stream in the error.

    Raises:
        ValueError: If the stream's content is random beyond the seed, so that nothing can be compared.
    """
    first, *others = all_gather(read(1), world)
    if all(each == first for each in others):
        return Sharing.ALIKE
    checksums, ended = read(_CENSUS_STEPS)
    totals, ends = zip(*all_gather((sum(checksums), ended), world), strict=True)
    if all(ends) and len(set(totals)) == 1:
        return Sharing.DEALT
    if sum(all_gather(sum(read(_CENSUS_STEPS)[0]), world)) == sum(totals):
        return Sharing.SHARDED
    raise ValueError(
        f"DataModule: `{stage}` draws from a generator of its own, so there is no telling whether it shards "
        f"itself. {SAY_HOW}"
    )


def checksum(value: Any, batched: bool = False) -> int:
    """Return a sum over an item's content. A batch's goes by rows, so that no order or grouping counts."""
    if isinstance(value, Tensor):
        data = raw_bytes(value.to_dense())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data = np.frombuffer(value.tobytes(), np.uint8)
    elif isinstance(value, Mapping | list | tuple):
        return sum(
            checksum(item, batched) for item in (value.values() if isinstance(value, Mapping) else value)
        )
    elif isinstance(value, str | int | float | None):
        return crc32(repr(value).encode())
    else:
        _Pickler(pickled := io.BytesIO()).dump(value)
        return crc32(pickled.getbuffer())
    return (
        sum(map(crc32, data.reshape(len(value), -1))) if batched and value.ndim and data.size else crc32(data)
    )


class _Pickler(pickle.Pickler):
    """Writes the same bytes for equal objects in any process."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # No memo, which goes by identity.

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, Tensor):  # Its pickle has the address of its memory.
            return str(checksum(value))
        return value.__name__ if isinstance(value, type | FunctionType) else None
