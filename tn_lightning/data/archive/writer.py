"""Write archives."""

import os
import sys
import weakref
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from .entries import find_kind, to_bytes
from .transaction import Transaction


class IndexedDatasetWriter:
    """Writes an archive, or appends to one.

    Entries become part of the archive at `close`, all at once. If the process is killed, the disk fills up or
    a `with` block raises, the archive stays as it was. A writer that is left open is closed when it is
    dropped or the program ends, unless an exception ends the program. An archive has one writer at a time.

    Args:
        index_path: The `.idx` file.
        data_path: The `.bin` file; by default, the one beside the index.
        dtype: A torch or NumPy type or its name, or `"record"`. When appending, it may be left out.
        append: Add to the archive if it exists. Otherwise that is a FileExistsError.

    Example:
        >>> with tnl.IndexedDatasetWriter("words.idx", dtype="int32") as writer:
        ...     writer.add([5, 6, 7])
        ...     writer.add([8])
        >>> [entry.tolist() for entry in tnl.IndexedDatasetReader("words.idx")]
        [[5, 6, 7], [8]]
    """

    def __init__(
        self,
        index_path: str | os.PathLike,
        data_path: str | os.PathLike | None = None,
        dtype: torch.dtype | DTypeLike | None = None,
        *,
        append: bool = False,
    ) -> None:
        self.index_path = Path(index_path).resolve()
        self.data_path = Path(data_path or Path(index_path).with_suffix(".bin")).resolve()
        if self.index_path == self.data_path:
            raise ValueError(f"IndexedDatasetWriter: the index and the data cannot both be {self.data_path}.")
        kind = None if dtype is None else find_kind(dtype)
        self._transaction = Transaction(self.index_path, self.data_path, kind, append)
        weakref.finalize(self, _left_open, self._transaction, os.getpid(), _fatal_error())

    def add(self, value: object) -> None:
        """Append one entry.

        Args:
            value: A tensor, array, number or list of any shape, whose values the archive's type can hold.
                For a uint8 archive, also bytes, or the path of a file whose bytes to store. For a record
                archive, any nest of mappings, lists, tuples, numbers, strings, bytes and arrays.
        """
        data, shape = to_bytes(value, self._transaction.kind)
        self._transaction.append(data, shape, 1)

    def add_rows(self, rows: Tensor | np.ndarray) -> None:
        """Append each row of a tensor or array as an entry, in one write.

        Args:
            rows: The entries, along the first axis.
        """
        kind = self._transaction.kind
        if kind.name == "record" or not isinstance(rows, Tensor | np.ndarray) or rows.ndim == 0:
            raise TypeError(
                "IndexedDatasetWriter: `add_rows` takes a tensor of rows, for an archive of tensors."
            )
        data, shape = to_bytes(rows, kind)
        self._transaction.append(data, shape[1:], shape[0])

    def close(self) -> None:
        """Make everything added part of the archive, on disk."""
        self._transaction.commit()

    def abort(self) -> None:
        """Close the writer and drop everything added since it was opened."""
        self._transaction.abort()

    def __len__(self) -> int:
        return self._transaction.count

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close() if error is None else self.abort()


def _fatal_error() -> BaseException | None:
    """Return the exception that is ending the program. At an interactive prompt, none does."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _left_open(transaction: Transaction, process: int, error_before: BaseException | None) -> None:
    if process == os.getpid():  # A forked process has only a copy.
        transaction.commit() if _fatal_error() is error_before else transaction.abort()
