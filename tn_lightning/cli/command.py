"""The command `tn-lightning`."""

import importlib
import os
import sys
from collections.abc import Sequence

from .._internal.messages import suggest
from ..config.errors import TRACEBACK_VARIABLE, ConfigError, describe, is_mistake
from ..runs import processes
from ..runs.console import say

_EXPERIMENT = ("run", "fit", "validate", "test", "predict")
_OTHERS = {"generate": ".generate", "plugins": ".plugins", "log-server": ".log_server"}
_HELP = f"""\
usage: tn-lightning COMMAND ...

Torchnet's datasets, engines, meters and logs on PyTorch Lightning.

commands:
  run RECIPE|FILE        train, test and report, as in: tn-lightning run char-lstm
  fit --config FILE      train
  validate|test|predict --config FILE [--ckpt_path CHECKPOINT]
                         evaluate a checkpoint
  generate CHECKPOINT    write text with a model that char-lstm has trained
  plugins list|check|new list the installed plugins, test one, or start one
  log-server             keep the logs that RemoteLog sends

Each command has its own --help, and --version shows the release.
Set {TRACEBACK_VARIABLE}=1 to see where a one-line error arose."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and give its exit status. A mistake prints one line; a bug raises."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE) or not is_mistake(error):
            raise
        if processes.is_left_to_speak():
            say(f"tn-lightning: {describe(error)}", sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1


def _dispatch(argv: list[str]) -> int:
    command = argv[0] if argv else "--help"
    if command in ("-h", "--help"):
        say(_HELP)
        return 0 if argv else 2
    if command == "--version":
        from importlib.metadata import version

        say(f"tn-lightning {version('tn-lightning')}")
        return 0
    if command in _EXPERIMENT:
        from . import experiment

        return experiment.main(command, argv[1:])
    if command not in _OTHERS:
        raise ConfigError(f"No command {command!r}; {suggest(command, [*_EXPERIMENT, *_OTHERS])}")
    return importlib.import_module(_OTHERS[command], __package__).main(argv[1:])
