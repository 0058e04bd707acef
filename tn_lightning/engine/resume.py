"""Taking a Trainer from a loaded checkpoint to where the saved run stood."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from .._internal import lightning, rng
from . import callbacks, schedulers
from .checkpoint import KEY, TrainingState, migrated
from .cursor import Cursor
from .hooks import Hooks


class Resumption:
    """A checkpoint that `fit` has loaded. Its methods are in the order in which the Trainer gets to them.

    Args:
        trainer: The Trainer, before it restores its loops.
        checkpoint: The whole checkpoint, whose counters are rewritten.
        lifted: Takes the Trainer's limits while they are lifted. The next hook that runs must close it.
    """

    def __init__(self, trainer: Trainer, checkpoint: dict[str, Any], lifted: ExitStack) -> None:
        self.trainer, self._lifted = trainer, lifted
        self.saved = migrated(checkpoint[KEY])
        self._cursor = cursor = Cursor(**self.saved["cursor"])
        self._step, self._epoch = checkpoint["global_step"], checkpoint["epoch"]
        self._loader_restored = lightning.has_loader_states(checkpoint)
        lightning.rewrite_counters(
            checkpoint,
            epochs=cursor.epochs,
            in_epoch=cursor.in_epoch,
            batches=cursor.batches,
            total_batches=cursor.total_batches,
            exhausted=cursor.exhausted,
            may_validate=cursor.may_validate,
        )
        self._replay_opening()  # In case `configure_optimizers` opens the loader.

    def _replay_opening(self) -> None:
        """Let Lightning open its first pass over a plain loader as it did in the saved run."""
        parts = self.saved["processes"]
        start = parts[self.trainer.global_rank % len(parts)]["epoch_start"]
        if start is not None and start["opened"] is not None:
            rng.restore(start["opened"], torch.device("cpu"))

    def before_loop(self) -> None:
        """Make sure that the loop is entered, if the saved run has not ended."""
        trainer, cursor = self.trainer, self._cursor
        if trainer.train_dataloader is None:
            self._replay_opening()
        else:  # Lightning restores no loader that is open already.
            self._loader_restored = False
        at_limit = trainer.max_steps == self._step or (
            trainer.max_epochs == cursor.epochs and not cursor.in_epoch
        )
        if at_limit and not cursor.finished:
            self._lifted.callback(lightning.lift_limits(trainer))

    def restore(self, training: TrainingState) -> None:
        """Restore the engine's state, and the loader's position."""
        training.load(self.saved, self._loader_restored)

    def catch_up(self, training: TrainingState, hooks: Hooks) -> None:
        """Once all callbacks have started, do what the unbroken run did between the checkpoint and here."""
        trainer, cursor = self.trainer, training.cursor
        callbacks.catch_up(trainer, cursor.in_epoch, cursor.batches)
        if cursor.plateau_due:
            schedulers.step_plateau(
                trainer, "epoch", cursor.validated, also_lightnings=self._epoch < cursor.epochs
            )
        if callbacks.still_stopped(trainer, hooks, names := self.saved["stopped_by"]):
            rank_zero_info(f"The saved run was stopped by {', '.join(names)}; leave that out to train on.")
            trainer.should_stop, training.stopped_by = True, names
        else:
            schedulers.refuse_outrun(trainer, cursor.epochs, cursor.batches)
        if cursor.in_epoch and not (cursor.cut_short or cursor.finished) and trainer.fit_loop.done:
            # No batch is left, but the last validation and the epoch's end are.
            lightning.close_training_pass(trainer)
            self._lifted.callback(lightning.lift_limits(trainer))
        cursor.plateau_due = cursor.finished = False
        training.restore_generators()
