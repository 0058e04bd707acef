"""Compile a function when it is first needed, or load it from Numba's disk cache."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from tqdm import tqdm

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


class _Announcer(event.Listener):
    """Says that compiling has begun. Loading from the cache raises no such event."""

    said = False

    def on_start(self, _: event.Event) -> None:
        if not self.said and os.environ.get("LOCAL_RANK", "0") == "0":
            notice = "Compiling the fused LSTM plugin for this processor. This happens once."
            tqdm.write(notice, sys.stderr)  # Above a progress bar, not through it.
        self.said = True

    def on_end(self, _: event.Event) -> None:
        pass


_announcer = _Announcer()
_kernels: list[Any] = []  # Their addresses are valid for as long as they live.


def kernel(function: Callable[..., None], *arguments: Any, variant: str = "") -> int:
    """Compile a function for these types of arguments, and return its address.

    Closures of one function must each be given a `variant`, which keeps their files in the cache apart.
    """
    function.__qualname__ = function.__name__ + (variant and f"_{variant}")
    compiled = cached(numba.cfunc, function, numba.void(*arguments), error_model="numpy", _nrt=False)
    _kernels.append(compiled)
    return compiled.address


def cached(compiler: Any, function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Return `compiler(signature, **options)(function)`, through the cache if that can be used.

    Numba would run whatever its files hold, and notices a change only in the function's own source file. So
    a checksum of those files and of all sources lies beside them, and they are deleted when it differs.
    """
    with event.install_listener("numba:run_pass", _announcer):
        with contextlib.suppress(OSError, RuntimeError):  # The latter if no folder can be written.
            folder = Path(numba.njit(cache=True)(function).stats.cache_path)
            name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
            seal, pattern = folder / f"{name}.sha256", f"{name}-*.nb[ic]"
            sealed = seal.read_bytes() if seal.exists() else b""
            if sealed != _checksum(folder, pattern):
                for path in folder.glob(pattern):
                    path.unlink(missing_ok=True)
            compiled = compiler(signature, cache=True, **options)(function)
            if sealed != (checksum := _checksum(folder, pattern)):
                seal.write_bytes(checksum)
            return compiled
        return compiler(signature, **options)(function)


def _checksum(folder: Path, pattern: str) -> bytes:
    return hashlib.sha256(b"".join([_SOURCES, *map(Path.read_bytes, sorted(folder.glob(pattern)))])).digest()
