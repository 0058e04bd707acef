"""The command `tn-lightning`."""

import contextlib
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from .._internal.messages import suggest
from ..config.errors import TRACEBACK_VARIABLE, ConfigError, describe, is_mistake
from ..runs.console import say
from . import experiment

_EXPERIMENT = ("run", "fit", "validate", "test", "predict")
_OTHERS = {"generate": ".generate", "plugins": ".plugins", "log-server": ".log_server"}
_HELP = f"""\
usage: tn-lightning COMMAND ...

Torchnet's datasets, engines, meters and logs on PyTorch Lightning.

commands:
  run RECIPE|FILE        train, test and report, as in: tn-lightning run char-lstm
  fit --config FILE      train
  validate|test|predict RUN
                         evaluate a run, given as its folder or a checkpoint in it
  generate CHECKPOINT    write text with a model that char-lstm has trained
  plugins list|check|new list the installed plugins, test one, or start one
  log-server             keep the logs that RemoteLog sends

Each command has its own --help, and --version shows the release.
Set {TRACEBACK_VARIABLE}=1 to see where a one-line error arose."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and leave the process as it was. A mistake prints one line; a bug raises.

    Args:
        argv: The words after `tn-lightning`; by default those that the process was started with.

    Returns:
        The exit status.

    Example:
        >>> main(["--version"])
        tn-lightning ...
        0
    """
    with _interpreter_restored(), contextlib.ExitStack() as cleanup:
        if argv is not None and not gc.get_freeze_count():  # The process goes on.
            cleanup.callback(gc.unfreeze)
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv), cleanup)
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # The reader, such as `head`, has had enough.
            if argv is None:  # The process is about to end, and would fail again on flushing.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            if os.environ.get(TRACEBACK_VARIABLE) or not is_mistake(error):
                raise
            from ..runs.processes import is_left_to_speak

            if is_left_to_speak():
                say(f"tn-lightning: {describe(error)}", sys.stderr)
            return 2 if isinstance(error, ConfigError) else 1


def _dispatch(argv: list[str], cleanup: contextlib.ExitStack) -> int:
    command = argv[0] if argv else "--help"
    if command in ("-h", "--help"):
        say(_HELP)
        return 0 if argv else 2
    if command == "--version":
        say(f"tn-lightning {version('tn-lightning')}")
        return 0
    if command in _EXPERIMENT:
        return experiment.main(command, argv[1:], cleanup)
    if command not in _OTHERS:
        raise ConfigError(f"No command {command!r}; {suggest(command, [*_EXPERIMENT, *_OTHERS])}")
    return importlib.import_module(_OTHERS[command], __package__).main(argv[1:])


@contextlib.contextmanager
def _interpreter_restored() -> Iterator[None]:
    environment, path = dict(os.environ), list(sys.path)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        sys.path[:] = path
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
