"""What the command prints."""

import logging
import re
import sys
import warnings
from typing import Any, TextIO

LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

# About Lightning's insides, or about choices that the command makes on purpose.
_IDLE_WARNINGS = (
    ".*LeafSpec",
    "You're resuming from a checkpoint that ended before the epoch ended",
    "The number of training batches .* is smaller than the logging interval",
    "Checkpoint directory .* exists and is not empty",
    "This process .* is multi-threaded",
)


def say(text: str, file: TextIO | None = None) -> None:
    """Print text as text: control characters, and those that the terminal lacks, become escapes."""
    file = file or sys.stdout
    shown = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = file.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def hush_lightning() -> None:
    """Drop Lightning's banners and tips, and the warnings that a user cannot act on."""
    for name in LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _IDLE_WARNINGS:
        warnings.filterwarnings("ignore", message)


def warning_line(message: Warning | str, *_: Any, **__: Any) -> str:
    """Format a warning without the library's file and source line."""
    return f"Warning: {' '.join(str(message).split())}\n"
