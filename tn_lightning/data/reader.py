"""A dataset as one epoch sees it."""

from typing import Any

import numpy as np

from .._internal.rng import derive_seed
from .dataset import as_dataset
from .seeding import Draws, Read
from .wrappers.base import pinned


class EpochReader:
    """Reads a dataset so that all randomness follows from the seed, the epoch and the place in the epoch.

    Reading leaves the caller's global random state as it was. Indices are trusted to be in range.

    Args:
        dataset: Any map-style dataset. It is not changed, and later changes to its wrappers are not seen.
        seed: The run's seed.
        epoch: The epoch's number.
        redraw: Draw balanced and resampled samples again for this epoch, and deal shuffled samples into new
            batches. That takes time in proportion to the samples, and changes neither the length nor the
            members of a split. Without it, index i is the user's `dataset[i]`, as evaluation needs.
    """

    def __init__(self, dataset: Any, seed: int, epoch: int, *, redraw: bool = True) -> None:
        dataset = as_dataset(dataset)
        self.dataset = dataset._for_epoch(derive_seed(seed, epoch, "members")) if redraw else pinned(dataset)
        self._seed = derive_seed(seed, epoch, "places")
        self._uses: dict[int, set[int]] = {}

    def __len__(self) -> int:
        return self.dataset.size()

    def batch(self, indices: np.ndarray, first_place: int) -> Any:
        """Give one collated batch, whose samples stand at consecutive places from `first_place`."""
        draws = Draws(self._seed, self._uses)
        read = Read(draws, np.arange(first_place, first_place + len(indices)))
        return draws.run(self.dataset._read_batch, np.asarray(indices, np.int64), read)

    def sample(self, index: int, place: int, *, lazy: bool = True) -> Any:
        """Give one uncollated sample. If `lazy`, its arrays are unread views of the source's."""
        draws = Draws(self._seed, self._uses)
        read = Read(draws, np.array([place]), lazy)
        return draws.run(self.dataset._read_samples, np.array([index]), read)[0]
