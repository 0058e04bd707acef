"""The loader of an iterator, which cannot be indexed."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch

from ..._internal.rng import derive_seed, seeded
from ..collate import collate
from .iterator import DatasetIterator
from .loader import EpochLoader, Owner, Source


class IterableLoader(EpochLoader):
    """Every process walks the whole iterator and keeps its turn's batches; a resume walks to its place."""

    def __init__(self, module: Owner, source: Source, batch_size: int | None) -> None:
        super().__init__(module, source)
        given = source.given
        if isinstance(given, Iterator):
            raise TypeError(
                f"DataModule: `{source.stage}` is a {type(given).__name__}, which is empty after one epoch; "
                "give a dataset, or an object whose `__iter__` starts again."
            )
        single = isinstance(given, torch.utils.data.IterableDataset) or (
            isinstance(given, DatasetIterator) and not given.batched
        )
        self._group = batch_size if single else None  # How many items make a batch; None if each is one.
        self._filler: int | None = None

    def is_filler(self, batch_idx: int) -> bool:
        return batch_idx == self._filler

    def layout(self) -> dict[str, Any]:
        return {"total batch size": (self._group or 1) * self.shard.world}

    def _items(self, epoch: int) -> Iterator[Any]:
        given = self.source.given
        with seeded(
            derive_seed(self.seed, epoch, "order")
        ):  # A DataLoader draws its order at the first item.
            items = given.iter_epoch(epoch, self.seed) if isinstance(given, DatasetIterator) else iter(given)
            first = list(itertools.islice(items, 1))
        return itertools.chain(first, items)

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        shard, group = self.shard, self._group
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


class SizedIterableLoader(IterableLoader):
    """An IterableLoader whose source knows its length."""

    def __len__(self) -> int:
        return -(-len(self.source.given) // ((self._group or 1) * self.shard.world))

    def layout(self) -> dict[str, Any]:
        return {"data size": len(self.source.given), **super().layout()}
