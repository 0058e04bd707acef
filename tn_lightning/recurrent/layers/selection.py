"""Choosing the backend for a call."""

import functools
import logging

from ... import registry
from .backend import Backend
from .calls import Call
from .torch_backend import TorchBackend

_KIND = "lstm_backends"
_log = logging.getLogger(__name__)


@functools.cache
def named(name: str) -> Backend:
    """Load one backend, once per process. "torch" needs no entry point."""
    if name == TorchBackend.name:
        return TorchBackend()
    backend = registry.load(_KIND, name)()
    if not isinstance(backend, Backend):
        raise TypeError(f"The backend {name!r} must subclass LSTMBackend, but is a {type(backend)}.")
    backend.name = name
    return backend


@functools.cache
def preferred() -> list[Backend]:
    """Return the working plugins that rank above "torch", best first."""
    backends = []
    for name in sorted({entry.name for entry in registry.entries(_KIND)}):
        try:
            if named(name).priority > TorchBackend.priority:
                backends.append(named(name))
        except Exception as error:
            _report(name, error)
    return sorted(backends, key=lambda backend: -backend.priority)


def resolve(wanted: str | Backend) -> Backend:
    """Return the backend that a name or an instance stands for."""
    if not isinstance(wanted, str | Backend):
        raise TypeError(f"backend must be a name or an instance of LSTMBackend, not {wanted!r}.")
    return named(wanted) if isinstance(wanted, str) else wanted


def choose(wanted: str | Backend, call: Call) -> Backend:
    """Return the backend that is asked for, or for "auto" the best that supports the call."""
    if wanted == "auto":
        return _best(preferred(), call) or named(TorchBackend.name)
    backend = resolve(wanted)
    if reason := refusal(backend, call):
        raise ValueError(
            f'The backend {backend.name!r} cannot run this call: {reason}. Use backend="auto" or "torch".'
        )
    return backend


def choose_for_autocast(wanted: str | Backend, call: Call) -> Backend | None:
    """Return what `choose` would among the backends that follow a CPU's autocast themselves, if any."""
    if wanted == "auto":
        return _best([each for each in preferred() if each.takes_cpu_autocast], call)
    return choose(wanted, call) if resolve(wanted).takes_cpu_autocast else None


def refusal(backend: Backend, call: Call) -> str | None:
    """Return why a backend cannot run a call, asking it only about what it knows."""
    if not isinstance(call, backend.calls):
        return f"it takes no {type(call).__name__}"
    if call.device_reset is not None and not backend.takes_device_reset:
        return "it reads resets on the host, which a CUDA graph cannot repeat"
    return backend.unsupported(call)


def _best(backends: list[Backend], call: Call) -> Backend | None:
    for backend in tuple(backends):
        try:
            # In a CUDA graph "torch" runs step by step, which no plugin is slower than.
            if not (refusal(backend, call) or (call.device_reset is None and backend.is_slower(call))):
                return backend
        except Exception as error:
            _report(backend.name, error)
            preferred()[:] = [other for other in preferred() if other is not backend]
    return None


def _report(name: str, error: Exception) -> None:
    _log.warning("The backend %r is broken and is left out: %s: %s", name, type(error).__name__, error)
