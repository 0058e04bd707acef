"""One dataset of a data module, and what is behind it."""

import weakref
import zlib
from functools import cached_property
from typing import Any

import numpy as np

from ..._internal.pickling import ByValue
from ..._internal.splits import Fingerprint
from ..behind import fingerprints_behind
from ..dataset import Dataset
from ..reader import EpochReader, load_stack_state, stack_state
from .epoch import Epoch


class ClosingSet(weakref.WeakSet[Any]):
    """Passes or loaders that may have workers. A copy in another process is empty."""

    def close(self) -> None:
        """Close those that still exist."""
        for each in list(self):
            each.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return ClosingSet, ()


class Source:
    """One dataset of a stage, with all that its successive loaders share.

    Attributes:
        given: What the user gave.
        dataset: The stack of wrappers behind that, if there is one.
        size: The number of samples that a map-style dataset had when it was given.
        first_stack: What `stack` returned then.
        agreed: Whether it has been compared with the other processes'.
        attached: Whether an engine has attached a loader of it.
        passes: The number of passes that were made without a Trainer.
        main_pass: Holds the pass that training follows, as long as that exists.
        begun: The epoch of that pass, and the layout of its loader.
        first_filler: From this batch on, the process has no data of its own in the latest pass.
    """

    def __init__(self, stage: str, given: Any, dataset: Dataset | None, size: int | None) -> None:
        self.stage, self.given, self.dataset, self.size = stage, given, dataset, size
        self.first_stack = self.stack()
        self.agreed = self.attached = False
        self.passes = 0
        self.main_pass = ClosingSet()
        self.begun: tuple[Epoch, dict[str, Any]] | None = None
        self.first_filler: int | None = None

    @cached_property
    def fingerprints(self) -> list[Fingerprint]:
        """Those of the splits behind the data."""
        return fingerprints_behind(self.given)

    def resized(self) -> bool:
        """Return whether a map-style dataset has grown or shrunk since it was given."""
        samples = self.given if self.dataset is None else self.dataset
        return self.size is not None and self.size != len(samples)

    def stack(self) -> list[Any]:
        """Return what `resample` and `select` have done to the dataset so far."""
        return [] if self.dataset is None else stack_state(self.dataset)

    def restore_stack(self, state: list[Any]) -> None:
        """Put back what `stack` returned."""
        if self.dataset is not None:
            load_stack_state(self.dataset, state)

    def adopt(self, first_stack: list[Any]) -> None:
        """Make a map-style dataset the one that another process, or an earlier run, was given."""
        if self.size is not None:  # An iterator may hold only this process's share.
            self.restore_stack(first_stack)
            self.first_stack = first_stack

    def members(self) -> tuple[int | None, int]:
        """Return the size of a map-style dataset, and a checksum of which samples it has, in which order."""
        if self.size is None or self.dataset is None:
            return self.size, 0
        origins = EpochReader(self.dataset, 0, 0, redraw=False).origins(np.arange(self.size))
        return self.size, zlib.crc32(origins.tobytes())

    def __getstate__(self) -> object:
        return ByValue(vars(self))
