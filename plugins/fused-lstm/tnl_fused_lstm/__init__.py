"""The "fused" backend of tn-lightning's `LSTM`, `GRU` and `scan`."""

from .backend import FusedBackend
from .cpu.memory import release_memory

__all__ = ["FusedBackend", "release_memory"]
