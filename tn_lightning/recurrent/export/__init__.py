"""Writing a stateful network to a file that serves streams without its code."""

from .checked import export

__all__ = ["export"]
