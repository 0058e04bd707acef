"""Deliver entries to the log server from a local file, in the background."""

import logging
import os
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..lines import LineFile
from ..values import json_line
from .connection import Connection, RefusedError, UnavailableError
from .protocol import MAX_REQUEST_BYTES

_GATHER_SECONDS = 0.2
_LONGEST_RETRY_SECONDS = 2.0


class Sender:
    """One process's writer to one named log.

    `add` appends a numbered entry to a file, and a thread posts that file's lines in order and removes it
    once all are acknowledged. So the caller never waits for the network, memory does not grow during an
    outage, and a killed process leaves its entries for the next Sender to find. The server drops an entry
    whose number it has seen, which makes it safe to send anything twice.

    The thread lives only while something is unsent. It is no daemon: at exit it has one last try.
    """

    def __init__(self, connection: Connection, folder: Path) -> None:
        self.process = os.getpid()
        self._connection = connection
        self._writer = uuid.uuid4().hex[:16]
        self._file = LineFile(folder / f"{self._writer}.jsonl")
        self._count = 0
        self._unread = False  # Whether something was added since the thread last began to read.
        self._sent: dict[Path, int] = {}
        self._state = threading.Condition()
        self._thread: threading.Thread | None = None
        self._hurry = threading.Event()
        self._stopping = False
        self._down = False

    def add(self, kind: str, content: Any) -> None:
        """Queue a record or a status message."""
        with self._state:
            self._start()
            self._count += 1
            entry = {"writer": self._writer, "seq": self._count, "time": round(time.time(), 3), kind: content}
            self._file.append(json_line(entry))
            self._unread = True

    def wait(self, timeout: float, *, through_outage: bool) -> bool:
        """Send at once, also what ended processes have left, and tell whether all is acknowledged."""
        with self._state:
            if self._thread is None and not self._file.path.parent.exists():
                return True
            self._start()
            self._hurry.set()
            self._state.wait_for(lambda: self._thread is None or (self._down and not through_outage), timeout)
            return self._thread is None and not self._down

    def stop(self) -> None:
        """Have one last try, and wait for it no longer than one request may take."""
        self._stopping = True
        self._hurry.set()
        if (thread := self._thread) is not None:
            thread.join(self._connection.timeout)

    def _start(self) -> None:
        if self._thread is None:
            self._file.path.parent.mkdir(parents=True, exist_ok=True)
            lock = _lock_of(self._file.path)
            lock.acquire()
            self._thread = threading.Thread(target=self._run, args=(lock,), name="RemoteLog", daemon=False)
            self._thread.start()

    def _run(self, lock: FileLock) -> None:
        pause, adopted = _GATHER_SECONDS, False
        while True:
            self._pause(pause)
            last_try = self._is_ending()
            with self._state:
                self._unread = False
            try:
                adopted = adopted or self._adopt()
                self._deliver(self._file.path)
                failed, pause = False, _GATHER_SECONDS
            except (UnavailableError, OSError) as error:
                failed, pause = True, min(2 * pause, _LONGEST_RETRY_SECONDS)
                if not self._down:
                    self._warn(
                        f"cannot send to {self._connection.host}:{self._connection.port} ({error}) since "
                        f"{time.strftime('%X')}. Records are kept in {self._file.path.parent}, and are sent "
                        "when the server is back."
                    )
            with self._state:
                self._down = failed
                self._state.notify_all()
                if last_try if failed else not self._unread:
                    self._thread = None
                    self._file.close()
                    self._release(self._file.path, lock, delivered=not failed)
                    return

    def _is_ending(self) -> bool:
        return self._stopping or not threading.main_thread().is_alive()

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._is_ending() and not self._hurry.wait(0.1):
            pass
        self._hurry.clear()

    def _adopt(self) -> bool:
        """Deliver the files of writers that have ended, oldest first."""
        others = []
        for path in self._file.path.parent.glob("*.jsonl"):
            with suppress(FileNotFoundError):
                if path != self._file.path:
                    others.append((path.stat().st_mtime, path))
        for _, path in sorted(others):
            lock, delivered = _lock_of(path), False
            try:
                lock.acquire(blocking=False)
            except (Timeout, PermissionError):
                continue
            try:
                self._deliver(path)
                delivered = True
            finally:
                self._release(path, lock, delivered)
        return True

    def _release(self, path: Path, lock: FileLock, delivered: bool) -> None:
        self._sent.pop(path, None)
        if delivered:
            with suppress(OSError):
                path.unlink()
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()

    def _deliver(self, path: Path) -> None:
        for batch in _batches(path, self._sent.get(path, 0)):
            self._post([line for line in batch if line.strip()])
            self._sent[path] = self._sent.get(path, 0) + sum(map(len, batch))

    def _post(self, batch: list[bytes]) -> None:
        try:
            self._connection.post(batch)
        except RefusedError as error:
            if len(batch) > 1:
                self._post(batch[: len(batch) // 2])
                self._post(batch[len(batch) // 2 :])
                return
            aside = self._file.path.with_name("refused") / self._file.path.name
            aside.parent.mkdir(exist_ok=True)
            if not aside.exists():
                self._warn(f"some records cannot be sent ({error}). They are kept in {aside}.")
            with aside.open("ab") as file:
                file.writelines(batch)

    def _warn(self, message: str) -> None:
        try:
            warnings.warn(f"RemoteLog {self._connection.name!r}: {message}", stacklevel=1)
        except Warning as warning:  # Warnings are set to be errors, but delivery must go on.
            logging.getLogger(__name__).warning("%s", warning)


def _lock_of(path: Path) -> FileLock:
    """Return the lock that shows a file to have a living owner."""
    return FileLock(path.with_suffix(".lock"), thread_local=False)


def _batches(path: Path, start: int) -> Iterator[list[bytes]]:
    """Group the whole lines that a file has now into requests within the server's limit."""
    if not path.exists():
        return
    batch: list[bytes] = []
    size = 0
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            if not line.endswith(b"\n"):
                break
            if batch and size + len(line) >= MAX_REQUEST_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(line)
            size += len(line)
    if batch:
        yield batch
