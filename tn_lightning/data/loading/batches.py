"""The loader of a map-style dataset."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ..._internal.pickling import sends_closures
from ..._internal.rng import derive_seed, seeded
from ..dataset import Dataset, as_dataset
from ..indices import permutation
from .epoch import Batches, Epoch, Shard
from .loader import EpochLoader, Owner
from .source import Source
from .workers import Workers


@sends_closures
@dataclass
class Batching:
    """How samples become batches, as DataModule's arguments say.

    Attributes:
        size: The samples in one process's batch, or None if each sample is a batch already.
        collate_fn: Joins a list of samples, in place of the default.
        drop_last: Whether to leave out a last step that is not full.
    """

    size: int | None
    collate_fn: Callable[[list[Any]], Any] | None
    drop_last: bool

    def stride(self, world: int) -> int:
        """Return the number of samples that so many processes take in one step."""
        return (self.size or 1) * world

    def steps(self, samples: int, world: int) -> int:
        """Return the number of steps in which so many processes get through so many samples."""
        full, rest = divmod(samples, self.stride(world))
        return full + (rest > 0 and not self.drop_last)

    def span(self, step: int, samples: int, shard: Shard) -> range:
        """Return a process's positions in the epoch's order. The last step may leave it none."""
        stride = self.stride(shard.world)
        positions = range(step * stride, min((step + 1) * stride, samples))
        return positions[shard.share(len(positions))]


class Samples(Source):
    """A map-style dataset."""

    dataset: Dataset

    def __init__(self, stage: str, given: Any) -> None:
        dataset = as_dataset(given)
        super().__init__(stage, given, dataset, len(dataset))
        if self.size == 0:
            raise ValueError(f"DataModule: `{stage}` has no samples; check its split and filter, or omit it.")
        self._placed: dict[torch.device, Dataset] = {}

    def on(self, device: torch.device) -> Dataset:
        """Return the dataset with its tensors on a device."""
        if device not in self._placed:
            with torch.inference_mode(False):
                self._placed = {device: self.dataset.to(device)}
        return self._placed[device]


class BatchLoader(EpochLoader):
    """Cuts an epoch's order into steps, and each step into one run of samples for each process."""

    source: Samples

    def __init__(self, module: Owner, source: Samples, batching: Batching, on_device: bool) -> None:
        super().__init__(module, source)
        if batching.size is None and not source.dataset.batched:
            raise ValueError(f"DataModule: `{source.stage}` is not batched; pass batch_size.")
        self.batching, self.on_device = batching, on_device

    def __len__(self) -> int:
        size, world = len(self.source.dataset), self.shard.world
        if not (steps := self.batching.steps(size, world)):
            raise ValueError(
                f"DataModule: drop_last leaves nothing of {size} samples, where a step takes "
                f"{self.batching.stride(world)}; lower batch_size."
            )
        # Evaluation needs no equal counts, only one batch on every process.
        return steps - (not self.training and steps > 1 and self.is_filler(steps - 1))

    def is_filler(self, batch_idx: int) -> bool:
        return not self.batching.span(batch_idx, len(self.source.dataset), self.shard)

    def layout(self) -> dict[str, Any]:
        return {
            "data size": len(self.source.dataset),
            "total batch size": self.batching.stride(self.shard.world),
        }

    @cached_property
    def workers(self) -> Workers[Epoch, Any]:
        """They get the dataset but not the loader, which would bring the Trainer along."""
        trainer = self.module.trainer
        dataset = (
            self.source.on(trainer.strategy.root_device)
            if self.on_device and trainer
            else self.source.dataset
        )
        return self.new_workers(partial(_reading, dataset, self.batching), self.module.num_workers)

    def batches(self, epoch: Epoch, start: int, main: bool) -> Batches:
        size, steps = len(self.source.dataset), range(start, len(self))

        def describe(step: int) -> str:
            indices = _order(epoch, size)[self.batching.span(step, size, epoch.shard)]
            return f"the indices {np.array2string(indices, threshold=32, separator=', ')}"

        loaded = self.workers.run(epoch, steps, seed=epoch.worker_seed(), describe=describe)
        return self._with_indices(loaded, size) if self.source.stage == "predict" else loaded

    def _with_indices(self, loaded: Batches, size: int) -> Batches:
        with closing(loaded):
            for step, batch in enumerate(loaded):
                self.note_indices(step, list(self.batching.span(step, size, self.shard)))
                yield batch


def _order(epoch: Epoch, size: int) -> np.ndarray:
    return permutation(size, epoch.order_seed()) if epoch.shuffle else np.arange(size)


def _reading(dataset: Dataset, batching: Batching, epoch: Epoch) -> Callable[[int], Any]:
    """Return the function that loads a process's batch of a step."""
    reader = epoch.reader(dataset)
    size, shard, collate_fn = len(reader), epoch.shard, batching.collate_fn
    order, stride, each = _order(epoch, size), batching.stride(shard.world), batching.stride(1)

    def load(step: int) -> Any:
        first = step * stride + shard.rank * each
        stop = first + each
        if (step + 1) * stride > size:  # The last step is not full. A filler repeats the last sample.
            span = batching.span(step, size, shard) or range(size - 1, size)
            first, stop = span.start, span.stop
        if batching.size is None:
            return reader.sample(int(order[first]), first, lazy=False)
        if collate_fn is None:
            return reader.batch(order[first:stop], first)
        samples = reader.samples(order[first:stop], first)
        with seeded(derive_seed(epoch.seed, epoch.number, "collate", first)):
            return collate_fn(samples)

    return load
