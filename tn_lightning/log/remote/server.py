"""The log server's HTTP interface."""

import asyncio
import hmac
import logging
import signal
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from .protocol import MAX_REQUEST_BYTES
from .store import StoredLog, parse_entries


def _refusal(status: int, reason: object) -> web.Response:
    return web.json_response({"error": str(reason)}, status=status)


class _Routes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logs: dict[str, StoredLog] = {}

    async def names(self, request: web.Request) -> web.Response:
        return web.json_response(sorted(path.stem for path in self._folder.glob("*.jsonl")))

    async def append(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        try:
            log = StoredLog(self._folder, name)
            if (request.content_length or 0) > MAX_REQUEST_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, request.content_length or 0)
            entries = parse_entries(await request.read())
        except web.HTTPRequestEntityTooLarge:
            return _refusal(413, f"a request may have {MAX_REQUEST_BYTES} bytes; send fewer entries at once")
        except (ValueError, ConnectionError) as error:
            return _refusal(400, error)
        try:
            await asyncio.to_thread(self._logs.setdefault(name, log).append, entries)
        except OSError as error:
            logging.getLogger(__name__).error("Cannot write the log %s: %s", name, error)
            return _refusal(507, "the server cannot write this log")
        return web.json_response({"received": len(entries)})

    async def read(self, request: web.Request) -> web.StreamResponse:
        try:
            file = StoredLog(self._folder, request.match_info["name"]).open("rb")
        except ValueError as error:
            return _refusal(400, error)
        except OSError:
            return _refusal(404, "there is no log of that name")
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
        with file, suppress(ConnectionError):
            await response.prepare(request)
            while lines := await asyncio.to_thread(file.readlines, MAX_REQUEST_BYTES):
                whole = lines[-1].endswith(b"\n")
                await response.write(b"".join(lines if whole else lines[:-1]))
                if not whole:
                    break
        return response


def make_app(folder: Path, token: str) -> web.Application:
    """Build the application that keeps logs in `folder` and answers only to `token`."""
    expected = f"Bearer {token}".encode()

    @web.middleware
    async def authorize(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode("utf-8", "replace")
        if hmac.compare_digest(given, expected):
            return await handler(request)
        response = _refusal(401, "send the server's token as 'Authorization: Bearer TOKEN'")
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    routes = _Routes(folder)
    app = web.Application(middlewares=[authorize], client_max_size=MAX_REQUEST_BYTES)
    app.router.add_get("/logs", routes.names)
    app.router.add_get("/logs/{name}", routes.read, allow_head=False)
    app.router.add_post("/logs/{name}", routes.append)
    return app


def _without_request_text(record: logging.LogRecord) -> bool:
    """Keep only the kind of an error: the parser's message quotes the request, and so maybe the token."""
    if record.exc_info:
        record.msg, record.args = f"{record.getMessage()}: {type(record.exc_info[1]).__name__}", None
        record.exc_info = None
    return True


async def serve(
    app: web.Application, host: str, port: int, tls: ssl.SSLContext | None, ready: Callable[[int], None]
) -> None:
    """Answer requests until SIGTERM or SIGINT; `ready` gets the port once it is bound."""
    logger = logging.getLogger(f"{__name__}.http")
    logger.addFilter(_without_request_text)
    runner = web.AppRunner(app, access_log=None, logger=logger, auto_decompress=False, shutdown_timeout=2)
    await runner.setup()
    stop = asyncio.Event()
    with suppress(NotImplementedError):
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls).start()
        ready(runner.addresses[0][1])
        await stop.wait()
    finally:
        await runner.cleanup()
