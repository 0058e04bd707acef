"""The Log that sends to a log server."""

import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..log import Handlers, Log
from ..view import LogView, Record
from .connection import Connection
from .protocol import DEFAULT_PORT
from .sender import Sender


class RemoteLog(Log):
    """A Log that also sends each record and status message to a named log on `tn-lightning log-server`.

    A flush appends to a local file and returns; a thread sends from there. While the server is down the
    records stay in that file, with one warning, and none is lost or stored twice. Views and closures run in
    this process, as in any Log. Any number of processes may write to one name.

    Args:
        keys: The keys that may be set, where `*` stands for any text. None takes every key.
        on_set: As in `Log`.
        on_get: As in `Log`.
        on_flush: As in `Log`.
        on_close: As in `Log`.
        name: The log on the server: up to 128 ASCII letters, digits and `. _ = + -`.
        url: The server's address.
        token: The server's token. By default it is read from `token_file` or, without one, from the
            variable `TN_LIGHTNING_LOG_TOKEN`; both keep it out of scripts and saved configurations.
        token_file: A file that holds the token.
        spool: The folder for records that are not acknowledged yet.
        timeout: The seconds that the server has to answer, and the longest that `close` waits for it.
        save_dir: As in `Log`.

    Example:
        >>> log = tnl.RemoteLog(["loss"], name="sweep-3", token="the-token-of-the-server")
        >>> log.set(loss=0.25).record  # `flush` would send this.
        {'loss': 0.25}
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        on_set: Handlers = None,
        on_get: Handlers = None,
        on_flush: Handlers = None,
        on_close: Handlers = None,
        *,
        name: str = "default",
        url: str = f"http://127.0.0.1:{DEFAULT_PORT}",
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        spool: str | os.PathLike[str] = "unsent-logs",
        timeout: float = 5.0,
        save_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(keys, str) and "://" in keys:
            raise TypeError("RemoteLog: the first argument is the list of keys; give the address as url=.")
        if not 0 < timeout < float("inf"):
            raise ValueError(f"RemoteLog: timeout must be a positive number of seconds, not {timeout}.")
        super().__init__(keys, on_set, on_get, on_flush, on_close, save_dir=save_dir)
        file = None if token_file is None else Path(token_file).expanduser().absolute()
        try:
            connection = Connection(url, name, token, file, timeout)
        except ValueError as error:
            raise ValueError(f"RemoteLog: {error}") from None
        self._remote = _RemoteView(connection, Path(spool).expanduser().absolute())
        self.attach("on_flush", self._remote)

    @property
    def name(self) -> str:
        """The log's name on the server."""
        return self._remote.connection.name

    def wait(self, timeout: float = 30.0) -> bool:
        """Wait until the server has acknowledged all that is flushed, and what ended runs left unsent.

        Args:
            timeout: The most seconds to wait.

        Returns:
            False if the time is up first. Sending then goes on in the background.
        """
        return self._remote.sender.wait(timeout, through_outage=True)

    def close(self) -> None:
        """Close as a Log does, and try once more to send. What fails stays for the next RemoteLog."""
        if self._closed:
            return
        self._remote.closing = True
        super().close()


class _RemoteView(LogView):
    every_rank = True

    def __init__(self, connection: Connection, spool: Path) -> None:
        self.connection = connection
        self.closing = False
        # By server too, so that what was meant for one is never sent to another.
        self._unsent = spool / f"{quote(connection.host, safe='')}_{connection.port}" / connection.name
        self._sender: Sender | None = None

    @property
    def sender(self) -> Sender:
        # A forked process is a writer of its own.
        if self._sender is None or self._sender.process != os.getpid():
            self._sender = Sender(self.connection, self._unsent)
        return self._sender

    def write(self, record: Record) -> None:
        self.sender.add("record", record)

    def status(self, message: str, time: datetime) -> None:
        self.sender.add("status", message)

    def close(self) -> None:
        if self.closing:
            self.sender.stop()
        elif self._sender is not None:
            self.sender.wait(self.connection.timeout, through_outage=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sender": None}
