"""Wrappers that draw their samples from a dataset."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from torch.utils.data import Sampler

from ..._internal.rng import default_seed, derive_seed, fresh_seed, seeded
from ..dataset import Dataset, as_dataset
from ..indices import Indices, check_count, check_indices, index_type, permutation, stable_generator
from ..progress import progress
from ..sources.adapted import AdaptedDataset
from .base import IndexMap, Subset


class Drawn(IndexMap):
    """A wrapper whose table is one draw, which stands until `resample` draws again."""

    def __init__(self, dataset: Any, size: int | None, seed: int | None) -> None:
        super().__init__(dataset)
        self.seed = default_seed() if seed is None else seed
        self._given_seed = seed
        self._wanted = None if size is None else check_count(type(self).__name__, "size", size)
        self._round = 0

    def resample(self, seed: int | None = None) -> None:
        """Draw again: the next draw of this dataset's seed, or the first of a new one."""
        self._follow()
        self.seed, self._round = (self.seed, self._round + 1) if seed is None else (seed, 0)
        self._redraw()

    def _build(self) -> None:
        self._redraw()

    def _redraw(self) -> None:
        available = self._below.size()
        count = available if self._wanted is None else self._wanted
        if count and not available:
            raise ValueError(f"{type(self).__name__}: cannot draw {count} samples from an empty dataset.")
        table = self._draw(count, available, derive_seed(self.seed, self._round)) if count else np.empty(0)
        self._table = table.astype(index_type(available), copy=False)

    def _draw(self, count: int, available: int, seed: int) -> np.ndarray:
        raise NotImplementedError

    def _redrawn(self, below: Callable[[Dataset], Dataset], seed: int) -> Self:
        """Return a copy with an epoch's own draw."""
        clone = self._rewrap(below)
        # The global seed may differ when a run resumes; only the run's own is in its checkpoint.
        own = 0 if self._given_seed is None else self.seed
        clone.resample(derive_seed(seed, own, self._round, self._height))
        return clone

    def _state(self) -> dict[str, Any]:
        # A seed that the program gives is the program's to change.
        return {"seed": None if self.seed == self._given_seed else int(self.seed), "round": self._round}

    def _load_state(self, state: dict[str, Any]) -> None:
        self._follow()
        seed = state["seed"] if state["seed"] is not None else self._given_seed
        if (wanted := (self.seed if seed is None else seed, state["round"])) != (self.seed, self._round):
            self.seed, self._round = wanted
            self._redraw()


class ShuffleDataset(Drawn):
    """The samples in a random order, which is fixed until `resample()` draws again.

    A draw that leaves samples out, by `size` or by `replacement`, is made anew for each training epoch of a
    data module. For a subset that stays, use `split`.

    Args:
        dataset: Any map-style dataset.
        size: How many samples to draw; by default, as many as there are.
        replacement: Whether a sample may be drawn more than once. Only then may `size` exceed the dataset.
        seed: Fixes the draw. By default it is the seed of `seed_everything`, or 0, so that every process
            and every later run splits a shuffled dataset alike. A draw with replacement, which is never
            split, takes its default from torch's global generator.

    Example:
        >>> list(tnl.TableDataset([0, 1, 2, 3, 4, 5, 6, 7]).shuffle(seed=0))
        [1, 7, 0, 3, 4, 5, 6, 2]
    """

    _in_random_order = True

    def __init__(
        self, dataset: Any, size: int | None = None, replacement: bool = False, *, seed: int | None = None
    ) -> None:
        super().__init__(dataset, size, seed)
        self.seed = fresh_seed() if seed is None and replacement else self.seed
        self.replacement = replacement
        self._build()

    def for_epoch(self, seed: int) -> Self:
        if self.replacement or self.size() < self._below.size():
            return self._redrawn(lambda below: below.for_epoch(seed), seed)
        return super().for_epoch(seed)

    def _draw(self, count: int, available: int, seed: int) -> np.ndarray:
        if self.replacement:
            return stable_generator(seed).randint(available, size=count, dtype=index_type(available))
        if count > available:
            raise ValueError(
                f"ShuffleDataset: cannot draw {count} samples from {available}; lower `size` or pass "
                "`replacement=True`."
            )
        order = permutation(available, seed)
        return order if count == available else order[:count].copy()

    def _repr_details(self) -> Sequence[str]:
        return [f"seed={self.seed}", *["with replacement"] * self.replacement]


class ResampleDataset(Drawn):
    """Sample i is `dataset[sampler(dataset, i)]`.

    The sampler is asked for all indices at once: now, at `resample()`, and for each training epoch of a
    data module. The global generators are seeded while it runs.

    Args:
        dataset: Any map-style dataset.
        sampler: A function of the dataset and the index, a sequence of indices, or a torch `Sampler`.
        size: The number of samples; by default, that of the dataset, the sequence or the `Sampler`.
        seed: Fixes a random sampler's draws. By default it is the seed of `seed_everything`, or 0.

    Example:
        >>> list(tnl.TableDataset(["a", "b", "c"]).sample(lambda dataset, i: i // 2, size=5))
        ['a', 'a', 'b', 'b', 'c']
    """

    def __init__(
        self, dataset: Any, sampler: Any, size: int | None = None, *, seed: int | None = None
    ) -> None:
        dataset = as_dataset(dataset)
        if not callable(sampler):
            size = len(sampler) if size is None else size
            if size > len(sampler):
                raise ValueError(f"ResampleDataset: `size` is {size}, but there are {len(sampler)} indices.")
        super().__init__(dataset, size, seed)
        fixed = not callable(sampler) and not isinstance(sampler, Sampler)
        self.sampler: Any = None if fixed else sampler
        self._given = check_indices(sampler[:size], dataset).copy() if fixed and size else None
        self._build()

    def _wrap(self, dataset: Dataset) -> None:
        super()._wrap(dataset)
        self._in_random_order = False  # The sampler chooses the order, and may have sorted the samples.

    def _draw(self, count: int, available: int, seed: int) -> np.ndarray:
        if self.sampler is None:
            assert self._given is not None
            self._given = check_indices(self._given, self._below).astype(index_type(available), copy=False)
            return self._given
        seen = self._below.dataset if isinstance(self._below, AdaptedDataset) else self._below
        with seeded(seed):
            if callable(self.sampler):
                drawn = [self.sampler(seen, index) for index in progress(range(count), "Resampling")]
            else:
                drawn = list(itertools.islice(self.sampler, count))
        try:
            table = np.array([index.item() if hasattr(index, "item") else index for index in drawn])
            return check_indices(table, self._below)
        except (IndexError, TypeError) as error:
            raise type(error)(f"ResampleDataset: the sampler gave a bad index. {error}") from None

    def for_epoch(self, seed: int) -> Self:
        return self._redrawn(lambda below: below.for_epoch(seed), seed)


class TorchSubset(Subset):
    """torch's `Subset`, as `random_split` makes it: one part of a split whose other parts are not known."""

    def __init__(self, dataset: Any, indices: Indices) -> None:
        dataset = as_dataset(dataset)
        members = check_indices(indices, dataset) if len(indices) else np.empty(0)
        super().__init__(dataset, members.astype(index_type(len(dataset))))

    def _wrap(self, dataset: Dataset) -> None:
        super()._wrap(dataset)
        self._switches, self._in_random_order = (), False
