"""Keeping a model from being scored on a part of another split than it was trained on."""

from collections.abc import Iterable
from typing import Any

from .._internal.distributed import all_gather
from .._internal.splits import Fingerprint, check_splits, of_same_source, record_splits
from ..data.behind import fingerprints_behind

_KEY = "tn_lightning_splits"


class SplitRecord:
    """The splits behind an engine's weights.

    The engine keeps them beside the data module, so that they also hold for loaders that come without their
    module, for checkpoints of the weights alone, and after `load_from_checkpoint`.
    """

    def __init__(self) -> None:
        self._loaded: list[Fingerprint] = []
        self._trained: list[Fingerprint] = []

    def forget(self) -> None:
        """Prepare for a `fit`, which is free to train loaded weights on any data unless it resumes."""
        self._loaded, self._trained = [], []

    def start_training(self, train: Any, validation: Iterable[Any], world_size: int) -> None:
        """Note the splits behind a run's loaders; a resumed run must have those of its checkpoint."""
        fingerprints, held_out = _fingerprints([train]), _fingerprints(validation)
        check_splits(self._loaded, fingerprints + held_out)
        self._loaded, self._trained = [], record_splits(fingerprints, held_out)
        processes = all_gather((self._trained, held_out), world_size)
        first = processes[0][0]
        for _, theirs in processes[1:]:
            check_splits(first, of_same_source(first, theirs), whose="the first process's")

    def check(self, loaders: Iterable[Any]) -> None:
        """Refuse loaders over a part of another split than the loaded checkpoint's or the last `fit`'s."""
        if self._loaded:
            check_splits(self._loaded, _fingerprints(loaders))
        elif self._trained:  # No file can have changed since, so another source is other data.
            parts = of_same_source(self._trained, _fingerprints(loaders))
            check_splits(self._trained, parts, whose="the one that was trained on")

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Add the record to a checkpoint."""
        checkpoint[_KEY] = self._loaded or self._trained

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Take a checkpoint's record. One of format 1 has none."""
        self._loaded = checkpoint.get(_KEY, [])


def _fingerprints(loaders: Iterable[Any]) -> list[Fingerprint]:
    return [each for loader in loaders for each in fingerprints_behind(loader)]
