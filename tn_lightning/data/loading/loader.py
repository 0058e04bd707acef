"""The base of the data modules' loaders: where a pass starts, and how it is found again after a resume."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer

from ..._internal import lightning
from ..._internal.rng import derive_seed
from ..._internal.seekable import Bookmark
from ..._internal.splits import Fingerprint
from .epoch import FORMAT, Batches, Epoch, EpochIterator, Shard, shard_of
from .pool import pinned
from .position import Position, Resume, check_layout
from .source import ClosingSet, Source
from .workers import Workers


class Owner(Protocol):
    """What a loader needs of its data module; EpochDataModule documents it."""

    trainer: Trainer | None
    shuffle: bool
    num_workers: int
    pin_memory: bool
    persistent_workers: bool
    resumed_from: Resume | None

    @property
    def seed(self) -> int: ...

    def restore_seed(self, seed: int) -> None: ...

    def compare_processes(self, *more: Source) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class EpochLoader(ABC):
    """Loads a dataset on one process; each pass is an epoch. Its settings are fixed when it is made."""

    def __init__(self, module: Owner, source: Source) -> None:
        self.module, self.source = module, source
        self.training = source.stage == "train"
        self.shuffle = self.training and module.shuffle
        self.batch_sampler: Any = None
        self._sought: Position | None = None
        self._open, self._workers = ClosingSet(), ClosingSet()

    @abstractmethod
    def batches(self, epoch: Epoch, start: int, main: bool) -> Batches:
        """Yield this process's batches from number `start` on. `main` is true if training follows them."""

    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """Return the settings that must stay the same for a position in an epoch to keep its meaning."""

    def is_filler(self, batch_idx: int) -> bool:
        """Return whether a batch only keeps this process in step with others, and must not be counted."""
        return self.source.first_filler is not None and batch_idx >= self.source.first_filler

    def new_workers(self, start: Callable[[Epoch], Callable[[int], Any]], count: int) -> Workers[Epoch, Any]:
        """Return workers that end with this loader's `close`."""
        workers = Workers(
            start, count, persistent=self.module.persistent_workers, pin_memory=self.module.pin_memory
        )
        self._workers.add(workers)
        return workers

    def pinned(self, batch: Any) -> Any:
        """Return a batch that was put together in this process, in pinned memory if that was asked for."""
        return pinned(batch) if self.module.pin_memory and torch.cuda.is_available() else batch

    def note_indices(self, batch_idx: int, indices: list[int]) -> None:
        """Tell prediction writers which samples the latest batch has."""
        self.batch_sampler = lightning.batch_sampler_showing(batch_idx, indices)

    def split_fingerprints(self) -> list[Fingerprint]:
        """Return a fingerprint of each split behind the data."""
        return self.source.fingerprints

    @property
    def shard(self) -> Shard:
        """This process among those that share the data."""
        return shard_of(self.module.trainer)

    @property
    def running_trainer(self) -> Trainer | None:
        """The Trainer, while it is at work."""
        trainer = self.module.trainer
        return trainer if trainer and trainer.state.stage else None

    def epoch(self, number: int) -> Epoch:
        """Describe an epoch that begins now."""
        trainer, seed = self.running_trainer, derive_seed(self.module.seed, self.source.stage)
        varies = self.training and not (trainer and trainer.overfit_batches)  # type: ignore[attr-defined]
        return Epoch(number, seed, self.shard, self.shuffle and varies, varies, self.source.stack())

    def attach(self, trainer: Trainer) -> None:
        """Learn the Trainer, which a loader that was passed without its data module does not know."""
        self.module.trainer, self.source.attached = trainer, True
        self.module.compare_processes(self.source)

    def synchronize(self) -> None:  # noqa: B027
        """Settle what more the processes must agree on. All call this together, once for a dataset."""

    def __iter__(self) -> EpochIterator:
        resume, trainer, sought = self.module.resumed_from, self.running_trainer, self._sought
        self._sought = None
        # The Trainer opens its own pass as soon as it holds a loader, so before any hook can open one.
        resumes = self.training and (trainer is None or trainer.train_dataloader is not None)
        if resumes and resume and not resume.opened:
            opened = self._open_resumed(resume)
        else:
            opened = EpochIterator(lambda iterator: self._begin(iterator, sought))
        if sought and sought[1]:
            self._follow(opened, *sought)
        self._open.add(opened)
        return opened

    def _open_resumed(self, resume: Resume) -> EpochIterator:
        """Open the pass that goes on from a checkpoint, for a LightningModule that does not `seek`."""
        resume.opened = True
        self._restore(resume.bookmarks)
        # Lightning may end an epoch and open a new pass first.
        if resume.position and resume.position[1] == 0:
            self.go_to(*resume.position, resume.bookmarks)

        def begin(iterator: EpochIterator) -> Batches:
            position = resume.start(self.running_trainer, isinstance(self, Sized))
            self.go_to(*position, resume.bookmarks)
            return self._begin(iterator, position)

        return EpochIterator(begin)

    def _begin(self, iterator: EpochIterator, sought: Position | None) -> Batches:
        source, trainer = self.source, self.running_trainer
        if trainer and source.resized():
            raise ValueError(
                f"`{source.stage}` no longer has {source.size} samples, but the Trainer has counted its "
                "batches already; give the Trainer reload_dataloaders_every_n_epochs=1, and resize the data "
                "in `on_end_epoch`."
            )
        if not self.training:
            return self.batches(self.epoch(0), 0, main=False)
        number, start = sought or (trainer.current_epoch if trainer else source.passes, 0)
        if not trainer:
            source.passes = number + 1
        epoch = source.begun[0] if start and source.begun else self.epoch(number)
        # A second pass over the epoch in progress is a user's, in a hook.
        if main := bool(sought) or all(other.epoch != number for other in source.main_pass):
            self._follow(iterator, number, start)
            source.begun = epoch, self._layout()
            if resume := self.module.resumed_from:
                resume.outdated = resume.opened
        return self.batches(epoch, start, main)

    def _follow(self, iterator: EpochIterator, epoch: int, start: int) -> None:
        iterator.epoch, iterator.batch = epoch, start
        self.source.main_pass = ClosingSet([iterator])

    def _layout(self) -> dict[str, Any]:
        return {"seed": self.module.seed, "shuffle": self.shuffle, **self.layout()}

    def position(self) -> Position:
        """Return the numbers of the epoch and of the batch with which training goes on."""
        if trainer := self.module.trainer:
            return lightning.position(trainer, self.source.begun[0].number if self.source.begun else None)
        for iterator in self.source.main_pass:
            if isinstance(self, Sized) and iterator.batch < len(self):
                return iterator.epoch, iterator.batch
        return self.source.passes, 0

    def bookmarks(self, epoch: int, batch: int) -> list[Bookmark]:
        """Return the bookmarks of all processes, or one if they are all alike."""
        return [self.bookmark(epoch, batch)]

    def bookmark(self, epoch: int, batch: int) -> Bookmark:
        """Return what this process needs to go on with batch number `batch` of an epoch."""
        saved = {"format": FORMAT, "seed": self.module.seed, "stack": self.source.stack()}
        if self.source.begun:
            begun, layout = self.source.begun
            saved |= {"format": begun.format, "epoch's stack": begun.stack, "layout": layout}
        return saved

    def seek(self, epoch: int, batch: int, bookmarks: Sequence[Bookmark]) -> None:
        """Make the next pass start with batch number `batch` of an epoch.

        Raises:
            ValueError: If that is inside the epoch, and the data is now laid out in another way.
        """
        if resume := self.module.resumed_from:
            bookmarks, resume.opened = bookmarks or resume.bookmarks, True
        self._restore(bookmarks)
        self.go_to(epoch, batch, bookmarks)
        self._sought = epoch, batch

    def _own(self, bookmarks: Sequence[Bookmark]) -> Bookmark:
        return bookmarks[self.shard.rank % len(bookmarks)] if bookmarks else {"format": 1}

    def _restore(self, bookmarks: Sequence[Bookmark]) -> None:
        """Put back the seed and the dataset's draws, before any hook can draw again."""
        saved = self._own(bookmarks)
        self.module.restore_seed(saved.get("seed", self.module.seed))
        self.source.restore_stack(saved.get("stack", []))

    def go_to(self, epoch: int, batch: int, bookmarks: Sequence[Bookmark]) -> None:
        """Take up the epoch that `seek` names, if it has begun."""
        if batch == 0:
            return
        saved, now = self._own(bookmarks), self._layout()
        check_layout(type(self.module).__name__, saved.get("layout", {}), now)
        begun = self.epoch(epoch)._replace(stack=saved.get("epoch's stack", []), format=saved["format"])
        self.source.begun = begun, now

    def state_dict(self) -> dict[str, Any]:
        """Return the module's state, for a loader that was passed to `fit` without its module."""
        return self.module.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the module's state."""
        self.module.load_state_dict(state_dict)

    def close(self) -> None:
        """End the unfinished passes, and all workers."""
        self._open.close()
        self._workers.close()
        self.source.main_pass.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "workers"}  # They are made anew.
