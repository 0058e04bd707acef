"""Which sequences come in which lane in each epoch, so that all epochs have the same number of chunks.

Lightning reads a loader's length once. So that length is the most that any of a few trial epochs needs,
with room for the longest sequence. A shorter epoch is spread out over it; a rare longer one is drawn again.
"""

import itertools
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._internal.rng import derive_seed
from ...data.loading.epoch import Epoch
from .schedule import Lane, Schedule
from .sequence import Load, Sequence
from .source import Draw, SequenceSource

_TRIALS = 8
_MOST_DRAWS = 100

# Its multiples, less their whole parts, spread most evenly between 0 and 1.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Settings:
    """SequenceDataModule's arguments for one stage, and what follows from the network; see `Schedule`."""

    lanes: int
    chunk: int
    mid_chunk: bool
    cut: bool
    warmup: int
    align_labels: bool


class EpochLanes(NamedTuple):
    """One process's epoch.

    Attributes:
        lanes: Its lanes that have data.
        chunks: The number of chunks in which any of those has data.
        load: Returns the checked sequences at some indices.
    """

    lanes: list[Lane]
    chunks: int
    load: Load


class LaneSampler:
    """Makes each epoch's schedule. It is the same one, reordered, unless sequences are drawn or cut anew.

    Args:
        source: The sequences.
        settings: With the lanes of one process.
        first: The first epoch.

    Attributes:
        chunks: The number of chunks in every epoch.
        form: That of the fields in a chunk.
        schedule: That of the dataset as it was given.
    """

    def __init__(self, source: SequenceSource, settings: Settings, first: Epoch) -> None:
        self._source, self._settings, self._world = source, settings, first.shard.world
        self._undrawn = first._replace(redraw=False)
        self._draw = source.draw(self._undrawn)
        self._lengths = source.lengths(self._draw)
        self._first = source.first(self._draw, self._lengths)
        self._unused = {self._first.index: self._first}  # The first epoch need not read it again.
        self.form = self._first.form()
        if settings.cut and self._first.label:
            raise ValueError(
                "SequenceDataModule: labelled sequences cannot be cut across lanes; leave out `stream`."
            )
        self.schedule = self._schedule(self._lengths, settings, None)
        # No trial depends on the run's seed, which a resume may bring only after the length has been read.
        trials = [first._replace(seed=0, number=number) for number in range(_TRIALS * first.redraw)]
        tried = itertools.chain([(self.schedule, self._draw, self._lengths)], map(self._drawn, trials))
        largest, _, lengths = max(tried, key=lambda each: each[0].chunks[0])
        self.chunks = int(largest.chunks[0])
        if (longest := source.longest(first)) > lengths.max():  # Leave room for it, or it would never come.
            with_it = self._schedule(np.append(lengths, longest), settings, None)
            self.chunks = max(self.chunks, int(with_it.chunks[0]))
        self._latest: tuple[Epoch, EpochLanes] | None = None

    def layout(self) -> dict[str, int]:
        """Return what stands for the sequences in a checkpoint."""
        return {
            "data size": len(self._lengths),
            "total length": int(self._lengths.sum()),
            "checksum of the lengths": zlib.crc32(self._lengths.astype("<i8").tobytes()),
        }

    def lay_out(self, epoch: Epoch) -> EpochLanes:
        """Return this process's lanes in an epoch. The latest are kept."""
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._lay_out(epoch)
        return self._latest[1]

    def _lay_out(self, epoch: Epoch) -> EpochLanes:
        if epoch.format == 1:  # It had one draw, fixed cuts, and sequences that start with a chunk.
            settings = replace(self._settings, warmup=0, align_labels=False)
            schedule = self._schedule(self._lengths, settings, None)
            draw, lengths, spare = self._source.draw(epoch._replace(redraw=False)), self._lengths, 0
        else:
            schedule, draw, lengths = self._fitting(epoch)
            spare = self.chunks - int(schedule.chunks[0]) if self._source.stage == "train" else 0
        rank, world = epoch.shard
        own = range(rank, self._settings.lanes * world, world)
        lanes = schedule.epoch(own, epoch.order_seed() if epoch.shuffle else None, spare)
        as_given = np.array_equal(draw.origins, self._draw.origins)
        unused = self._unused if as_given and epoch._replace(redraw=False) == self._undrawn else {}

        def load(indices: list[int]) -> list[Sequence]:
            wanted = [index for index in indices if index not in unused]
            found = [unused.pop(index) for index in indices if index in unused]
            found += map(Sequence, draw.read(wanted), wanted) if wanted else ()
            for sequence in found:
                sequence.check(self._first, self.form, lengths.item(sequence.index))
            return found

        return EpochLanes(lanes, int(schedule.chunks[rank]) + spare if lanes else 0, load)

    def _fitting(self, epoch: Epoch) -> tuple[Schedule, Draw, np.ndarray]:
        for attempt in range(_MOST_DRAWS):
            again = epoch._replace(seed=derive_seed(epoch.seed, attempt), number=epoch.number + attempt)
            if (drawn := self._drawn(again if attempt else epoch))[0].chunks[0] <= self.chunks:
                return drawn
        raise ValueError(
            f"SequenceDataModule: `{self._source.stage}` now has other sequences, which do not fit into the "
            f"{self.chunks} chunks of an epoch. Set `{self._source.stage}` to a new dataset, and give the "
            "Trainer reload_dataloaders_every_n_epochs=1."
        )

    def _drawn(self, epoch: Epoch) -> tuple[Schedule, Draw, np.ndarray]:
        draw, known = self._source.draw(epoch), self._draw.origins
        phase = epoch.number * _GOLDEN_RATIO % 1 if self._settings.cut and epoch.shuffle else None
        in_order = np.array_equal(draw.origins, known)
        lengths = self._lengths if in_order else self._source.lengths(draw)
        if not in_order and not np.array_equal(np.sort(lengths), np.sort(self._lengths)):
            return self._schedule(lengths, self._settings, phase), draw, lengths
        schedule = self.schedule if phase is None else self._schedule(self._lengths, self._settings, phase)
        return schedule if in_order else schedule.renumbered(self._lengths, lengths), draw, lengths

    def _schedule(self, lengths: np.ndarray, settings: Settings, phase: float | None) -> Schedule:
        return Schedule(
            lengths,
            settings.lanes * self._world,
            settings.chunk,
            mid_chunk=settings.mid_chunk,
            labelled=bool(self._first.label)
            and self._source.stage == "train"
            and (settings.mid_chunk or settings.align_labels),
            cut=settings.cut,
            warmup=settings.warmup,
            phase=phase,
        )
