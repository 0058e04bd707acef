"""Wrappers whose samples are batches."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..._internal.pickling import sends_closures
from ..._internal.rng import derive_seed
from ..collate import Merge, collate
from ..dataset import Dataset, as_dataset
from ..indices import Indices, check_count
from ..padding import Pad
from ..seeding import PLAIN, Read
from .base import Wrapper
from .filter import FilterDataset
from .sampling import ResampleDataset, ShuffleDataset

Policy = Literal["include-last", "skip-last", "divisible-only"]
Perm = Callable[[int], int] | Callable[[int, int], int] | Indices


def permuted(dataset: Dataset, perm: Perm, seed: int | None = None) -> ResampleDataset:
    """Reorder a dataset by indices, by a function of the index, or by one of the index and the size."""
    if not callable(perm):
        return ResampleDataset(dataset, perm)
    fn: Callable[..., int] = perm
    try:
        inspect.signature(fn).bind(0)
    except TypeError:
        return ResampleDataset(dataset, lambda below, index: fn(index, len(below)), seed=seed)
    except ValueError:  # a built-in without a signature
        pass
    return ResampleDataset(dataset, lambda _, index: fn(index), seed=seed)


@sends_closures
class BatchDataset(Wrapper):
    """Sample i is the i-th batch of a dataset.

    Over a shuffled dataset, a DataModule deals the samples into new batches for each training epoch.
    Otherwise it keeps the batches, which may have been sorted by length, and shuffles only their order.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples per batch.
        perm: The order in which to take the samples: indices, or a function of the index, or of the index
            and the size.
        merge: Joins the list of one field's values, as `transforms.pad()` does; or a mapping from some
            fields to such functions. By default they are stacked.
        policy: What to do with a last, smaller batch: `"include-last"`, `"skip-last"`, or
            `"divisible-only"`, under which there must be none.
        filter: Keeps the samples for which it is true. They are found first, so batches stay full.
    """

    batched = True

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        perm: Perm | None = None,
        merge: Merge | Mapping[Any, Merge] | None = None,
        policy: Policy = "include-last",
        filter: Callable[[Any], Any] | None = None,
    ) -> None:
        name = type(self).__name__
        if policy not in typing.get_args(Policy):
            raise ValueError(f"{name}: `policy` must be one of {typing.get_args(Policy)}; got {policy!r}.")
        self.batch_size = check_count(name, "batch_size", batch_size, least=1)
        self.merge, self.policy = merge, policy
        dataset = as_dataset(dataset)
        dataset = dataset if perm is None else permuted(dataset, perm)
        super().__init__(dataset if filter is None else FilterDataset(dataset, filter))
        self.size()

    def size(self) -> int:
        full, rest = divmod(self._below.size(), self.batch_size)
        if rest and self.policy == "divisible-only":
            raise ValueError(
                f"{type(self).__name__}: {self._below.size()} samples do not divide into batches of "
                f'{self.batch_size}; change the size, or use the policy "include-last" or "skip-last".'
            )
        return full + (rest > 0 and self.policy == "include-last")

    def get(self, index: int) -> Any:
        return self._one(range(self.size())[index], PLAIN)

    def _map(self, indices: np.ndarray) -> np.ndarray:
        members = (indices[:, None] * self.batch_size + np.arange(self.batch_size)).ravel()
        return members[members < self._below.size()]

    def _one(self, index: int, read: Read) -> Any:
        start = index * self.batch_size
        indices = np.arange(start, min(start + self.batch_size, self._below.size()))
        read = read.part(slice(len(indices)))
        if self.merge is None:
            return self._below._read_batch(indices, read)
        if isinstance(self.merge, Pad):
            return collate(self._below._read_samples(indices, read._replace(borrows=True)), self.merge)
        samples = self._below._read_samples(indices, read)
        return read.each(self._stack_height, lambda found: collate(found, self.merge), [samples])[0]

    def _fetch_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        if read.draws is None:
            return [self._one(index, PLAIN) for index in indices.tolist()]
        return [
            self._one(
                index, Read(read.draws, np.arange(place * self.batch_size, (place + 1) * self.batch_size))
            )
            for index, place in zip(indices.tolist(), read.places.tolist(), strict=True)
        ]

    def _wrap(self, dataset: Dataset) -> None:
        super()._wrap(dataset)
        self._lends_views = False

    def _for_epoch(self, seed: int) -> Dataset:
        def deal(below: Dataset) -> Dataset:
            below = below._for_epoch(seed)
            return (
                ShuffleDataset(below, seed=derive_seed(seed, "batches")) if below._in_random_order else below
            )

        return self._rewrap(deal)

    def _repr_details(self) -> Sequence[str]:
        return (f"batch_size={self.batch_size}", self.policy)


@sends_closures
class CoroutineBatchDataset(BatchDataset):
    """A BatchDataset over a source whose `get` is `async def`.

    All requests of a batch are issued before any is awaited, through whatever wrappers lie between. If one
    fails, the others are cancelled. The arguments are those of `BatchDataset`.
    """
