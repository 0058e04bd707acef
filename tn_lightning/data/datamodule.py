"""Batches of samples for Lightning's Trainer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._internal.pickling import ByValue
from .behind import is_stream
from .indices import check_count
from .loading.batches import Batching, BatchLoader, Samples
from .loading.cursor import StreamSource
from .loading.iterable import IterableLoader, SizedIterableLoader
from .loading.iterator import DatasetIterator
from .loading.loader import EpochLoader
from .loading.module import STAGES, EpochDataModule
from .loading.source import Source
from .loading.stream import Stream


class DataModule(EpochDataModule):
    """Batches datasets, and owns their order, their sharing among processes and the position in an epoch.

    Order and random transforms follow from the seed, the epoch and the position in the epoch, so neither the
    number of workers or processes nor a resume changes them. Each training epoch is reshuffled and draws
    rebalanced samples again; evaluation reads the same samples in the dataset's order every time. A subclass
    may set `self.train`, `self.val`, `self.test` and `self.predict` in `setup`.

    Args:
        train: A map-style dataset, batched or not, or an iterator or DataLoader, which keeps its own order.
        val: The same, or several in a list or by name in a mapping.
        test: As `val`.
        predict: As `val`.
        batch_size: Samples in a batch, for each process. Data that is already batched keeps its batches.
        eval_batch_size: The same for validation, test and prediction; by default `batch_size`.
        collate_fn: Makes a batch from a list of samples. By default their fields are stacked.
        drop_last: Leave out the samples of a last training step that is not full.
        shuffle: Whether training takes a new order in each epoch.
        num_workers: Processes that load a dataset's batches ahead.
        persistent_workers: Keep them from epoch to epoch.
        pin_memory: Put batches into pinned memory, if there is a CUDA device.
        seed: By default the seed of `seed_everything`. It is saved in checkpoints.
        on_device: Keep in-memory datasets on the training device, and gather batches there.
        sharded: Whether iterators give each process a share of its own. By default the processes find out.

    Example:
        >>> data = tnl.DataModule(tnl.TensorDataset(torch.arange(5)), batch_size=2, shuffle=False)
        >>> list(data.train_dataloader())
        [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int | None = None,
        eval_batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        shuffle: bool = True,
        num_workers: int = 0,
        persistent_workers: bool = False,
        pin_memory: bool = False,
        seed: int | None = None,
        on_device: bool = False,
        sharded: bool | None = None,
    ) -> None:
        super().__init__(shuffle, num_workers, persistent_workers, pin_memory, seed)
        if on_device and (num_workers or pin_memory):
            raise ValueError(
                "DataModule: data kept on the device needs no workers or pinned memory; leave out "
                "num_workers and pin_memory."
            )
        self.batch_size, self.eval_batch_size = (
            None if size is None else check_count(type(self).__name__, name, size, least=1)
            for name, size in (("batch_size", batch_size), ("eval_batch_size", eval_batch_size))
        )
        self.collate_fn, self.drop_last = collate_fn, drop_last
        self.on_device, self.sharded = on_device, sharded
        self.train, self.val, self.test, self.predict = train, val, test, predict
        for source in self._all_sources(*STAGES):
            if isinstance(source, Samples):
                self._new_loader(source)  # Mistakes show now.

    def _named(self, stage: str) -> Mapping[Any, Any]:
        given = getattr(self, stage)
        if stage != "train" and isinstance(given, list | tuple) and given and all(map(_is_dataset, given)):
            return dict(enumerate(given)) if len(given) > 1 else {"": given[0]}
        return super()._named(stage)

    def _new_source(self, stage: str, name: str, given: Any) -> Source:
        if not is_stream(given):
            return Samples(stage, given)
        # Stages that read the same object must take turns with it.
        known = (
            each for sources in self._sources.values() for each in sources.values() if each.given is given
        )
        return StreamSource(stage, getattr(next(known, None), "stream", None) or Stream(given))

    def _new_loader(self, source: Samples | StreamSource) -> EpochLoader:
        training = source.stage == "train"
        batched = (source.dataset if isinstance(source, Samples) else source.stream).batched
        size = None if batched else self.batch_size if training else self.eval_batch_size or self.batch_size
        if training and size is None and (self.collate_fn or self.drop_last):
            raise ValueError(
                "DataModule: collate_fn and drop_last are for the batches that it makes itself; give `train` "
                "as single samples, with batch_size."
            )
        batching = Batching(size, self.collate_fn, self.drop_last and training)
        if isinstance(source, Samples):
            return BatchLoader(self, source, batching, self.on_device)
        kind = IterableLoader if source.stream.size() is None else SizedIterableLoader
        return kind(self, source, batching, self.sharded)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "collate_fn": ByValue(self.collate_fn)}


def _is_dataset(item: Any) -> bool:
    loaders = torch.utils.data.Dataset | torch.utils.data.DataLoader | DatasetIterator
    # A Hugging Face dataset has no common base with these, but is no sample either.
    return isinstance(item, loaders) or (hasattr(item, "column_names") and not isinstance(item, Mapping))
