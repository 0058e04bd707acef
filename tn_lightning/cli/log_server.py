"""The command `tn-lightning log-server`."""

import argparse
import asyncio
import os
import secrets
import ssl
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from ..log.remote.protocol import DEFAULT_PORT, TOKEN_VARIABLE, find_token

_PROGRAM = "tn-lightning log-server"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_SHORTEST_NETWORK_TOKEN = 16


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Keep the logs that RemoteLog sends, each as FOLDER/NAME.jsonl.",
        epilog=f"Every request needs the token. It comes from --token-file, else from {TOKEN_VARIABLE}, "
        "else from FOLDER/.token, which is made on the first start.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default="logs", metavar="FOLDER", help="default: %(default)s")
    add("--host", default="127.0.0.1", help="the address to bind (default: %(default)s, this machine only)")
    add("--port", type=int, default=DEFAULT_PORT, help="0 takes a free port (default: %(default)s)")
    add("--token-file", type=Path, metavar="FILE", help="a file that holds the token")
    add("--token", help=argparse.SUPPRESS)
    add("--certificate", type=Path, metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--key", type=Path, metavar="FILE", help="the certificate's private key, if in a file of its own")
    return parser


def main(argv: Sequence[str]) -> int:
    """Run the server until it is stopped, and return the exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.token is not None:
        parser.error(f"a token would show in the process list; use --token-file or {TOKEN_VARIABLE}")
    if not 0 <= options.port <= 65535:
        parser.error("--port must be from 0 to 65535")
    if not options.host:
        parser.error("--host is empty; name an address, or leave it out to serve this machine only")
    if options.key and not options.certificate:
        parser.error("--key needs --certificate")
    try:
        if find_spec("aiohttp") is None:
            raise ValueError("the server needs aiohttp; run: pip install aiohttp")
        options.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(options.folder / ".lock", blocking=False):
            _serve(options)
    except KeyboardInterrupt:
        pass
    except Timeout:
        print(f"{_PROGRAM}: another server uses {options.folder}; stop it or name another.", file=sys.stderr)
        return 1
    except (OSError, ValueError) as error:
        print(f"{_PROGRAM}: {error}", file=sys.stderr)
        return 1
    return 0


def _serve(options: argparse.Namespace) -> None:
    from ..log.remote.server import make_app, serve

    folder = options.folder.absolute()
    token, source = _token(options.token_file, folder)
    if options.host not in _LOOPBACK and len(token) < _SHORTEST_NETWORK_TOKEN:
        raise ValueError(f"beyond loopback the token needs {_SHORTEST_NETWORK_TOKEN} characters or more.")
    tls = None
    if options.certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            tls.load_cert_chain(options.certificate, options.key)
        except OSError as error:
            raise ValueError(f"cannot load the certificate {options.certificate} and key: {error}") from None

    def ready(port: int) -> None:
        host = f"[{options.host}]" if ":" in options.host else options.host
        print(f"Listening on {'https' if tls else 'http'}://{host}:{port}")
        print(f"Logs are in {folder}; the token is in {source}", flush=True)
        if tls is None and options.host not in _LOOPBACK:
            print("Without --certificate, the token and records travel unencrypted.", file=sys.stderr)

    asyncio.run(serve(make_app(folder, token), options.host, options.port, tls, ready))


def _token(file: Path | None, folder: Path) -> tuple[str, str]:
    """Return the token, and where users find it."""
    if token := find_token(None, file):
        return token, str(file or TOKEN_VARIABLE)
    file = folder / ".token"
    if not file.exists():
        with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as made:
            made.write(secrets.token_urlsafe() + "\n")
    return _token(file, folder)
