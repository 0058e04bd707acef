"""Following the Trainer through training's batches, epochs and checkpoints, for one engine."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from .._internal import lightning, rng
from . import callbacks, plain_loaders, schedulers
from .checkpoint import KEY, TrainingState
from .cursor import Cursor
from .evaluation import Evaluation
from .hooks import Hooks
from .reporting import Reporter
from .resume import Resumption
from .samples import count_rows
from .signals import PostponedSignals
from .splits import SplitRecord
from .stage import Stage, Stages


class Lifecycle(Callback):
    """Fires an engine's hooks outside the step, and keeps its position, stages and logs.

    It is the Trainer's first callback rather than the module's own hooks: Lightning writes checkpoints before
    it calls those, and a subclass may override them. Its `after_*` methods are called by `Epilogue`, which is
    the last callback.
    """

    # Lightning skips a hook that is None, and spends microseconds on each empty one.
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None

    def __init__(
        self, trainer: Trainer, hooks: Hooks, splits: SplitRecord, new_stage: Callable[[str, str], Stage]
    ) -> None:
        self.trainer: Any = trainer
        self.hooks, self.splits = hooks, splits
        self.stages = Stages(trainer, new_stage)
        self.training = TrainingState(trainer, self.stages)
        self.reporter = Reporter(trainer)
        self.signals = PostponedSignals(trainer, lambda: self.training.undo is not None)
        self.started = False
        self._resumption: Resumption | None = None
        self._may_save = self._may_save_late = self._updated = False
        self._loss_scale = 0.0
        self._before_opening: dict[str, Any] | None = None
        self._lifted = ExitStack()

    def install(self) -> None:
        """Put the engine's callbacks first among the Trainer's, in place of those of an earlier call."""
        others = [
            each for each in self.trainer.callbacks if not isinstance(each, Lifecycle | Evaluation | Epilogue)
        ]
        self.trainer.callbacks = [
            self,
            Evaluation(self.stages, self.hooks, self.reporter, self.splits),
            *others,
        ]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Only now, since Lightning sorts checkpoints last when a subclass has callbacks of its own.
        self.trainer.callbacks = [*self.trainer.callbacks, Epilogue(self)]
        self.hooks.follow(self.trainer.callbacks)
        self.stages.pop("val" if stage == "validate" else stage, None)
        self._before_opening = rng.capture(torch.device("cpu"))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._lifted.close()
        self.hooks.follow([])

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._lifted.close()
        self.signals.remove()
        for stages in self.stages.values():
            for stage in stages:
                stage.leave_own_step()

    # Checkpoints.

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.started:
            self.training.save(checkpoint, callbacks.stopped_by(trainer, self.hooks))
        elif self._resumption is not None:  # The run had nothing left to do.
            checkpoint[KEY] = self._resumption.saved

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            self.reporter.steps = self.reporter.steps or checkpoint.get("global_step", 0)
        elif KEY in checkpoint and not self.started:  # The Tuner loads its own checkpoints later, too.
            self._resumption = Resumption(trainer, checkpoint, self._lifted)

    # The start and the end of training.

    def after_fit_start(self) -> None:
        if self._resumption is not None:
            self._resumption.before_loop()
        if self.trainer.train_dataloader is None:
            self._before_opening = rng.capture(torch.device("cpu"))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._lifted.close()
        self.stages.clear()  # The Tuner may have run.
        stage, training = self.stages.train, self.training
        self.splits.start_training(stage.loader, self.stages.loaders("val").values(), trainer.world_size)
        training.start()
        if self._resumption is not None:
            self._resumption.restore(training)
            self.reporter.show(self._resumption.saved["figures"])
        self.started = True
        for event in self.hooks:
            event.stopper = None
        self._may_save, self._may_save_late = callbacks.may_save_in_batch(trainer)
        self._count_steps()
        self.reporter.start(stage, resumed=self._resumption is not None)
        self.signals.install()
        cursor, state = training.cursor, stage.state
        state.epoch, state.t = cursor.epochs + (cursor.exhausted and cursor.hooks_fired), cursor.total_batches
        state.optimizer = trainer.optimizers[0]
        self.hooks.on_start.fire(state)

    def after_train_start(self) -> None:
        if self._resumption is not None:
            self._resumption.catch_up(self.training, self.hooks)
            self._resumption = None
        self.between_batches()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_plateau()
        self.training.refuse_diverged()
        self.training.cursor.finished, self.training.random = True, None
        self.stages.train.close()
        self.hooks.on_end.fire(self.stages.train.state)

    def after_train_end(self) -> None:
        self.signals.remove()
        self.signals.deliver(together=True)

    def _count_steps(self) -> None:
        automatic = self.trainer.lightning_module.automatic_optimization
        self.reporter.steps = self.trainer.global_step if automatic else self.training.cursor.total_batches

    # Training epochs.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_plateau()
        training, before = self.training, self.training.cursor
        training.cursor = Cursor(trainer.current_epoch, total_batches=before.total_batches, hooks_fired=True)
        training.epoch_start = training.random = None
        state = self.stages.open("train")[0].state
        state.epoch = trainer.current_epoch
        if not before.hooks_fired:
            self.hooks.on_start_epoch.fire(state, state.epoch + 1)

    def after_train_epoch_start(self) -> None:
        self.training.cursor = replace(self.training.cursor, in_epoch=True, hooks_fired=False)
        if self.stages.train.seekable is None:
            opened = self._before_opening if self.trainer.current_epoch == 0 else None
            self.training.epoch_start = plain_loaders.note_start(self.trainer, opened)
        self.between_batches()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._lifted.close()
        lightning.end_restart(trainer)
        lightning.set_log_step(trainer, self.reporter.steps)
        cursor, stage = self.training.cursor, self.stages.train
        stage.leave_own_step()  # The module's `on_train_batch_start` may have skipped the rest of the epoch.
        stage.commit()
        self.training.end_batch()
        cursor.exhausted |= trainer.is_last_batch
        if cursor.hooks_fired:
            return
        self.reporter.end_epoch(stage)
        if cursor.exhausted:  # Lightning also comes here when a run stops early; that epoch ends on a resume.
            cursor.hooks_fired, cursor.may_validate, stage.state.epoch = True, False, cursor.epochs + 1
            self.hooks.on_end_epoch.fire(stage.state, stage.state.epoch)

    def after_train_epoch_end(self) -> None:
        cursor = self.training.cursor
        cursor.cut_short = not cursor.exhausted
        if cursor.exhausted:
            self.training.epoch_start = None
            self.training.cursor = Cursor(
                cursor.epochs + 1,
                total_batches=cursor.total_batches,
                validated=cursor.validated,
                plateau_due=True,
            )

    def _step_plateau(self) -> None:
        """Step on the epoch that has ended, now that all of its keys are logged."""
        cursor = self.training.cursor
        if cursor.plateau_due:
            cursor.plateau_due = False
            schedulers.step_plateau(self.trainer, "epoch", cursor.validated)

    # Training batches.

    def between_batches(self) -> None:
        """Mark a moment at which every callback is done with a batch, and the next one is not fetched."""
        self.training.note_generators(self._may_save_in_batch())
        self.signals.deliver(together=True)
        self.reporter.throughput.lap()

    def _may_save_in_batch(self, after_backward: bool = False) -> bool:
        hooks = self.hooks
        if self._may_save_late or hooks.on_backward_criterion.hooks or hooks.on_backward.hooks:
            return True
        early = (
            self._may_save
            or hooks.on_sample.hooks
            or hooks.on_forward.hooks
            or hooks.on_forward_criterion.hooks
        )
        return bool(early) and not after_backward

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.reporter.throughput.waiting += self.reporter.throughput.lap()
        lightning.set_log_step(trainer, self.reporter.steps)
        if batch_idx == 0 and self.training.epoch_start is not None:
            plain_loaders.note_first_batch(trainer, self.training.epoch_start, batch)
        self._updated = False
        self.training.begin_batch(self._may_save_in_batch())
        self.stages.train.begin()
        self.stages.train.follow_own_step(self.hooks, batch)

    def before_backward(self) -> None:
        """Keep the pending gradients, if a checkpoint may be asked for once they have changed."""
        self.training.before_backward(self._may_save_in_batch(after_backward=True))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self.stages.train.engine_stepped and self.training.weighting.is_empty:
            optimizer.zero_grad(set_to_none=True)  # A gradient of zero would still move Adam's weights.
            return
        self._updated = True
        if trainer.scaler is not None and self.hooks.on_update.hooks:
            self._loss_scale = trainer.scaler.get_scale()
        self.reporter.before_update(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        cursor, stage, reporter = self.training.cursor, self.stages.train, self.reporter
        self.training.before_update()
        if stage.hold_own_step(outputs, reporter.steps + 1, batch_idx):
            reporter.note_batch(stage.state.loss, count_rows(batch))
        cursor.may_validate, cursor.cut_short, cursor.batches = True, False, batch_idx + 1
        cursor.exhausted = trainer.is_last_batch or cursor.batches >= trainer.num_training_batches
        cursor.total_batches = stage.state.t = cursor.total_batches + 1
        stage.commit()
        self.training.end_batch()
        reporter.throughput.working += reporter.throughput.lap()
        steps = reporter.steps
        self._count_steps()
        if reporter.steps > steps:
            reporter.after_update(stage)
        # A loss scaler skips the step and lowers its scale if the gradient has overflowed.
        if (
            self._updated
            and self.hooks.on_update.hooks
            and (trainer.scaler is None or trainer.scaler.get_scale() >= self._loss_scale)
        ):
            self.hooks.on_update.fire(stage.state, reporter.steps)

    # Validation during training.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._lifted.close()

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        self.signals.deliver(together=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            cursor, train = self.training.cursor, self.stages.train
            cursor.may_validate, cursor.validated, self.training.random = False, True, None
            train.state.val_meters = self.stages["val"][0].state.meters
            if not cursor.exhausted:
                self.reporter.mid_epoch(train)
            schedulers.step_plateau(trainer, "step", validated=True)


class Epilogue(Callback):
    """The Trainer's last callback, which tells a Lifecycle when all others are done with an event."""

    on_train_batch_start: Any = None
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None

    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle = lifecycle
        self._validating = False

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # WeightAveraging swaps the weights for their average while it validates, and saves them so.
        if self._validating and (average := checkpoint.get("current_model_state")) is not None:
            checkpoint.update(current_model_state=checkpoint["state_dict"], state_dict=average)

    def on_fit_start(self, *_: object) -> None:
        self.lifecycle.after_fit_start()

    def on_train_start(self, *_: object) -> None:
        self.lifecycle.after_train_start()

    def on_train_epoch_start(self, *_: object) -> None:
        self.lifecycle.after_train_epoch_start()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if not pl_module.automatic_optimization:  # Otherwise the module's clipping comes last, and tells.
            self.lifecycle.training.before_update()

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        self.lifecycle.between_batches()

    def on_validation_epoch_start(self, *_: object) -> None:
        self._validating = True

    def on_validation_epoch_end(self, *_: object) -> None:
        self._validating = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.lifecycle.between_batches()

    def on_train_epoch_end(self, *_: object) -> None:
        self.lifecycle.after_train_epoch_end()

    def on_train_end(self, *_: object) -> None:
        self.lifecycle.after_train_end()
