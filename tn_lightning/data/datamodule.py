"""Batches of samples for Lightning's Trainer."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .loading.batches import BatchLoader, Samples
from .loading.iterable import IterableLoader, SizedIterableLoader
from .loading.iterator import DatasetIterator
from .loading.loader import EpochLoader, Source
from .loading.module import STAGES, EpochDataModule


class DataModule(EpochDataModule):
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
        self.train, self.val, self.test, self.predict = train, val, test, predict
        for stage in STAGES:
            for source in self._sources_of(stage).values():
                self._new_loader(source)

    def _named(self, stage: str) -> Mapping[Any, Any]:
        given = getattr(self, stage)
        if stage != "train" and isinstance(given, list | tuple) and given and all(map(_is_source, given)):
            return dict(enumerate(given)) if len(given) > 1 else {"": given[0]}
        return super()._named(stage)

    def _new_source(self, stage: str, name: str, given: Any) -> Source:
        indexed = hasattr(given, "__getitem__") and not isinstance(given, torch.utils.data.IterableDataset)
        return (Samples if indexed or not isinstance(given, Iterable) else Source)(stage, given)

    def _new_loader(self, source: Source) -> EpochLoader:
        if isinstance(source, Samples):
            return BatchLoader(self, source, self.batch_size, self.on_device)
        try:
            len(source.given)
        except TypeError:
            return IterableLoader(self, source, self.batch_size)
        return SizedIterableLoader(self, source, self.batch_size)


def _is_source(item: Any) -> bool:
    loaders = torch.utils.data.Dataset | torch.utils.data.DataLoader | DatasetIterator
    # A Hugging Face dataset has no common base with these, but is no sample either.
    return isinstance(item, loaders) or (hasattr(item, "column_names") and not isinstance(item, Mapping))
