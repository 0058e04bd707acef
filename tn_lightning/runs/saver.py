"""Save a run periodically, at its end, and when it is told to stop."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from .._internal.tensorboard import writers
from ..config.experiment import Saving
from ..engine import Engine
from .folder import RunFolder
from .signals import Signals, Stopped

_WORK_PER_SAVE = 20
_STOPPED_EARLY = "tn_lightning_stopped_early"


class StoppedAndSaved(Stopped):
    """All processes have stopped after the same batch, and `last.ckpt` holds it."""


class Saver(Checkpoint):
    """Keeps `last.ckpt` current. Being a Checkpoint, it runs after the other callbacks.

    During training a signal is only noted; the processes compare notes after each batch and stop together.

    Args:
        folder: The run's folder.
        saving: When to save.
        signals: The run's signals.
        accepted: Called on rank 0 once training begins, and so once a checkpoint has accepted the config.
        stays_stopped: Whether a run that a callback has ended trains no further when it is resumed.
    """

    def __init__(
        self,
        folder: RunFolder,
        saving: Saving,
        signals: Signals,
        accepted: Callable[[], None],
        stays_stopped: bool,
    ) -> None:
        self.folder, self.saving, self.signals = folder, saving, signals
        self.accepted, self.stays_stopped = accepted, stays_stopped
        self._due = 0.0
        self._step = 0
        self._group: dist.ProcessGroup | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1 and dist.get_backend() != "gloo":  # So as not to wait for the device.
            self._group = dist.new_group(backend="gloo")
        self.signals.defer()
        if trainer.is_global_zero:
            self.accepted()
        self._step, self._due = trainer.global_step, monotonic() + (self.saving.every_seconds or torch.inf)

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        # Lightning skips a run that has nothing left to train, and with it the last validation and hooks.
        stopping = trainer.should_stop and not (trainer.min_epochs or trainer.min_steps)
        if trainer.global_step == trainer.max_steps or stopping:
            return
        received, late = self._compare_notes(trainer)
        every = self.saving.every_steps
        if received or late or (every and trainer.global_step // every > self._step // every):
            self._save(trainer)
        self._stop_for(received, trainer)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object
    ) -> None:
        # Only an engine repeats a broken validation, and processes have unequal numbers of its batches.
        if self.signals.received and trainer.world_size == 1 and isinstance(pl_module, Engine):
            self._save(trainer)
            self._stop_for(self.signals.received, trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._stop_for(self._compare_notes(trainer)[0], trainer)
        self._group = None
        self.signals.end_deferring()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # As a callback's state it would make every Trainer without a Saver warn on loading.
        checkpoint[_STOPPED_EARLY] = bool(trainer.should_stop)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.stays_stopped and checkpoint.get(_STOPPED_EARLY):
            trainer.should_stop = True

    def _compare_notes(self, trainer: Trainer) -> list[int]:
        """Return the signal that any process has received, and whether a save is due on any clock."""
        notes = [self.signals.received, int(monotonic() >= self._due)]
        if trainer.world_size == 1:
            return notes
        shared = torch.tensor(notes)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        return shared.tolist()

    def _save(self, trainer: Trainer) -> None:
        start = monotonic()
        for writer in writers(trainer):  # A resumed run does not log these steps again.
            writer.flush()
        self.folder.save_checkpoint(trainer.save_checkpoint, trainer.is_global_zero)
        trainer.strategy.barrier()
        pause = max(self.saving.every_seconds or torch.inf, (monotonic() - start) * _WORK_PER_SAVE)
        self._step, self._due = trainer.global_step, monotonic() + pause

    def _stop_for(self, received: int, trainer: Trainer) -> None:
        if received:
            self.signals.received = received
            # Lightning kills rank 0 when another process fails.
            raise StoppedAndSaved(128 + received if trainer.is_global_zero else 0)
