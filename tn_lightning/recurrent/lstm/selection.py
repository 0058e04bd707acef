"""Choose the backend for a call."""

import functools
import logging

from ... import registry
from .backend import LSTMBackend, LSTMCall
from .torch_backend import TorchBackend

_KIND = "lstm_backends"
_log = logging.getLogger(__name__)


@functools.cache
def named(name: str) -> LSTMBackend:
    """Load one backend, once per process. "torch" needs no entry point."""
    if name == TorchBackend.name:
        return TorchBackend()
    backend = registry.load(_KIND, name)()
    if not isinstance(backend, LSTMBackend):
        raise TypeError(f"The LSTM backend {name!r} must subclass LSTMBackend, but is a {type(backend)}.")
    backend.name = name
    return backend


@functools.cache
def preferred() -> list[LSTMBackend]:
    """List the working plugins that rank above "torch", best first."""
    backends = []
    for name in sorted({entry.name for entry in registry.entries(_KIND)}):
        try:
            if named(name).priority > TorchBackend.priority:
                backends.append(named(name))
        except Exception as error:
            _report(name, error)
    return sorted(backends, key=lambda backend: -backend.priority)


def choose(wanted: str | LSTMBackend, call: LSTMCall) -> LSTMBackend:
    """Give the backend that is asked for, or for "auto" the best that supports the call."""
    if call.device_reset is not None:
        return _recordable(wanted, call)
    if wanted == "auto":
        return _best(call)
    backend = _instance(wanted)
    if reason := backend.unsupported(call):
        raise ValueError(
            f"LSTM: the backend {backend.name!r} cannot run this call: {reason}. "
            'Use backend="auto" or "torch".'
        )
    return backend


def _instance(backend: str | LSTMBackend) -> LSTMBackend:
    return named(backend) if isinstance(backend, str) else backend


def _recordable(wanted: str | LSTMBackend, call: LSTMCall) -> LSTMBackend:
    reasons = []
    for backend in [*preferred(), named(TorchBackend.name)] if wanted == "auto" else [_instance(wanted)]:
        reason = backend.unsupported(call) if backend.takes_device_reset else "it reads them on the host"
        if not reason:
            return backend
        reasons.append(f"{backend.name!r}: {reason}")
    raise ValueError(
        f"LSTM: resets in a CUDA graph need a backend that follows them on the GPU ({'; '.join(reasons)}). "
        "Use that of the fused-lstm plugin, or no graph."
    )


def _best(call: LSTMCall) -> LSTMBackend:
    for backend in tuple(preferred()):
        try:
            if not (backend.unsupported(call) or backend.is_slower(call)):
                return backend
        except Exception as error:
            _report(backend.name, error)
            preferred()[:] = [other for other in preferred() if other is not backend]
    return named(TorchBackend.name)


def _report(name: str, error: Exception) -> None:
    _log.warning("The LSTM backend %r is broken and is left out: %s: %s", name, type(error).__name__, error)
