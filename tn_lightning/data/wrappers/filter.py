"""The wrapper that keeps some of the samples."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._internal.arrays import as_array
from ..indices import index_type
from .base import Subset, frozen
from .scan import scan


class FilterDataset(Subset):
    """The samples for which a predicate is true, found in one scan when the dataset is built.

    The members then stay, whatever is reshuffled beneath.

    Args:
        dataset: Any map-style dataset.
        fn: The predicate.
        key: Pass the predicate this field alone; the others are not read where the stack allows it.
        batched: The predicate takes a batch and returns one boolean per row.

    Example:
        >>> list(tnl.TableDataset([1, 2, 3, 4]).filter(lambda number: number % 2 == 0))
        [2, 4]
    """

    def __init__(
        self, dataset: Any, fn: Callable[[Any], Any], key: Any = None, *, batched: bool = False
    ) -> None:
        if not callable(fn):
            raise TypeError(f"FilterDataset: expected a predicate; got {fn!r}.")
        super().__init__(dataset, range(0))
        self.fn, self.key, self._by_batch = fn, key, batched and not self.dataset.batched
        self._build()

    def _build(self) -> None:
        below, fn = frozen(self.dataset), self.fn
        if self._by_batch:
            found = scan(
                below, self.key, lambda batch: as_array(fn(batch)), batched=True, purpose="Filtering"
            )
            booleans = all(part.ndim == 1 and part.dtype == bool for part in found)
            if not booleans or sum(map(len, found)) != len(below):
                raise ValueError("FilterDataset: a batched predicate must give one boolean per row.")
            keep: Any = np.concatenate(found) if found else []
        else:
            keep = scan(below, self.key, lambda sample: bool(fn(sample)), batched=False, purpose="Filtering")
        self._below = below
        self._set_members(np.flatnonzero(keep).astype(index_type(len(below))))
