"""The loader of one dataset of sequences."""

import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np

from .._internal.rng import derive_seed
from ..data.dataset import as_dataset
from ..data.loading.loader import EpochLoader, Owner, Source
from ..data.loading.workers import prefetch
from ..data.reader import EpochReader
from .chunk import Chunk
from .cutter import Arrays, Cutter, as_chunk, idle, interleave
from .schedule import Lane, Schedule
from .sequence import Form, Sequence, measure

_SCANNED_TOGETHER = 64


class Sequences(Source):
    """A dataset of sequences, with what has been found out about them."""

    def __init__(self, stage: str, source: Any, lengths: Any) -> None:
        if getattr(source, "ndim", None) == 1:
            raise TypeError(
                f"SequenceDataModule: `{stage}` is one array, but must be a list of sequences. For one "
                "stream of "
                'tokens, give [{"input": tokens[:-1], "target": tokens[1:]}] with stream=True.'
            )
        super().__init__(stage, source)
        self.dataset = source if isinstance(source, list | tuple) else as_dataset(source)
        self.plans: dict[tuple[Any, ...], Schedule] = {}
        self.lengths: np.ndarray | None = None
        if lengths is not None:
            given = np.asarray(lengths)
            if given.shape != (len(source),) or given.dtype.kind not in "iu" or (given < 0).any():
                raise ValueError(
                    f"SequenceDataModule: `{stage}` has {len(source)} sequences, but its lengths have shape "
                    f"{given.shape} and type {given.dtype}; give one whole number of 0 or more for each."
                )
            self.lengths = given.astype(np.int64)


class ChunkLoader(EpochLoader):
    """Cuts chunks from this process's lanes, every n-th of all; its workers share those alike."""

    source: Sequences

    def __init__(
        self, module: Owner, source: Sequences, lanes: int, chunk: int, *, cut: bool, mid_chunk: bool
    ) -> None:
        super().__init__(module, source)
        self.width, self.chunk, self.cut, self.mid_chunk = lanes, chunk, cut, mid_chunk
        self._first: Sequence | None = None

    def _reader(self, epoch: int) -> Callable[[int], Any]:
        if isinstance(self.source.dataset, list | tuple):
            return self.source.dataset.__getitem__
        # Rebalanced samples are not drawn again, since that would change the length of the epoch.
        reader = EpochReader(self.source.dataset, self.seed, epoch, redraw=False)
        return lambda index: reader.sample(index, index)

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each sequence's number of steps, from one scan unless they were given."""
        if self.source.lengths is not None:
            return self.source.lengths
        read, size = self._reader(0), len(self.source.dataset)

        def scan(first: int) -> list[int]:
            return [
                measure(read(index), index) for index in range(first, min(first + _SCANNED_TOGETHER, size))
            ]

        workers = 0 if isinstance(self.source.dataset, list | tuple) else self.module.num_workers
        parts = prefetch(
            scan, range(0, size, _SCANNED_TOGETHER), num_workers=workers, describe="sequences from {}".format
        )
        self.source.lengths = np.array([length for part in parts for length in part], np.int64)
        return self.source.lengths

    @cached_property
    def _kind(self) -> tuple[Form, bool]:
        """The fields of the first sequence, and whether it is labelled. It is kept for the first epoch."""
        if not self.lengths.any():
            raise ValueError(
                f"SequenceDataModule: `{self.source.stage}` has no steps at all; check or omit it."
            )
        index = int(np.argmax(self.lengths > 0))
        self._first = Sequence(self._reader(0)(index), index)
        return self._first.form(), bool(self._first.label)

    @property
    def schedule(self) -> Schedule:
        """The plan for the present number of processes and the present network."""
        cut, labelled = self.cut, self._kind[1]
        key = (self.width * self.shard.world, self.chunk, self.mid_chunk, cut)
        if key not in self.source.plans:
            if cut and labelled:
                raise ValueError(
                    "SequenceDataModule: labelled sequences cannot be cut across lanes; leave out `stream`."
                )
            plan = Schedule(
                self.lengths, *key[:2], mid_chunk=key[2], labelled=labelled and self.training, cut=cut
            )
            self.source.plans = {key: plan}
        return self.source.plans[key]

    @property
    def sequences(self) -> int:
        """How many there are, empty ones included."""
        return len(self.source.dataset)

    def _own_chunks(self) -> int:
        chunks, rank = self.schedule.chunks, self.shard.rank
        return int(chunks[rank]) if rank < len(chunks) else 0

    def __len__(self) -> int:
        # Evaluation needs no equal counts, only one batch on every process.
        return int(self.schedule.chunks[0]) if self.training else max(self._own_chunks(), 1)

    def is_filler(self, batch_idx: int) -> bool:
        return batch_idx >= self._own_chunks()

    def layout(self) -> dict[str, Any]:
        return {
            "data size": len(self.lengths),
            "total length": int(self.lengths.sum()),
            "checksum of the lengths": zlib.crc32(self.lengths.astype("<i8").tobytes()),
            "total lanes": self.width * self.shard.world,
            "chunk": self.chunk,
            "stream": self.cut,
            "refill": "step" if self.mid_chunk else "chunk",
        }

    def lanes(self, epoch: int) -> list[Lane]:
        """Return this process's lanes in an epoch."""
        rank, world = self.shard
        seed = derive_seed(self.seed, epoch, "order") if self.shuffle else None
        return self.schedule.epoch(range(rank, self.width * world, world), seed)

    def batches(self, epoch: int, start: int) -> Generator[Chunk, None, None]:
        lanes, lengths, form, read = self.lanes(epoch), self.lengths, self._kind[0], self._reader(epoch)
        kept = {self._first.index: self._first} if self._first is not None and epoch == 0 else {}
        self._first = None

        def load(index: int) -> Sequence:
            sequence = kept.pop(index, None) or Sequence(read(index), index)
            sequence.check(form, lengths[index])
            return sequence

        # DataLoader hands tasks to its workers in turn, so each cutter stays in one, with what it holds.
        workers, own = min(self.module.num_workers, len(lanes)), self._own_chunks()
        count = max(workers, 1)
        cutters = [Cutter(lanes[number::count], self.chunk, form, load) for number in range(count)]

        def cut(task: int) -> Arrays:
            return cutters[task % count].cut(task // count)

        tasks = range(start * count, own * count)
        parts = prefetch(cut, tasks, num_workers=workers, describe=lambda task: f"chunk {task // count}")
        with closing(parts):
            for _ in range(start, own):
                yield as_chunk(interleave([next(parts) for _ in cutters]))
        for _ in range(max(start, own), len(self)):
            yield as_chunk(idle(form, 1, 1))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_first": None}


SequenceFeed = ChunkLoader
