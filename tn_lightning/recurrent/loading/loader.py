"""The loader of one dataset of sequences."""

from collections.abc import Callable
from contextlib import closing
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ...data.loading.epoch import Batches, Epoch
from ...data.loading.loader import EpochLoader, Owner
from ...data.loading.workers import Workers
from ..chunk import Chunk
from .cutter import Arrays, Cutter, as_chunk, idle, interleave
from .lane_sampler import LaneSampler, Settings
from .schedule import Lane
from .source import SequenceSource


class ChunkLoader(EpochLoader):
    """Cuts chunks from this process's lanes, every n-th of all; its workers share those alike."""

    source: SequenceSource

    def __init__(self, module: Owner, source: SequenceSource, settings: Settings) -> None:
        super().__init__(module, source)
        self.settings, self.chunk = settings, settings.chunk
        self._cutters = max(min(module.num_workers, settings.lanes), 1)

    @property
    def sequences(self) -> int:
        """How many there are, empty ones included."""
        return self.source.size or 0

    @property
    def lane_sampler(self) -> LaneSampler:
        """The sampler for the present number of processes."""
        key = self.settings, self.shuffle, self.shard, repr(self.source.first_stack)
        if key not in self.source.lane_samplers:
            first = self.epoch(0)._replace(
                shuffle=self.shuffle, redraw=self.training, stack=self.source.first_stack
            )
            self.source.lane_samplers[key] = LaneSampler(self.source, self.settings, first)
        return self.source.lane_samplers[key]

    def _own_chunks(self) -> int:
        chunks, rank = self.lane_sampler.schedule.chunks, self.shard.rank
        return int(chunks[rank]) if rank < len(chunks) else 0

    def __len__(self) -> int:
        # Evaluation needs no equal counts, only one batch on every process.
        return self.lane_sampler.chunks if self.training else max(self._own_chunks(), 1)

    def is_filler(self, batch_idx: int) -> bool:
        first = self.source.first_filler
        return batch_idx >= (self._own_chunks() if first is None else first)

    def layout(self) -> dict[str, Any]:
        settings = self.settings
        return {
            **self.lane_sampler.layout(),
            "total lanes": settings.lanes * self.shard.world,
            "chunk": settings.chunk,
            "stream": settings.cut,
            "refill": "step" if settings.mid_chunk else "chunk",
            "warmup": settings.warmup,
            "alignment of labels": settings.align_labels,
            "number of chunks": self.lane_sampler.chunks,
        }

    def lanes(self, epoch: int) -> list[Lane]:
        """Return this process's lanes in an epoch."""
        return self.lane_sampler.lay_out(self.epoch(epoch)).lanes

    @cached_property
    def workers(self) -> Workers[Epoch, Arrays]:
        """They get the sampler but not the loader, which would bring the Trainer along."""
        start = partial(_cutting, self.lane_sampler, self.chunk, self._cutters)
        return self.new_workers(start, self._cutters if self.module.num_workers else 0)

    def batches(self, epoch: Epoch, start: int, main: bool) -> Batches:
        own, count = self.lane_sampler.lay_out(epoch).chunks, self._cutters
        if main:
            self.source.first_filler = own
        tasks = range(start * count, own * count)
        parts = self.workers.run(
            epoch, tasks, seed=epoch.worker_seed(), describe=lambda task: f"chunk {task // count}"
        )
        with closing(parts):
            for number in range(start, len(self)):
                arrays = (
                    interleave([next(parts) for _ in range(count)])
                    if number < own
                    else idle(self.lane_sampler.form, 1, 1)
                )
                chunk = self._for_training(arrays) if self.training else as_chunk(arrays)
                if self.source.stage == "predict":
                    self.note_indices(number, np.unique(chunk.sequence_id[chunk.sequence_id >= 0]).tolist())
                yield self.pinned(chunk)

    def _for_training(self, arrays: Arrays) -> Chunk:
        """Add an idle step or lane to a single position, of which batch normalization has no statistics."""
        if next(iter(arrays.values())).shape[:2] == (1, 1) and self.settings.lanes > 1:
            arrays = interleave([arrays, idle(self.lane_sampler.form, 1, 1)])
        return as_chunk(arrays, least_positions=2)


def _cutting(lane_sampler: LaneSampler, chunk: int, count: int, epoch: Epoch) -> Callable[[int], Arrays]:
    """Return the function that cuts a chunk from every `count`-th lane.

    Workers get their tasks in turn, so each cutter stays in one of them, with the sequences that it holds.
    """
    own = lane_sampler.lay_out(epoch)
    cutter = cache(lambda number: Cutter(own.lanes[number::count], chunk, lane_sampler.form, own.load))
    return lambda task: cutter(task % count).cut(task // count)
