"""Datasets end to end."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._internal.rng import derive_seed
from ..collate import concatenate
from ..dataset import Dataset, NoSuchMethod, as_dataset, narrowed
from ..nests import get_field, map_fields, take
from ..request import ReadRequest
from .base import Layer, WrapperDataset


class ConcatDataset(Layer):
    """Datasets end to end, read lazily. A batch costs one call to each dataset that it draws on.

    Args:
        datasets: One or more map-style datasets.

    Example:
        >>> list(tnl.TableDataset([1, 2]) + tnl.TableDataset([3]))
        [1, 2, 3]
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

    def read_request(self, request: ReadRequest) -> Any:
        groups = list(self._groups(request.indices))
        answers = [request.part(rows).at(within).read(dataset) for dataset, rows, within in groups]
        if len(answers) == 1:
            return answers[0]
        back = np.concatenate([rows for _, rows, _ in groups]).argsort()
        if request.form == "batch":
            return map_fields(lambda field: take(field, back), concatenate(answers))
        samples = list(itertools.chain.from_iterable(answers))
        return [samples[row] for row in back.tolist()]

    def for_epoch(self, seed: int) -> Dataset:
        seeds = itertools.count()
        return self._rewrap(lambda dataset: dataset.for_epoch(derive_seed(seed, next(seeds))))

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

    def _extended(self, others: list[Any]) -> "ConcatDataset":
        """Append datasets, reusing the offsets already computed."""
        self._follow()
        joined = ConcatDataset([self, *others])
        joined._height = max([self._height, *(1 + d._height for d in joined.datasets[1:])])
        joined.datasets[:1] = self.datasets
        joined._starts[:1] = self._starts[:-1]
        joined._ends = np.concatenate([self._ends, joined._ends[1:]])
        return joined

    def _groups(self, indices: np.ndarray) -> Iterator[tuple[Dataset, np.ndarray, np.ndarray]]:
        """Yield each dataset in use, the rows that it serves in `indices`, and its own indices."""
        self._follow()
        numbers = self._ends.searchsorted(indices, side="right")
        order = numbers.argsort(kind="stable")
        counts = np.bincount(numbers)
        start = 0
        for number in counts.nonzero()[0].tolist():
            rows = order[start : start + counts.item(number)]
            start += len(rows)
            yield self.datasets[number], rows, indices[rows] - self._starts[number]

    def _narrowed_to(self, key: Any) -> Dataset:
        return self._rewrap(lambda dataset: OneField(dataset, key))

    def _children(self) -> Sequence[Dataset]:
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


class OneField(WrapperDataset):
    """Drops all other fields, so that batches from differently narrowed datasets can be joined."""

    def __init__(self, dataset: Dataset, key: Any) -> None:
        super().__init__(narrowed(dataset, key))
        self._key = key

    def read_request(self, request: ReadRequest) -> Any:
        answer = request.read(self._below)
        return {self._key: get_field(answer, self._key)} if request.form == "batch" else answer
