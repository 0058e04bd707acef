"""An epoch as a pure function of its arguments, and a pass over it."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from ..._internal.distributed import own_rank, world_size
from ..._internal.rng import derive_seed
from ..dataset import Dataset
from ..reader import EpochReader, load_stack_state, stack_state
from ..wrappers.base import frozen

FORMAT = 2
"""The version of a data module's part of a checkpoint, and of the way in which epochs are laid out."""

Batches = Generator[Any, None, None]


class Shard(NamedTuple):
    """One process among all that train together."""

    rank: int
    world: int

    def share(self, count: int) -> slice:
        """Return this process's run of `count` items. Runs follow one another and differ by one at most."""
        each, spare = divmod(count, self.world)
        start = self.rank * each + min(self.rank, spare)
        return slice(start, start + each + (self.rank < spare))


def shard_of(trainer: Trainer | None) -> Shard:
    """Return this process among those of a Trainer, or else of the process group."""
    return Shard(trainer.global_rank, trainer.world_size) if trainer else Shard(own_rank(), world_size())


class Epoch(NamedTuple):
    """All that decides a process's batches in one epoch. It is small enough to go to workers with each task.

    Attributes:
        number: From 0; always 0 in evaluation.
        seed: That of the stage.
        shard: The process.
        shuffle: Whether the epoch has an order of its own.
        redraw: Whether it draws rebalanced samples again.
        stack: What `resample` and `select` had done to the dataset when the epoch began.
        format: That of the release which began the epoch.
    """

    number: int
    seed: int
    shard: Shard
    shuffle: bool
    redraw: bool
    stack: list[Any]
    format: int = FORMAT

    def order_seed(self) -> int:
        """Return the seed of the epoch's order."""
        return derive_seed(self.seed, self.number, "order")

    def worker_seed(self) -> int:
        """Return the seed of this process's workers."""
        return derive_seed(self.seed, self.number, "workers", self.shard.rank)

    def reader(self, dataset: Dataset) -> EpochReader:
        """Return the dataset as this epoch sees it."""
        if stack_state(dataset) != self.stack:
            load_stack_state(dataset := frozen(dataset), self.stack)
        return EpochReader(dataset, self.seed, self.number, redraw=self.redraw)


class EpochIterator(Iterator[Any]):
    """One pass over a loader. It begins at the first `next`: Lightning calls `iter` too early."""

    def __init__(self, begin: Callable[["EpochIterator"], Batches]) -> None:
        self.epoch = self.batch = 0
        self._begin = begin
        self._batches: Batches | None = None

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._begin(self)
        batch = next(self._batches)
        self.batch += 1
        return batch

    def close(self) -> None:
        """End the pass, and its workers."""
        if self._batches is not None:
            self._batches.close()
