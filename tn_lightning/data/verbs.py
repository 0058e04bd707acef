"""The chaining verbs of Dataset. Each builds the class of the same name, where it is documented in full."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset as TorchDataset

from .. import data  # The wrappers derive from Dataset, so they are looked up when a verb is called.

if TYPE_CHECKING:
    from .collate import Merge
    from .wrappers.batch import Perm, Policy
    from .wrappers.scan import Order


class Verbs:
    """Methods that wrap a dataset in one more layer, and leave it unchanged."""

    def shuffle(
        self, seed: int | None = None, *, size: int | None = None, replacement: bool = False
    ) -> data.ShuffleDataset:
        """Put the samples, or `size` of them, in a random order. See `ShuffleDataset`."""
        return data.ShuffleDataset(self, size, replacement, seed=seed)

    def split(
        self, partitions: Mapping[str, float], *, groups: Any = None, order: Order | None = None
    ) -> data.SplitDataset:
        """Cut the dataset into named parts, by counts or fractions. See `SplitDataset`."""
        return data.SplitDataset(self, partitions, groups=groups, order=order)

    def split_time(self, partitions: Mapping[str, float], warmup: int = 0) -> dict[str, data.PeriodDataset]:
        """Cut each series into named periods, with `warmup` unscored steps in front. See `PeriodDataset`."""
        return {name: data.PeriodDataset(self, partitions, name, warmup=warmup) for name in partitions}

    def transform(
        self,
        fn: Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]],
        key: Any = None,
        *,
        batched: bool = False,
        random: bool = False,
    ) -> data.TransformDataset:
        """Apply a function to each sample, or to its field `key`. See `TransformDataset`."""
        return data.TransformDataset(self, fn, key, batched=batched, random=random)

    def filter(
        self, fn: Callable[[Any], Any], key: Any = None, *, batched: bool = False
    ) -> data.FilterDataset:
        """Keep the samples for which `fn` is true. See `FilterDataset`."""
        return data.FilterDataset(self, fn, key, batched=batched)

    def sample(
        self, sampler: Callable[[Any, int], int] | Any, size: int | None = None, *, seed: int | None = None
    ) -> data.ResampleDataset:
        """Make sample i the one at `sampler(dataset, i)`. See `ResampleDataset`."""
        return data.ResampleDataset(self, sampler, size, seed=seed)

    def balance(
        self,
        key: Any = None,
        distribution: Any = None,
        *,
        labels: Any = None,
        weights: Any = None,
        size: int | None = None,
        order: Order | None = None,
        seed: int | None = None,
    ) -> data.BalanceDataset:
        """Draw the classes equally often, or by a distribution. See `BalanceDataset`."""
        return data.BalanceDataset(
            self, key, distribution, labels=labels, weights=weights, size=size, order=order, seed=seed
        )

    def concat(self, *others: Any, other: Any = None) -> data.ConcatDataset:
        """Put another dataset, or several, or a list of them, after this one. See `ConcatDataset`."""
        added: list[Any] = []
        for given in others if other is None else (*others, other):
            listed = isinstance(given, list | tuple) and all(isinstance(each, TorchDataset) for each in given)
            added += given if listed else [given]
        if type(self) is data.ConcatDataset:  # A chain of calls makes one layer, not one for each dataset.
            return self._followed_by(added)
        return data.ConcatDataset([self, *added])

    def batch(
        self,
        size: int,
        policy: Policy = "include-last",
        *,
        perm: Perm | None = None,
        merge: Merge | Mapping[Any, Merge] | None = None,
        filter: Callable[[Any], Any] | None = None,
    ) -> data.BatchDataset:
        """Make each sample a batch of `size` samples. See `BatchDataset`."""
        return data.BatchDataset(self, size, perm=perm, merge=merge, policy=policy, filter=filter)
