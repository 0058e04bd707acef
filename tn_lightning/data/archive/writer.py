"""Write archives so that a failure loses nothing that was closed."""

import contextlib
import math
import os
import sys
from array import array
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

import numpy as np
from torch import Tensor

from ..._internal.files import sync_file, sync_folder
from ..progress import bar
from .entries import find_kind, to_bytes
from .index import ArchiveError, Index, Kind, draft_path, write_index
from .reader import check_data_length

if sys.platform != "win32":
    import fcntl


class IndexedDatasetWriter:
    """Writes an archive, or appends to the one that is there.

    Entries go to the end of the data file, and `close` puts a new index in place with one rename. Until then
    readers see the archive as it was; if the process is killed, the disk fills up or a `with` block raises,
    that is how it stays. An archive has one writer at a time.

    Args:
        index_path: The `.idx` file.
        data_path: The `.bin` file; by default, the one beside the index.
        dtype: A torch or NumPy type or its name, or `"record"`. When appending, it may be left out.
        append: With False, an archive that exists already is an error.
    """

    def __init__(
        self,
        index_path: str | os.PathLike,
        data_path: str | os.PathLike | None = None,
        dtype: Any = None,
        *,
        append: bool = True,
    ) -> None:
        self.index_path = Path(index_path).resolve()
        self.data_path = Path(data_path or Path(index_path).with_suffix(".bin")).resolve()
        self._draft = draft_path(self.index_path)
        kind = None if dtype is None else find_kind(dtype)
        if self.index_path == self.data_path:
            raise ValueError(
                f"IndexedDatasetWriter: the index and the data cannot both be {self.index_path}."
            )
        if self.index_path.exists():
            if not append:
                raise FileExistsError(
                    f"IndexedDatasetWriter: {self.index_path} exists; delete it, or append."
                )
            Index(self.index_path)  # A foreign file is refused before anything is created beside it.
        elif kind is None:
            raise TypeError(f"IndexedDatasetWriter: the new archive {self.index_path} needs a `dtype`.")
        for path in (self.index_path, self.data_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.data_path.open("ab", buffering=1 << 20)
        try:
            _lock(self._file, self.data_path)
            self._begin(kind)
        except BaseException:
            self._file.close()
            raise
        self._bar = bar(f"Writing {self.index_path.name}")

    def _begin(self, kind: Kind | None) -> None:
        self._old = old = Index(self.index_path) if self.index_path.exists() else None
        length = os.fstat(self._file.fileno()).st_size
        self._kept = 0
        if old is not None:
            if kind not in (None, old.kind):
                raise ValueError(
                    f"IndexedDatasetWriter: {self.index_path} holds {old.kind.name}; append the same."
                )
            old.check()
            kind, self._kept = old.kind, check_data_length(old, self.data_path, length)
        paired = old is not None and self.data_path.with_suffix("") == self.index_path.with_suffix("")
        if length > self._kept and not paired and not self._draft.exists():
            raise ArchiveError(
                f"{self.data_path} holds data that {self.index_path} does not describe; check the two paths, "
                "or delete the data file to start anew."
            )
        assert kind is not None
        self._kind = kind
        self._count: int = old.count if old else 0
        self._ranks: int = len(old.sizes) if old else 0
        self._elements: int = old.elements if old else 0
        self._rank_offsets, self._offsets, self._sizes = array("q"), array("q"), array("q")
        self._draft.touch()
        self._file.truncate(self._kept)

    def add(self, value: Any) -> None:
        """Append one entry.

        Args:
            value: A tensor, array, number or list of any shape, whose values the archive's type can hold.
                For a uint8 archive, also bytes, or the path of a file whose bytes to store. For a record
                archive, any nest of mappings, lists, tuples, numbers, strings, bytes and arrays.
        """
        data, shape = to_bytes(value, self._kind)
        self._append(data, shape, 1)

    def add_rows(self, rows: Tensor | np.ndarray) -> None:
        """Append each row of a tensor or array as an entry, in one write."""
        if self._kind.name == "record" or not isinstance(rows, Tensor | np.ndarray) or rows.ndim == 0:
            raise TypeError(
                "IndexedDatasetWriter: `add_rows` takes a tensor of rows, for an archive of tensors."
            )
        data, shape = to_bytes(rows, self._kind)
        self._append(data, shape[1:], shape[0])

    def _append(self, data: bytes | memoryview, shape: Sequence[int], count: int) -> None:
        if self._file.closed:
            raise ValueError(
                f"IndexedDatasetWriter: {self.index_path} is closed; open a new writer to append."
            )
        try:
            self._file.write(data)
            self._ranks = _extend(self._rank_offsets, self._ranks, len(shape), count)
            self._elements = _extend(self._offsets, self._elements, math.prod(shape), count)
            self._sizes.extend(array("q", shape) * count)
        except BaseException as error:
            self._give_up(error)
            raise
        if self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        """Make everything added part of the archive, on disk."""
        if self._file.closed:
            return
        try:
            sync_file(self._file)
            with self._draft.open("wb") as draft:
                write_index(draft, self._kind, self._old, (self._rank_offsets, self._offsets, self._sizes))
                sync_file(draft)
        except BaseException as error:
            self._give_up(error)
            raise
        try:
            if self._old is not None:
                self._draft.chmod(self.index_path.stat().st_mode)
            self._old = None
            self._draft.replace(self.index_path)
            sync_folder(self.index_path.parent)
        finally:
            self._release()

    def abort(self) -> None:
        """Close the writer and drop everything added since it was opened."""
        if self._file.closed:
            return
        # The lock must last until the data is cut back, and closing may still write what is buffered.
        with open(os.dup(self._file.fileno()), "ab") as same:
            with contextlib.suppress(OSError):
                self._file.close()
            same.truncate(self._kept)
            self._draft.unlink(missing_ok=True)
            self._file = same
            self._release()

    def __len__(self) -> int:
        return self._count + len(self._offsets)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close() if error is None else self.abort()

    def _give_up(self, error: BaseException) -> None:
        self.abort()
        error.add_note(f"Writing {self.index_path} was given up; it holds what it held when last closed.")

    def _release(self) -> None:
        if sys.platform != "win32":
            fcntl.flock(self._file, fcntl.LOCK_UN)  # Closing is not enough while a forked worker lives.
        self._file.close()
        if self._bar is not None:
            self._bar.close()


def _extend(offsets: array, last: int, step: int, count: int) -> int:
    """Append `count` offsets that are `step` apart, and give the last."""
    if count == 1:
        offsets.append(last + step)
    else:
        offsets.frombytes((last + step * np.arange(1, count + 1, dtype=np.int64)).tobytes())
    return last + step * count


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"IndexedDatasetWriter: another writer has {path} open; close it first."
            ) from None
