"""Runs of the command: their folders, checkpoints and processes, and loading them afterwards."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
