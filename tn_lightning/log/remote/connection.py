"""One request to the log server."""

import http.client
import json
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .protocol import DEFAULT_PORT, MAX_REQUEST_BYTES, TOKEN_VARIABLE, check_name, find_token


class UnavailableError(Exception):
    """The entries were not acknowledged, and may be sent again."""


class RefusedError(Exception):
    """The server will never take these entries."""


class Connection:
    """Posts entries to one named log.

    It uses `http.client`, which reads no proxy variable and follows no redirect, so the token goes to the
    address given and nowhere else.
    """

    def __init__(
        self, url: str, name: str, token: str | None, token_file: Path | None, timeout: float
    ) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.username is not None or parts.query or parts.fragment:
            raise ValueError(f"the URL must hold no credentials or query; put the token in {TOKEN_VARIABLE}.")
        if parts.scheme not in ("http", "https") or not parts.hostname or not _is_one_word(url):
            raise ValueError(f"{url!r} is not a server's address, such as 'http://127.0.0.1:{DEFAULT_PORT}'.")
        self._secure = parts.scheme == "https"
        self.host = parts.hostname
        self.port = parts.port or (DEFAULT_PORT if "://" not in url else 443 if self._secure else 80)
        self.name = check_name(name)
        self.timeout = timeout
        self._path = f"{parts.path.rstrip('/')}/logs/{name}"
        self._token_file = token_file
        self._token = find_token(token, token_file)
        if self._token is None:
            raise ValueError(f"the server needs a token; set {TOKEN_VARIABLE}, or give token_file=.")

    def post(self, lines: list[bytes]) -> None:
        """Send entries, each a line of JSON, and return once the server has them on its disk."""
        body = b"[" + b",".join(line.rstrip() for line in lines) + b"]"
        if len(body) > MAX_REQUEST_BYTES:
            raise RefusedError(f"a record of {len(body)} bytes is over the limit of {MAX_REQUEST_BYTES}")
        try:
            status, text = self._request(body)
        except (OSError, ValueError) as error:
            raise UnavailableError(str(error)) from None
        except http.client.HTTPException:
            raise UnavailableError("the answer is not HTTP") from None
        try:
            answer = dict(json.loads(text))
        except (ValueError, TypeError):
            answer = {}
        if status == 200 and answer.get("received") == len(lines):
            return
        if status == 400 and "error" in answer:
            raise RefusedError("the server finds them malformed")
        raise UnavailableError("it refuses the token" if status == 401 else f"unexpected answer {status}")

    def _request(self, body: bytes) -> tuple[int, bytes]:
        self._token = self._token or find_token(None, self._token_file)
        if self._token is None:
            raise ValueError(f"a stored or copied log has no token; set {TOKEN_VARIABLE}")
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        connection = kind(self.host, self.port, timeout=self.timeout)
        try:
            headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
            connection.request("POST", self._path, body, headers)
            with connection.getresponse() as response:
                return response.status, response.read(4096)
        finally:
            connection.close()

    def __getstate__(self) -> dict[str, Any]:
        # The token goes down the pipe to a process being spawned, and into no other pickle.
        return {**vars(self), "_token": self._token if get_spawning_popen() is not None else None}


def _is_one_word(url: str) -> bool:
    return url.isascii() and url.isprintable() and " " not in url
