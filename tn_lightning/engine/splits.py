"""Keeping a loaded model from being scored on a part of another split than it was trained on."""

from collections.abc import Iterable
from typing import Any

from .._internal.splits import Fingerprint, HasSplits, check_splits, record_splits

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

    def start_training(self, train: Any, validation: Iterable[Any]) -> None:
        """Note the splits behind a run's loaders; a resumed run must have those of its checkpoint."""
        fingerprints, held_out = _fingerprints([train]), _fingerprints(validation)
        check_splits(self._loaded, fingerprints + held_out)
        self._loaded, self._trained = [], record_splits(fingerprints, held_out)

    def check(self, loaders: Iterable[Any]) -> None:
        """Refuse loaders over a part of another split than that of the loaded checkpoint."""
        if self._loaded:
            check_splits(self._loaded, _fingerprints(loaders))

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Add the record to a checkpoint."""
        checkpoint[_KEY] = self._loaded or self._trained

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Take a checkpoint's record. One of format 1 has none."""
        self._loaded = checkpoint.get(_KEY, [])


def _fingerprints(loaders: Iterable[Any]) -> list[Fingerprint]:
    sources = [each if isinstance(each, HasSplits) else getattr(each, "dataset", None) for each in loaders]
    return [split for each in sources if isinstance(each, HasSplits) for split in each.split_fingerprints()]
