"""Datasets end to end."""

import bisect
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._internal.rng import derive_seed
from ..collate import concatenate
from ..dataset import Dataset, NoSuchMethod, as_dataset
from ..nests import get_field, map_leaves, take
from ..seeding import Read
from .base import IndexMap, Layer


class ConcatDataset(Layer):
    """Datasets end to end, read lazily. A batch costs one call to each dataset that it draws on.

    Args:
        datasets: One or more map-style datasets.
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        if isinstance(datasets, Dataset):
            raise TypeError("ConcatDataset: expected a list of datasets; got one dataset.")
        given = list(datasets)
        # One list given twice becomes one source, so that `split` sees the repeats.
        adapted = {id(dataset): as_dataset(dataset) for dataset in given}
        self._wrap([adapted[id(dataset)] for dataset in given])

    def size(self) -> int:
        self._follow()
        return self._starts[-1]

    def get(self, index: int) -> Any:
        self._follow()
        index = index + self._starts[-1] if index < 0 else index
        number = bisect.bisect_right(self._starts, index) - 1
        return self.datasets[number]._read_one(index - self._starts[number])

    def _wrap(self, datasets: list[Dataset]) -> None:
        if not datasets:
            raise ValueError("ConcatDataset: give at least one dataset.")
        if len({dataset.batched for dataset in datasets}) > 1:
            raise ValueError("ConcatDataset: only some of the datasets are batched; concatenate, then batch.")
        self.datasets, self.batched = datasets, datasets[0].batched
        self._stand_on(datasets)
        self._build()

    def _build(self) -> None:
        self._starts = list(itertools.accumulate(map(len, self.datasets), initial=0))
        self._ends = np.array(self._starts[1:])

    def _followed_by(self, others: list[Any]) -> "ConcatDataset":
        """Give a longer concatenation, without a visit to each of the datasets that this one has."""
        self._follow()
        joined = ConcatDataset([self, *others])
        joined._stack_height = max([self._stack_height, *(1 + d._stack_height for d in joined.datasets[1:])])
        joined.datasets[:1] = self.datasets
        joined._starts[:1] = self._starts[:-1]
        joined._ends = np.concatenate([self._ends, joined._ends[1:]])
        return joined

    def _groups(self, indices: np.ndarray) -> Iterator[tuple[Dataset, np.ndarray, np.ndarray]]:
        """Yield each dataset in use, the positions that it serves in `indices`, and its own indices."""
        self._follow()
        numbers = self._ends.searchsorted(indices, side="right")
        order = numbers.argsort(kind="stable")
        counts = np.bincount(numbers)
        start = 0
        for number in counts.nonzero()[0].tolist():
            positions = order[start : start + counts.item(number)]
            start += len(positions)
            yield self.datasets[number], positions, indices[positions] - self._starts[number]

    def _fetch_batch(self, indices: np.ndarray, read: Read) -> Any:
        groups = list(self._groups(indices))
        batches = [dataset._read_batch(within, read.part(positions)) for dataset, positions, within in groups]
        if len(batches) == 1:
            return batches[0]
        back = np.concatenate([positions for _, positions, _ in groups]).argsort()
        return map_leaves(lambda field: take(field, back), concatenate(batches))

    def _fetch_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        samples: list[Any] = [None] * len(indices)
        for dataset, positions, within in self._groups(indices):
            found = dataset._read_samples(within, read.part(positions))
            for position, sample in zip(positions.tolist(), found, strict=True):
                samples[position] = sample
        return samples

    def _narrowed_to(self, key: Any) -> Dataset:
        return self._rewrap(lambda dataset: _OneField(dataset, key))

    def _for_epoch(self, seed: int) -> Dataset:
        seeds = itertools.count()
        return self._rewrap(lambda dataset: dataset._for_epoch(derive_seed(seed, next(seeds))))

    def _layers_below(self) -> Sequence[Dataset]:
        return self.datasets

    def _rewrap(self, change: Callable[[Dataset], Dataset]) -> Dataset:
        clone = copy.copy(self)
        clone._wrap([change(dataset) for dataset in self.datasets])
        return clone

    def _pass_down(self, name: str, *args: Any, **kwargs: Any) -> Any:
        results = []
        for dataset in {id(dataset): dataset for dataset in self.datasets}.values():
            with contextlib.suppress(NoSuchMethod):
                results.append(dataset.exec(name, *args, **kwargs))
        return results or super()._pass_down(name)


class _OneField(IndexMap):
    """Drops all other fields, so that batches from differently narrowed datasets can be joined."""

    def __init__(self, dataset: Dataset, key: Any) -> None:
        super().__init__(dataset._narrowed_to(key))
        self._table, self._key = range(len(dataset)), key

    def _fetch_batch(self, indices: np.ndarray, read: Read) -> Any:
        return {self._key: get_field(super()._fetch_batch(indices, read), self._key)}
