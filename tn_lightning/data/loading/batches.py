"""The loader of a map-style dataset."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from ..._internal.rng import derive_seed
from ..dataset import Dataset, as_dataset
from ..indices import permutation
from ..reader import EpochReader
from .loader import EpochLoader, Owner, Source
from .workers import prefetch


class Samples(Source):
    """A map-style dataset."""

    def __init__(self, stage: str, given: Any) -> None:
        super().__init__(stage, given)
        self.dataset = as_dataset(given)
        if len(self.dataset) == 0:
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

    def __init__(self, module: Owner, source: Samples, batch_size: int | None, on_device: bool) -> None:
        super().__init__(module, source)
        if batch_size is None and not source.dataset.batched:
            raise ValueError(f"DataModule: `{source.stage}` is not batched; pass batch_size.")
        self.batch_size = 1 if source.dataset.batched else batch_size or 1
        self.on_device = on_device

    def _step_size(self) -> int:
        return self.batch_size * self.shard.world

    def _span(self, step: int, size: int) -> range:
        """Return this process's places in a step. The last step may leave it none."""
        places = range(size)[step * self._step_size() :][: self._step_size()]
        return places[self.shard.share(len(places))]

    def __len__(self) -> int:
        steps = -(-len(self.source.dataset) // self._step_size())
        # Evaluation needs no equal counts, only one batch on every process.
        return steps - (not self.training and steps > 1 and self.is_filler(steps - 1))

    def is_filler(self, batch_idx: int) -> bool:
        return not self._span(batch_idx, len(self.source.dataset))

    def layout(self) -> dict[str, Any]:
        return {"data size": len(self.source.dataset), "total batch size": self._step_size()}

    def _dataset(self) -> Dataset:
        trainer = self.module.trainer
        return (
            self.source.on(trainer.strategy.root_device)
            if self.on_device and trainer
            else self.source.dataset
        )

    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        reader = EpochReader(self._dataset(), self.seed, epoch, redraw=self.training)
        size, batched, steps = len(reader), self.source.dataset.batched, len(self)
        order = permutation(size, derive_seed(self.seed, epoch, "order")) if self.shuffle else np.arange(size)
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
