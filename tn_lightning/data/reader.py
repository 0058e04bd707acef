"""A dataset as one epoch sees it, and the state that a resume needs of it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._internal.rng import derive_seed
from .dataset import Dataset, as_dataset
from .request import Form, ReadRequest
from .seeding import Seeding
from .wrappers.balance import BalanceDataset
from .wrappers.base import IndexMap, Subset, WrapperDataset, frozen, maps_indices
from .wrappers.concat import ConcatDataset
from .wrappers.sampling import ShuffleDataset
from .wrappers.split import Part
from .wrappers.tracing import is_stored, sample_ids


class EpochReader:
    """Reads a dataset so that all randomness follows from the seed, the epoch and the position in the epoch.

    Reading leaves the caller's global random state as it was. Indices are trusted to be in range.

    Args:
        dataset: Any map-style dataset. It is not changed, and later changes to its wrappers are not seen.
        seed: The run's seed.
        epoch: The epoch's number.
        redraw: Read `dataset.for_epoch(...)`, in which balanced and resampled samples are drawn again and
            shuffled samples are dealt into new batches. That takes time in proportion to the samples, and
            changes neither the length nor the members of a split. Without it, index i is the user's
            `dataset[i]`, as evaluation needs.
    """

    def __init__(self, dataset: Any, seed: int, epoch: int, *, redraw: bool = True) -> None:
        dataset = as_dataset(dataset)
        self.dataset = dataset.for_epoch(derive_seed(seed, epoch, "members")) if redraw else frozen(dataset)
        self._seed = derive_seed(seed, epoch, "places")

    def __len__(self) -> int:
        return self.dataset.size()

    def batch(self, indices: np.ndarray, first_position: int) -> Any:
        """Return one collated batch, whose samples stand at consecutive positions from `first_position`."""
        return self._read(indices, first_position, "batch")

    def samples(self, indices: np.ndarray, first_position: int) -> list[Any]:
        """Return copies of the samples that `batch` would collate."""
        return self._read(indices, first_position, "samples")

    def sample(self, index: int, position: int, *, lazy: bool = True) -> Any:
        """Return one sample. If `lazy`, its arrays may be unread views of the source's, not to be written."""
        return self._read([index], position, "views" if lazy else "samples")[0]

    def views(self, indices: list[int]) -> list[Any]:
        """Return `sample(index, index)` for each index, at less cost."""
        array = np.array(indices, np.int64)
        with Seeding(self._seed) as seeding:
            request = ReadRequest(array, "views", seeding, array)
            if self._is_stored:
                return request.read(self.dataset)
            # Code that is seeded once for a request must not depend on which samples are read together.
            return [request.part(slice(row, row + 1)).read(self.dataset)[0] for row in range(len(array))]

    @cached_property
    def _is_stored(self) -> bool:
        return is_stored(self.dataset)

    def origins(self, indices: np.ndarray) -> np.ndarray:
        """Return the `sample_ids` of this epoch's samples."""
        return sample_ids(self.dataset, np.asarray(indices, np.int64))

    def _read(self, indices: np.ndarray | Sequence[int], first_position: int, form: Form) -> Any:
        positions = np.arange(first_position, first_position + len(indices))
        with Seeding(self._seed) as seeding:
            return ReadRequest(np.asarray(indices, np.int64), form, seeding, positions).read(self.dataset)


def drawable(dataset: Dataset) -> Dataset:
    """Return a stack in which `balance` and `shuffle` give all the samples that any of their draws can."""
    if isinstance(dataset, BalanceDataset):
        return Subset(dataset._below, dataset.candidates())
    if isinstance(dataset, ShuffleDataset):
        return drawable(dataset._below)
    picks = isinstance(dataset, WrapperDataset) and (
        maps_indices(dataset) or type(dataset).size is not WrapperDataset.size
    )
    return dataset if picks else dataset._rewrap(drawable)


def stack_state(dataset: Any) -> list[dict[str, Any]]:
    """Return, in primitives, what `resample()` and `select()` have changed in a stack."""
    return [{"layer": type(layer).__name__, **layer._state()} for layer in _changeable(dataset)]


def load_stack_state(dataset: Any, state: Sequence[dict[str, Any]]) -> None:
    """Bring a stack to a state from `stack_state`, up to the first layer at which it is built otherwise."""
    for layer, saved in zip(_changeable(dataset), state, strict=False):
        if saved["layer"] != type(layer).__name__:
            break
        layer._load_state(saved)


def _changeable(dataset: Any) -> Iterator[IndexMap]:
    """Yield the layers whose draws reach the top of a stack, from the bottom."""
    if isinstance(dataset, ConcatDataset):
        for child in dataset.datasets:
            yield from _changeable(child)
    elif isinstance(dataset, WrapperDataset) and not isinstance(dataset, Part):
        yield from _changeable(dataset.dataset)
    if isinstance(dataset, IndexMap):
        yield dataset
