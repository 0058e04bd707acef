"""Tell a user's mistake, which gets one line, from a bug, which keeps its traceback."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from .. import registry
from .._internal.messages import modules_of

TRACEBACK_VARIABLE = "TN_LIGHTNING_TRACEBACK"

_REFUSALS = (ValueError, TypeError, FloatingPointError)


class ConfigError(ValueError):
    """A config or a command line is wrong. The command prints the message as one line, wherever it is raised.

    Example:
        >>> from tn_lightning.config import read
        >>> read("absent.yaml")
        Traceback (most recent call last):
        tn_lightning.config.errors.ConfigError: absent.yaml: No such file or directory.
    """


def is_mistake(error: BaseException) -> bool:
    """Tell whether an error is this library, Lightning or the system refusing what it was given."""
    if isinstance(error, ConfigError | registry.PluginError):
        return True
    if in_users_code(error):
        return False
    if isinstance(error, OSError):
        return _origin(error) != "torch"  # A DataLoader raises its workers' errors anew, from anyone's code.
    is_refusal = isinstance(error, _REFUSALS) or type(error).__name__ == "MisconfigurationException"
    return is_refusal and _origin(error) in ("tn_lightning", "lightning")


def in_users_code(error: BaseException) -> bool:
    """Tell whether an error or its cause passed through code that is neither a library nor a plugin."""
    plugins = [entry for entry in registry.entries() if entry.distribution != registry.IN_PROCESS]
    known = {*sys.stdlib_module_names, *(_package(entry.value.partition(":")[0]) for entry in plugins)}
    for name in [*modules_of(error), *modules_of(error.__cause__ or error)]:
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if _package(name) not in known and not {"site-packages", "dist-packages"} & set(file.parts):
            return True
    return False


@contextlib.contextmanager
def blame(key: str) -> Iterator[None]:
    """Name the config's key in the error, if a library or a plugin refuses its arguments."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        # torch and its kin also refuse with assertions and RuntimeErrors.
        is_refusal = isinstance(error, _REFUSALS) or _origin(error) in ("torch", "torchmetrics", "lightning")
        if is_mistake(error) or (is_refusal and not in_users_code(error)):
            raise ConfigError(f"{key}: {describe(error)}") from error
        error.add_note(f"while building {key}")
        raise


@contextlib.contextmanager
def blame_layers() -> Iterator[None]:
    """Name the layer or criterion of torch's that refuses its input, unless the user's code called it."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        calls = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward"]
        is_plain = type(error) in (RuntimeError, IndexError)  # Not, for one, running out of memory.
        if not (is_plain and calls and _package(type(calls[-1]).__module__) == "torch") or in_users_code(
            error
        ):
            raise
        cause = f"{calls[-1]} refuses its input: {describe(error).rstrip('.')}"
        raise ConfigError(f"{cause}; fit the network's sizes and types to the data.") from error


def describe(error: BaseException) -> str:
    """Return an error's message and notes on one line."""
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename is not None:
        message = f"{error.filename}: {error.strerror}."
    lines = "\n".join([message, *getattr(error, "__notes__", ())]).splitlines()
    return " ".join(map(str.strip, lines))


def _origin(error: BaseException) -> str:
    """Return the package that raised an error, or that called the part of Python which did."""
    packages = map(_package, reversed(modules_of(error)))
    return next((each for each in packages if each not in sys.stdlib_module_names), "")


def _package(module: str) -> str:
    return module.partition(".")[0]
