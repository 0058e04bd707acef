"""The base of the data modules' loaders. An epoch is a pure function of seed, number and process."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from lightning.pytorch import Trainer

from ..._internal.distributed import own_rank, world_size
from ..._internal.pickling import ByValue
from ..._internal.rng import derive_seed
from ..._internal.seekable import Bookmark

Position = tuple[int, int]
"""The number of an epoch, and of a batch in it."""


class Shard(NamedTuple):
    """One process among all that train together."""

    rank: int
    world: int

    def share(self, count: int) -> slice:
        """Return this process's run of `count` items. Runs follow one another and differ by one at most."""
        each, spare = divmod(count, self.world)
        start = self.rank * each + min(self.rank, spare)
        return slice(start, start + each + (self.rank < spare))


class Closables(weakref.WeakSet[Any]):
    """Passes or loaders that may have workers. A copy in another process is empty."""

    def close(self) -> None:
        """Close those that still exist."""
        for each in list(self):
            each.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Closables, ()


class Source:
    """One dataset of a stage, with all that its successive loaders share."""

    def __init__(self, stage: str, given: Any) -> None:
        self.stage, self.given = stage, given
        self.passes = 0  # Those made without a Trainer.

    def __getstate__(self) -> object:
        return ByValue(vars(self))


class Owner(Protocol):
    """What a loader needs of its data module."""

    trainer: Trainer | None
    seed: int
    shuffle: bool
    num_workers: int
    resuming: int

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class EpochLoader(ABC):
    """Loads a dataset on one process; each pass is an epoch. Its settings are fixed when it is made."""

    def __init__(self, module: Owner, source: Source) -> None:
        self.module, self.source = module, source
        self.training = source.stage == "train"
        self.shuffle = self.training and module.shuffle
        self._sought: Position | None = None
        self._open = Closables()

    @abstractmethod
    def batches(self, epoch: int, start: int) -> Generator[Any, None, None]:
        """Yield this process's batches of an epoch from number `start` on."""

    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """Return the settings that must stay the same for a position in an epoch to keep its meaning."""

    @abstractmethod
    def is_filler(self, batch_idx: int) -> bool:
        """Return whether a batch only keeps this process in step with others, and must not be counted."""

    @property
    def seed(self) -> int:
        """The seed of this stage's order and random transforms."""
        return derive_seed(self.module.seed, self.source.stage)

    @property
    def shard(self) -> Shard:
        """This process among those that share the data."""
        trainer = self.module.trainer
        return Shard(trainer.global_rank, trainer.world_size) if trainer else Shard(own_rank(), world_size())

    def attach(self, trainer: Trainer) -> None:
        """Learn the Trainer, which a loader that was passed without its data module does not know."""
        self.module.trainer = trainer

    def bookmark(self, epoch: int, batch: int) -> Bookmark:
        """Return nothing more than the position, of which an epoch is a pure function."""
        return {}

    def seek(self, epoch: int, batch: int, bookmarks: Sequence[Bookmark]) -> None:
        """Make the next pass start with batch number `batch` of an epoch."""
        self._sought, self.module.resuming = (epoch, batch), 0

    def __iter__(self) -> Generator[Any, None, None]:
        sought, self._sought, trainer = self._sought, None, self.module.trainer
        # The Trainer opens its own pass as soon as it holds the loader, so before any hook can.
        resumes = bool(
            self.training and self.module.resuming and trainer and trainer.train_dataloader is not None
        )
        if resumes:
            self.module.resuming -= 2 if hasattr(self, "__len__") else 1
        batches = self._pass(partial(self._start, resumes) if sought is None else lambda: sought)
        self._open.add(batches)
        return batches

    def _pass(self, start: Callable[[], Position]) -> Generator[Any, None, None]:
        # Lightning calls iter() before its counters are final, but this body runs only at next().
        yield from self.batches(*start())

    def _start(self, resumes: bool) -> Position:
        trainer = self.module.trainer
        if not self.training:
            return 0, 0
        if trainer and trainer.state.fn == "fit" and trainer.state.stage:
            return trainer.current_epoch, trainer.fit_loop.batch_idx + 1 if resumes else 0
        self.source.passes += 1
        return self.source.passes - 1, 0

    def state_dict(self) -> dict[str, Any]:
        """Return the module's state, for a loader that was passed to `fit` without its module."""
        return self.module.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the module's state."""
        self.module.load_state_dict(state_dict)

    def close(self) -> None:
        """End the unfinished passes, and their workers."""
        self._open.close()
