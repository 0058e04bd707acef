"""The server's files: one JSON Lines file for each named log."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..._internal.files import sync_file, sync_folder
from ..values import strict_json
from .protocol import check_name

_FIELDS = {"writer": (str,), "seq": (int,), "time": (int, float), "record": (dict,), "status": (str,)}


class Entry(NamedTuple):
    """A line to store, with the writer and number by which a repeat is known."""

    writer: str | None
    seq: int
    line: bytes


def parse_entries(body: bytes) -> list[Entry]:
    """Check a request's body, and raise ValueError unless all of it can be stored."""
    try:
        entries = json.loads(body)
        if not isinstance(entries, list):
            raise ValueError("the body must be a JSON array of entries")
        return [_checked(entry) for entry in entries]
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _checked(entry: Any) -> Entry:
    if (
        not isinstance(entry, dict)
        or any(type(value) not in _FIELDS.get(key, ()) for key, value in entry.items())
        or ("record" in entry) == ("status" in entry)
        or ("writer" in entry) != ("seq" in entry)
        or entry.get("seq", 1) < 1
        or len(entry.get("writer", "")) > 128
    ):
        raise ValueError(
            'an entry has either "record" (an object) or "status" (text); it may have "time" (a number), '
            'and "writer" (up to 128 characters) together with "seq" (an integer from 1)'
        )
    return Entry(entry.get("writer"), entry.get("seq", 0), strict_json(entry).encode() + b"\n")


class StoredLog:
    """One named log. The file is its only state, so a restarted server knows the same repeats."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / f"{check_name(name)}.jsonl"
        self._lock = threading.Lock()
        self._latest: dict[str | None, int] = {}
        self._size = -1

    def append(self, entries: list[Entry]) -> None:
        """Store the entries that are new, and return once they are on the disk."""
        with self._lock, self.open("a+b") as file:
            if os.fstat(file.fileno()).st_size != self._size:
                self._recover(file)
            self._size = -1  # If the write fails, the next request starts from what the file holds.
            for writer, seq, line in entries:
                if writer is None or seq > self._latest.get(writer, 0):
                    self._latest[writer] = seq
                    file.write(line)
            sync_file(file)
            self._size = os.fstat(file.fileno()).st_size

    def open(self, mode: str) -> BinaryIO:
        """Open the file, unless it is a link, which might lead out of the folder."""
        if self.path.is_symlink():
            raise PermissionError(f"{self.path.name} is a symbolic link")
        return self.path.open(mode)  # type: ignore[return-value]

    def _recover(self, file: BinaryIO) -> None:
        """Learn each writer's latest number, and mend a last line that a kill has cut short."""
        self._latest = {}
        file.seek(0)
        for line in file:
            entry = None
            with suppress(ValueError, RecursionError):
                entry = json.loads(line)
            with suppress(TypeError, KeyError):
                self._latest[entry["writer"]] = int(entry["seq"])  # type: ignore[index]
            if not line.endswith(b"\n"):
                if entry is None:  # It was never acknowledged, so its writer sends it again.
                    file.truncate(file.tell() - len(line))
                else:
                    file.write(b"\n")
                break
        sync_folder(self.path.parent)
