"""Batches of samples for Lightning's Trainer."""

from collections.abc import Generator, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from .._internal.rng import derive_seed
from .dataset import Dataset, as_dataset
from .indices import permutation
from .loading.iterable import IterableFeed, SizedIterableFeed
from .loading.iterator import DatasetIterator
from .loading.loader import Feed, FeedModule
from .loading.workers import prefetch
from .reader import EpochReader


class DataModule(FeedModule):
    """Batches datasets, and owns their order, their sharing among processes and the position in an epoch.

    Order and random transforms follow from the seed, the epoch and the place in the epoch, so neither the
    number of workers or processes nor a resume changes them. Each training epoch is reshuffled and draws
    rebalanced samples again; evaluation reads the same samples in the dataset's order every time.

    Args:
        train: A map-style dataset, batched or not, or an iterator or DataLoader, which keeps its own order.
        val: The same, or several in a list or by name in a mapping.
        test: As `val`.
        predict: As `val`.
        batch_size: Samples in a batch, for each process. Data that is already batched keeps its batches.
        shuffle: Whether training takes a new order in each epoch.
        num_workers: Processes that load batches ahead.
        seed: By default the seed of `seed_everything`. It is saved in checkpoints.
        on_device: Keep in-memory datasets on the training device, and gather batches there.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        num_workers: int = 0,
        seed: int | None = None,
        on_device: bool = False,
    ) -> None:
        super().__init__(shuffle=shuffle, num_workers=num_workers, seed=seed)
        if on_device and num_workers:
            raise ValueError("DataModule: data kept on the device needs no workers; leave out num_workers.")
        self.batch_size = None if batch_size is None else self.count("batch_size", batch_size)
        self.on_device = on_device
        for stage, given in {"train": train, "val": val, "test": test, "predict": predict}.items():
            if stage != "train" and isinstance(given, list | tuple) and given and all(map(_is_source, given)):
                given = dict(enumerate(given)) if len(given) > 1 else given[0]
            self.set_feeds(stage, given, partial(self._feed, stage))

    def _feed(self, stage: str, name: str, source: Any) -> Feed:
        indexed = hasattr(source, "__getitem__") and not isinstance(source, torch.utils.data.IterableDataset)
        if indexed or not isinstance(source, Iterable):
            return _IndexedFeed(self, stage, as_dataset(source))
        try:
            len(source)  # type: ignore[arg-type]
        except TypeError:
            return IterableFeed(self, stage, source)
        return SizedIterableFeed(self, stage, source)


def _is_source(item: Any) -> bool:
    loaders = torch.utils.data.Dataset | torch.utils.data.DataLoader | DatasetIterator
    # A Hugging Face dataset has no common base with these, but is no sample either.
    return isinstance(item, loaders) or (hasattr(item, "column_names") and not isinstance(item, Mapping))


class _IndexedFeed(Feed):
    """Cuts an epoch's order into steps, and each step into one run of samples for each process."""

    module: DataModule
    source: Dataset

    def __init__(self, module: DataModule, stage: str, source: Dataset) -> None:
        super().__init__(module, stage, source)
        if module.batch_size is None and not source.batched:
            raise ValueError(f"DataModule: `{stage}` is not batched; pass batch_size.")
        if len(source) == 0:
            raise ValueError(f"DataModule: `{stage}` has no samples; check its split and filter, or omit it.")
        self._placed: tuple[torch.device, Dataset] | None = None

    def _step_size(self) -> int:
        return (1 if self.source.batched else self.module.batch_size or 1) * self.module.shard.world

    def _span(self, step: int, size: int) -> range:
        """Give this process's places in a step. The last step may leave it none."""
        places = range(size)[step * self._step_size() :][: self._step_size()]
        return places[self.module.shard.share(len(places))]

    def __len__(self) -> int:
        steps = -(-len(self.source) // self._step_size())
        # Evaluation needs no equal counts, only one batch on every process.
        return steps - (not self.training and steps > 1 and self.is_filler(steps - 1))

    def is_filler(self, index: int) -> bool:
        return not self._span(index, len(self.source))

    def layout(self) -> dict[str, Any]:
        return {"data size": len(self.source), "total batch size": self._step_size()}

    def _dataset(self) -> Dataset:
        trainer = self.module.trainer
        if not self.module.on_device or trainer is None:
            return self.source
        device = trainer.strategy.root_device
        if self._placed is None or self._placed[0] != device:
            with torch.inference_mode(False):
                self._placed = device, self.source.to(device)
        return self._placed[1]

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        reader = EpochReader(self._dataset(), self.seed, epoch, redraw=self.training)
        size, batched, steps = len(reader), self.source.batched, len(self)
        order = (
            permutation(size, derive_seed(self.seed, epoch, "order")) if self.shuffled else np.arange(size)
        )
        # Every step but the last is the first one moved along.
        head, stride = self._span(0, size), self._step_size()
        tail = self._span(steps - 1, size) or range(size - 1, size)

        def places(step: int) -> slice:
            if step < steps - 1:
                return slice(head.start + step * stride, head.stop + step * stride)
            return slice(tail.start, tail.stop)

        def load(step: int) -> Any:
            own = places(step)
            if batched:
                return reader.sample(int(order[own.start]), own.start, lazy=False)
            return reader.batch(order[own], own.start)

        def describe(step: int) -> str:
            return f"the indices {np.array2string(order[places(step)], threshold=32, separator=', ')}"

        return prefetch(load, range(start, steps), num_workers=self.module.num_workers, describe=describe)
