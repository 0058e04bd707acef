"""Add entries to an archive's files, so that a failure loses nothing that was committed."""

import math
import os
import sys
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ..._internal.files import sync_file, sync_folder
from ..progress import bar
from .index import ArchiveError, Index, Kind, draft_path, write_index
from .reader import check_data_length

if sys.platform != "win32":
    import fcntl

_BUFFER_BYTES = 1 << 20


class Transaction:
    """Entries go to the end of the data file, and `commit` puts a new index in place with one rename."""

    def __init__(self, index_path: Path, data_path: Path, kind: Kind | None, append: bool) -> None:
        self._index_path, self._data_path, self._draft = index_path, data_path, draft_path(index_path)
        self._read_index(kind, append)  # Mistakes are refused before any file is created.
        for path in (index_path, data_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._file = data_path.open("ab", buffering=0)
        try:
            _lock(self._file, data_path)
            self._read_index(kind, append)  # Another writer may have committed meanwhile.
            self._drop_leftovers()
        except BaseException:
            self._file.close()
            raise
        self.count = self._old.count if self._old else 0
        self._ranks, self._lengths, self._sizes = array("q"), array("q"), array("q")
        self._buffer = bytearray()  # A file's own would be written again by a forked process as it ends.
        self._bar = bar(f"Writing {index_path.name}")

    def _read_index(self, kind: Kind | None, append: bool) -> None:
        path = self._index_path
        self._old = old = Index(path) if path.exists() else None
        if old and not append:
            raise FileExistsError(
                f"IndexedDatasetWriter: {path} exists, with {old.count:,} entries. To start anew, delete it "
                f"and {self._data_path.name}; to add to it, pass `append=True`."
            )
        if old and kind not in (None, old.kind):
            raise ValueError(f"IndexedDatasetWriter: {path} holds {old.kind.name}; append the same.")
        if (kind := old.kind if old else kind) is None:
            raise TypeError(f"IndexedDatasetWriter: the new archive {path} needs a `dtype`.")
        self.kind = kind

    def _drop_leftovers(self) -> None:
        """Cut off what a killed writer has left in the data file."""
        length, self._kept = os.fstat(self._file.fileno()).st_size, 0
        if self._old:
            self._old.check()
            self._kept = check_data_length(self._old, self._data_path, length)
        paired = self._old and self._data_path.with_suffix("") == self._index_path.with_suffix("")
        if length > self._kept and not paired and not self._draft.exists():
            raise ArchiveError(
                f"{self._data_path} holds data that {self._index_path} does not describe; check the two "
                "paths, or delete the data file to start anew."
            )
        self._draft.touch()
        self._file.truncate(self._kept)

    def append(self, data: bytes | memoryview, shape: Sequence[int], count: int) -> None:
        """Add the bytes of `count` entries of one shape."""
        if self._file.closed:
            raise ValueError(f"IndexedDatasetWriter: {self._index_path} is closed; open a new writer.")
        try:
            if len(self._buffer) + len(data) < _BUFFER_BYTES:
                self._buffer += data
            else:
                self._write(data)
            self._ranks += array("q", [len(shape)]) * count
            self._lengths += array("q", [math.prod(shape)]) * count
            self._sizes += array("q", shape) * count
            self.count += count
        except BaseException as error:
            self._give_up(error)
            raise
        if self._bar is not None:
            self._bar.update(count)

    def commit(self) -> None:
        """Make the entries part of the archive, on disk."""
        if self._file.closed:
            return
        try:
            self._write()
            sync_file(self._file)
            with self._draft.open("wb") as draft:
                write_index(draft, self.kind, self._old, self._ranks, self._lengths, self._sizes)
                sync_file(draft)
        except BaseException as error:
            self._give_up(error)
            raise
        try:
            if self._old:
                self._draft.chmod(self._index_path.stat().st_mode)
            self._old = None  # Windows replaces no file that is mapped.
            self._draft.replace(self._index_path)
            sync_folder(self._index_path.parent)
        finally:
            self._release()

    def abort(self) -> None:
        """Drop the entries."""
        if not self._file.closed:
            try:
                self._file.truncate(self._kept)
                self._draft.unlink(missing_ok=True)
            finally:
                self._release()

    def _write(self, data: bytes | memoryview = b"") -> None:
        """Write the buffer, and then the data."""
        for rest in (memoryview(self._buffer), memoryview(data)):
            while rest:
                rest = rest[self._file.write(rest) :]
        self._buffer = bytearray()

    def _give_up(self, error: BaseException) -> None:
        self.abort()
        error.add_note(f"Writing {self._index_path} was given up; it holds what it held when last closed.")

    def _release(self) -> None:
        if sys.platform != "win32":
            fcntl.flock(self._file, fcntl.LOCK_UN)  # Closing is not enough while a forked worker lives.
        self._file.close()
        if self._bar is not None:
            self._bar.close()


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"IndexedDatasetWriter: another writer has {path} open; close it first."
            ) from None
