"""A dataset of sequences, and what has been found out about them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from ..._internal.pickling import ByValue
from ...data.dataset import as_dataset
from ...data.loading.epoch import Epoch
from ...data.loading.source import Source
from ...data.loading.workers import prefetch
from ...data.reader import EpochReader, drawable
from .sequence import Sequence, measure

_SCANNED_TOGETHER = 32  # They are in memory at once, as are the sequences of so many lanes.


class Draw(NamedTuple):
    """The sequences of one epoch.

    Attributes:
        read: Returns the samples at some indices.
        origins: For each index, a number that stands for the same sequence in every epoch.
    """

    read: Callable[[list[int]], Iterable[Any]]
    origins: np.ndarray


class SequenceSource(Source):
    """Measures each sequence once, however often and wherever it is drawn.

    Attributes:
        lane_samplers: Its `LaneSampler`s, by their settings.
    """

    def __init__(self, stage: str, given: Any, lengths: Any, num_workers: int) -> None:
        if getattr(given, "ndim", None) == 1:
            raise TypeError(
                f"SequenceDataModule: `{stage}` is one array, but must be a list of sequences. For one "
                'stream of tokens, give [{"input": tokens[:-1], "target": tokens[1:]}] with stream=True.'
            )
        dataset = None if isinstance(given, list | tuple) else as_dataset(given)
        super().__init__(stage, given, dataset, len(given if dataset is None else dataset))
        self.lane_samplers: dict[Any, Any] = {}
        self._num_workers = 0 if dataset is None else num_workers
        self._measured, self._lengths = np.empty(0, np.int64), np.empty(0, np.int64)
        if lengths is not None:
            lengths = np.asarray(lengths)
            if lengths.shape != (self.size,) or lengths.dtype.kind not in "iu" or (lengths < 0).any():
                raise ValueError(
                    f"SequenceDataModule: `{stage}` has {self.size} sequences, but its lengths have shape "
                    f"{lengths.shape} and type {lengths.dtype}; give one whole number of 0 or more for each."
                )
            as_given = None if dataset is None else EpochReader(dataset, 0, 0, redraw=False)
            self._note(self._draw(as_given).origins, lengths)

    def draw(self, epoch: Epoch) -> Draw:
        """Return the sequences of an epoch."""
        return self._draw(None if self.dataset is None else epoch.reader(self.dataset))

    def _draw(self, reader: EpochReader | None) -> Draw:
        if reader is None:
            return Draw(partial(map, self.given.__getitem__), np.arange(len(self.given)))
        return Draw(reader.views, reader.origins(np.arange(len(reader))))

    def lengths(self, draw: Draw) -> np.ndarray:
        """Return the number of steps in each sequence of a draw. Those that are new are read for it."""
        origins, indices = np.unique(draw.origins, return_index=True)
        new = np.sort(indices[~np.isin(origins, self._measured, assume_unique=True)])

        def scan(first: int) -> list[int]:
            indices = new[first : first + _SCANNED_TOGETHER].tolist()
            return list(map(measure, draw.read(indices), indices))

        if len(new):
            workers = 0 if get_worker_info() else self._num_workers  # A worker cannot have its own.
            firsts, describe = range(0, len(new), _SCANNED_TOGETHER), "sequences from {}".format
            parts = prefetch(scan, firsts, num_workers=workers, describe=lambda first: describe(new[first]))
            self._note(draw.origins[new], np.concatenate(list(parts)))
        return self._lengths[self._measured.searchsorted(draw.origins)]

    def longest(self, epoch: Epoch) -> int:
        """Return the number of steps in the longest sequence that an epoch like this can draw."""
        if self.dataset is None or not epoch.redraw:
            return 0  # There are no draws.
        candidates = drawable(epoch._replace(redraw=False).reader(self.dataset).dataset)
        return int(self.lengths(self._draw(EpochReader(candidates, 0, 0, redraw=False))).max())

    def _note(self, origins: np.ndarray, lengths: np.ndarray) -> None:
        self._measured, order = np.unique(np.concatenate([self._measured, origins]), return_index=True)
        self._lengths = np.concatenate([self._lengths, lengths.astype(np.int64)])[order]

    def first(self, draw: Draw, lengths: np.ndarray) -> Sequence:
        """Return the first sequence that has steps. All the others must have its fields."""
        if not lengths.any():
            raise ValueError(
                f"SequenceDataModule: `{self.stage}` has no steps at all; check its source, or omit it."
            )
        index = int(np.argmax(lengths > 0))
        (sample,) = draw.read([index])
        return Sequence(sample, index)

    def __getstate__(self) -> object:
        return ByValue({**vars(self), "lane_samplers": {}})  # They refer back to it.
