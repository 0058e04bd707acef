"""Saving a run periodically, at its end, and when it is told to stop."""

import signal
import threading
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from ..config.experiment import Saving
from ..engine.tensorboard import Board
from .folder import RunFolder

_SIGNALS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
_WORK_PER_SAVE = 20

STOPPED_EARLY = "tn_lightning_stopped_early"
"""The key in a checkpoint that tells whether a callback has ended the run."""


class Stopped(SystemExit):
    """A signal has stopped the run, and its checkpoint is saved."""


class Saver(Checkpoint):
    """Keeps `last.ckpt` current. Being a Checkpoint, it runs after the other callbacks.

    During training it replaces Lightning's SIGTERM handler, which broadcasts from whichever process gets the
    signal. This one only takes note; the processes compare notes after each batch and stop together.

    Args:
        folder: The run's folder.
        saving: When to save.
        config: The config of a resumed run. It is written only once the checkpoint has accepted it.
        restarted: Whether the folder holds logs of a run that left no checkpoint.
    """

    def __init__(
        self, folder: RunFolder, saving: Saving, config: dict[str, Any] | None, restarted: bool
    ) -> None:
        self.folder, self.saving, self.config, self.restarted = folder, saving, config, restarted
        self._stopped_early = False
        self._signal = 0
        self._due = 0.0
        self._step = 0
        self._group: Any = None

    def _listen(self, handler: Any = None) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, default in _SIGNALS.items():
                signal.signal(number, handler or default)

    def _note(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._listen()

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._listen()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._listen(self._note)
        if trainer.world_size > 1 and dist.get_backend() != "gloo":  # So as not to wait for the device.
            self._group = dist.new_group(backend="gloo")
        if self.config is not None and trainer.is_global_zero:
            self.folder.save_config(self.config)
        if self.restarted:
            Board(trainer, 0).forget_from(0)
        self._step, self._due = trainer.global_step, monotonic() + (self.saving.every_seconds or torch.inf)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Lightning skips a run that has no steps left, and with it the last validation and the end's hooks.
        if trainer.global_step == trainer.max_steps or trainer.should_stop:
            return
        received, late = self._compare_notes(trainer)
        every = self.saving.every_steps
        if received or late or (every and trainer.global_step // every > self._step // every):
            self._save(trainer)
        _stop_for(received, trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._stopped_early = bool(trainer.should_stop)
        self._save(trainer)
        received = self._compare_notes(trainer)[0]
        self._group = None
        _stop_for(received, trainer)

    def _compare_notes(self, trainer: Trainer) -> list[int]:
        """Give the signal that any process has received, and whether a save is due on any clock."""
        notes = [self._signal, int(monotonic() >= self._due)]
        if trainer.world_size == 1:
            return notes
        shared = torch.tensor(notes)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        return shared.tolist()

    def _save(self, trainer: Trainer) -> None:
        start = monotonic()
        for writer in Board(trainer, 0).writers:  # A resumed run does not log these steps again.
            writer.flush()
        self.folder.save_checkpoint(trainer.save_checkpoint, trainer.is_global_zero)
        trainer.strategy.barrier()
        pause = max(self.saving.every_seconds or torch.inf, (monotonic() - start) * _WORK_PER_SAVE)
        self._step, self._due = trainer.global_step, monotonic() + pause

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # As a callback's state it would make every Trainer without a Saver warn on loading.
        checkpoint[STOPPED_EARLY] = self._stopped_early


def _stop_for(received: int, trainer: Trainer) -> None:
    if received:
        # Lightning kills the first process when another one fails.
        raise Stopped(128 + received if trainer.is_global_zero else 0)
