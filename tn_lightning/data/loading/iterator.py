"""Walk a dataset, one pass at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._internal.rng import derive_seed, fresh_seed
from ..dataset import Dataset, as_dataset
from ..reader import EpochReader
from ..sources.table import ListDataset
from ..wrappers.base import frozen
from ..wrappers.batch import Perm, permuted
from ..wrappers.transform import TransformDataset


class DatasetIterator:
    """Yields a dataset's samples; each `for` loop over it is one pass.

    Args:
        dataset: Any map-style dataset. Batch it first to get batches.
        perm: The order of a pass: indices, or a function of the index, or of the index and the size.
        filter: Skips the samples for which it is false. The iterator then has no length.
        transform: A function of each sample, applied before `filter`.
        seed: Makes all randomness follow from this seed, the number of the pass and the position in it, as
            in a ParallelDatasetIterator. By default, users' code draws from the global generators as is.

    Example:
        >>> iterator = tnl.DatasetIterator(range(5), transform=lambda x: 10 * x, filter=lambda x: x > 10)
        >>> list(iterator)
        [20, 30, 40]
    """

    def __init__(
        self,
        dataset: Any,
        perm: Perm | None = None,
        filter: Callable[[Any], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        self.dataset = as_dataset(dataset)
        self._configure(perm, filter, transform, seed)

    @property
    def batched(self) -> bool:
        """Whether each item is a batch."""
        return self.dataset.batched

    def __iter__(self) -> Iterator[Any]:
        seed, number = self._next_pass(seeded=callable(self.perm))
        return self._iterate(seed, number, repeatable=self.seed is not None)

    def iter_epoch(self, epoch: int, seed: int) -> Iterator[Any]:
        """Begin a pass that can be repeated, without counting it as one of the iterator's own.

        Args:
            epoch: The number of the pass.
            seed: Used if the iterator has no seed of its own.

        Returns:
            The samples, always in the order of `perm`.
        """
        return self._iterate(seed if self.seed is None else self.seed, epoch, repeatable=True)

    def __call__(self) -> Iterator[Any]:
        """Begin a pass, as `iter` does."""
        return iter(self)

    def __len__(self) -> int:
        if self.filter is not None:
            raise TypeError(f"A {type(self).__name__} with a filter has no length.")
        return self._size() if self.perm is None or callable(self.perm) else len(self.perm)

    def __bool__(self) -> bool:
        return True

    def exec(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method on the first layer of the dataset that has it, as in `exec("resample")`.

        Returns:
            The method's result.
        """
        return self.dataset.exec(name, *args, **kwargs)

    def _configure(
        self,
        perm: Perm | None,
        filter: Callable[[Any], Any] | None,
        transform: Callable[[Any], Any] | None,
        seed: int | None,
    ) -> None:
        self.perm, self.filter, self.transform, self.seed = perm, filter, transform, seed
        self._passes = 0

    def _size(self) -> int:
        return len(self.dataset)

    def _next_pass(self, seeded: bool) -> tuple[int, int]:
        """Return a seed and a number for a new pass."""
        if self.seed is None:
            return fresh_seed() if seeded else 0, 0
        self._passes += 1
        return self.seed, self._passes - 1

    def _iterate(self, seed: int, number: int, repeatable: bool) -> Iterator[Any]:
        order = self._order(len(self.dataset), seed, number)
        load = self._loader(self.dataset, order, seed if repeatable else None, number)
        return (sample for position in range(len(order)) for sample in load(position))

    def _order(self, size: int, seed: int, number: int) -> np.ndarray | range:
        if self.perm is None:
            return range(size)
        order = permuted(ListDataset(range(size)), self.perm, seed=derive_seed(seed, number, "perm"))
        return order.map_indices(np.arange(len(order)))

    def _loader(
        self, dataset: Dataset, order: np.ndarray | range, seed: int | None, number: int
    ) -> Callable[[int], tuple]:
        """Return a function from a position to a tuple of its sample, empty if that is filtered out."""
        transform, keep = self.transform, self.filter

        def finish(sample: Any) -> tuple:
            sample = sample if transform is None else transform(sample)
            return (sample,) if keep is None or keep(sample) else ()

        plain = transform is None and keep is None
        stack = frozen(dataset) if plain else TransformDataset(frozen(dataset), finish)
        reader = None if seed is None else EpochReader(stack, seed, number, redraw=False)

        def load(position: int) -> tuple:
            index = int(order[position])
            try:
                found = stack[index] if reader is None else reader.sample(index, position, lazy=False)
                return (found,) if plain else found
            except Exception as error:
                error.add_note(f"Raised while iterating, at index {index} of {type(dataset).__name__}.")
                raise

        return load
