"""What the command prints."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import TextIO

_LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

EPOCH_RESTARTS = "You're resuming from a checkpoint that ended before the epoch ended"
"""Lightning's warning, which is untrue of this library's engines and data modules."""

# About Lightning's insides, or about choices that the command makes on purpose.
_IDLE_WARNINGS = (
    ".*LeafSpec",
    EPOCH_RESTARTS,
    "You defined a `validation_step` but have no `val_dataloader`",
    "You have overridden `transfer_batch_to_device`",
    "The number of training batches .* is smaller than the logging interval",
    "The dirpath has changed",
    ".* WeightAveraging callback, but loading a checkpoint outside the 'fit' stage",
    "Checkpoint directory .* exists and is not empty",
    "This process .* is multi-threaded",
)


def say(text: str, file: TextIO | None = None) -> None:
    """Print text as text: control characters, and those that the terminal lacks, become escapes."""
    file = file or sys.stdout
    shown = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = file.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop Lightning's banners and the warnings that a user cannot act on, and print others on one line."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        for logger in map(logging.getLogger, _LIGHTNING_LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        for message in _IDLE_WARNINGS:
            warnings.filterwarnings("ignore", message)
        warnings.showwarning = _show_warning
        yield


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"Warning: {' '.join(str(message).split())}", sys.stderr)
