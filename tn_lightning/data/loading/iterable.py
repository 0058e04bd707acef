"""Feeding the Trainer from an iterator, which cannot be indexed."""

import copy
import itertools
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..._internal.rng import derive_seed, seeded
from ..collate import collate
from .iterator import DatasetIterator
from .loader import Feed
from .parallel import ParallelDatasetIterator

if TYPE_CHECKING:
    from ..datamodule import DataModule


class IterableFeed(Feed):
    """Every process walks the whole iterator and keeps its turn's batches; a resume walks to its place."""

    module: "DataModule"

    def __init__(self, module: "DataModule", stage: str, source: Any) -> None:
        super().__init__(module, stage, source)
        if isinstance(source, Iterator):
            raise TypeError(
                f"DataModule: `{stage}` is a {type(source).__name__}, which is empty after one epoch; give a "
                "dataset, or an object whose `__iter__` starts again."
            )
        self._filler: int | None = None

    @property
    def _group(self) -> int | None:
        """How many of the source's items make a batch, or None if each is one."""
        source = self.source
        single = isinstance(source, torch.utils.data.IterableDataset) or (
            isinstance(source, DatasetIterator) and hasattr(source, "dataset") and not source.dataset.batched
        )
        return self.module.batch_size if single else None

    def is_filler(self, index: int) -> bool:
        return index == self._filler

    def layout(self) -> dict[str, Any]:
        return {"total batch size": (self._group or 1) * self.module.shard.world}

    def _items(self, epoch: int) -> Iterator[Any]:
        source = self.source
        if isinstance(source, DatasetIterator):
            source = copy.copy(source)
            source.seed, source._passes = self.seed if source.seed is None else source.seed, epoch
            if isinstance(source, ParallelDatasetIterator):
                source.ordered = True  # Processes and resumes must agree on which batch is which.
        with seeded(
            derive_seed(self.seed, epoch, "order")
        ):  # A DataLoader draws its order at the first item.
            items = iter(source)
            first = list(itertools.islice(items, 1))
        return itertools.chain(first, items)

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        shard, group = self.module.shard, self._group
        items = self._items(epoch)
        self._filler = None
        for step in itertools.count():
            taken = list(itertools.islice(items, (group or 1) * shard.world))
            if not taken:
                return
            own = taken[shard.share(len(taken))]
            if not own:
                self._filler, own = step, taken[-1:]
            if step >= start:
                yield collate(own) if group else own[0]


class SizedIterableFeed(IterableFeed):
    """An IterableFeed whose source knows its length."""

    def __len__(self) -> int:
        return -(-len(self.source) // ((self._group or 1) * self.module.shard.world))

    def layout(self) -> dict[str, Any]:
        return {"data size": len(self.source), **super().layout()}
