"""The command `tn-lightning`."""

from .command import main

__all__ = ["main"]
