"""Following the Trainer through a validation, a test or a prediction, for one engine."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from .._internal import lightning
from .hooks import Hooks
from .plain_loaders import unpadded
from .reporting import Reporter
from .splits import SplitRecord
from .stage import Stage, Stages


class Evaluation(Callback):
    """Opens an engine's evaluation stages, counts their batches, and reports on them."""

    # Lightning skips a hook that is None, and spends microseconds on each empty one.
    on_train_batch_start: Any = None
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None
    on_before_optimizer_step: Any = None
    on_train_batch_end: Any = None

    def __init__(self, stages: Stages, hooks: Hooks, reporter: Reporter, splits: SplitRecord) -> None:
        self.stages, self.hooks, self.reporter, self.splits = stages, hooks, reporter, splits
        self._unpadded = ExitStack()

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fitting = trainer.state.fn == "fit"
        lightning.set_log_step(trainer, self.reporter.step)
        stages = self.stages.open(_name(trainer))
        for stage in stages:
            stage.state.epoch, stage.state.t = trainer.current_epoch, 0
            stage.state.optimizer = trainer.optimizers[0] if fitting else None
        if not trainer.predicting:
            loaders = [stage.loader for stage in stages]
            if not fitting:  # That has compared its validation sets at its start.
                self.splits.check(loaders)
            self._unpadded.enter_context(unpadded(trainer, loaders))
        if not fitting:
            self.hooks.on_start.fire(stages[0].state)

    def _start_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        stage = running_stage(self.stages, dataloader_idx)
        stage.begin()
        stage.follow_own_step(self.hooks, batch)

    def _end_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        stage = running_stage(self.stages, dataloader_idx)
        stage.hold_own_step(outputs, batch_idx, batch_idx)
        stage.commit()
        stage.state.t = batch_idx + 1

    def _end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unpadded.close()
        if trainer.sanity_checking:
            del self.stages["val"]
            return
        stages = self.stages[_name(trainer)]
        if trainer.predicting:
            for stage, lists in zip(stages, lightning.predictions_so_far(trainer), strict=True):
                stage.merge_predictions(*lists)
        else:
            self.reporter.end_evaluation(stages)
        if trainer.state.fn != "fit":
            self.hooks.on_end.fire(stages[0].state)

    on_validation_start = on_test_start = on_predict_start = _start
    on_validation_batch_start = on_test_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unpadded.close()


def running_stage(stages: Stages, dataloader_idx: int) -> Stage:
    """Return the evaluation stage that the Trainer is in."""
    return stages[_name(stages.trainer)][dataloader_idx]


def _name(trainer: Trainer) -> str:
    return "test" if trainer.testing else "predict" if trainer.predicting else "val"
