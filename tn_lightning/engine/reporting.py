"""What an engine tells its Trainer's loggers, callbacks and progress bar, and when."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .clock import Clock
from .criteria import Weight
from .settings import settings
from .stage import Stage
from .tensorboard import Board

if TYPE_CHECKING:
    from .engine import Engine

_MOST_ON_THE_BAR = 4


class Reporter:
    """Logs on the steps that are written and at the ends of epochs, since `self.log` costs more than a step.

    Attributes:
        loaded_step: The step of a checkpoint that is evaluated by a Trainer that has not trained.
    """

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.clock = Clock()
        self.loaded_step = 0
        self._update: dict[str, float | Tensor] = {}

    @property
    def step(self) -> int:
        """The step that everything is logged at: as in `self.log`, that of the latest update, from 0."""
        return max((self.engine.trainer.global_step or self.loaded_step) - 1, 0)

    def board(self) -> Board:
        """Give the Trainer's TensorBoard writers, at the present step."""
        return Board(self.engine.trainer, self.step)

    def start(self, resumed: bool) -> None:
        """Begin a run."""
        for logger in self.engine.trainer.loggers:
            if not Board.writer_of(logger):
                logger.log_hyperparams(settings(self.engine))
        if resumed:
            self.board().forget_from(self.engine.trainer.global_step)

    def note_batch(self, loss: Weight, rows: int) -> None:
        """Count a training batch, and let callbacks that monitor the loss see it."""
        self.clock.samples += rows
        if rows or self.engine.trainer.world_size > 1:
            self.engine.trainer.callback_metrics["train/loss"] = torch.as_tensor(loss)

    def _due(self, step: int) -> bool:
        every = self.engine.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return every > 0 and step % every == 0

    def before_update(self, optimizer: Optimizer) -> None:
        """Note the rates and the gradient's norm before clipping, if this update will be logged."""
        trainer = self.engine.trainer
        if not trainer.loggers or not (self._due(trainer.global_step + 1) or trainer.is_last_batch):
            return
        groups = optimizer.param_groups
        rates = {
            f"lr/group_{number}" if number else "lr": group.get("lr") for number, group in enumerate(groups)
        }
        self._update = {name: float(rate) for name, rate in rates.items() if rate is not None}
        gradients = [each.grad for group in groups for each in group["params"] if each.grad is not None]
        dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        self._update["train/grad_norm"] = torch.nn.utils.get_total_norm(dense)

    def after_update(self, stage: Stage) -> None:
        """Log the mean loss since the last time, on every `log_every_n_steps`-th update."""
        if self._due(self.engine.trainer.global_step):
            stage.ledger.settle()
            self.clock.batch_done()  # Reading the loss has waited for the device.
            self._log_recent(stage, {})

    def _log_recent(self, stage: Stage, more: Mapping[str, float]) -> None:
        trainer, figures = self.engine.trainer, {}
        loss = stage.ledger.take_recent()
        if loss is not None:
            figures = {"train/loss": loss, **{name: float(value) for name, value in self._update.items()}}
            figures |= self.clock.take(trainer.world_size)
            if trainer.loggers:
                figures |= self.engine.step_figures(stage.state)
            trainer.progress_bar_metrics["train/loss"] = loss
        self._update = {}
        self._write(figures | dict(more))

    def _write(self, figures: dict[str, float]) -> None:
        trainer = self.engine.trainer
        if figures:
            trainer.logged_metrics.update({name: torch.tensor(value) for name, value in figures.items()})
            for logger in trainer.loggers:
                logger.log_metrics({**figures, "epoch": trainer.current_epoch}, self.step)
                logger.save()

    def show(self, figures: Mapping[str, float]) -> None:
        """Let callbacks and schedulers monitor these figures."""
        tensors = {name: torch.tensor(value, device=self.engine.device) for name, value in figures.items()}
        self.engine.trainer.callback_metrics.update(tensors)

    def mid_epoch(self, stage: Stage) -> None:
        """Log training's meters so far, beside a validation inside an epoch."""
        self._write({name: value for name, value in stage.figures().items() if name != "train/loss"})

    def end_epoch(self, stage: Stage) -> None:
        """Log an epoch. Its mean loss has a key of its own, so as not to kink the curve of recent losses."""
        stage.pool()
        figures = stage.figures()
        self.show(figures)
        if "train/loss" in figures:
            figures["train/epoch_loss"] = figures.pop("train/loss")
        self._log_recent(stage, figures)
        board = self.board()
        board.meters(stage)
        self.engine.draw(board, stage.state)

    def end_evaluation(self, stages: list[Stage]) -> None:
        """Log a validation or a test through the Trainer, which returns and prints it."""
        trainer, board = self.engine.trainer, self.board()
        for stage in stages:
            stage.pool()
            figures = stage.figures()
            loss = figures.get(f"{stage.prefix}loss", 0.0)
            if trainer.state.fn == "fit" and not math.isfinite(loss):
                raise FloatingPointError(
                    f"{stage.prefix}loss is {loss} at step {trainer.global_step}; earlier checkpoints are "
                    "intact. Look for NaN in the validation data, or lower the learning rate."
                )
            for number, (name, value) in enumerate(figures.items()):
                # Every process has the same value, so their maximum is that value.
                on_bar = trainer.state.fn == "fit" and number < _MOST_ON_THE_BAR // len(stages)
                self.engine.log(name, value, prog_bar=on_bar, sync_dist=True, reduce_fx="max")
            board.meters(stage)

    def finish(self) -> None:
        """End a run."""
        trainer: Any = self.engine.trainer
        validated, trained = (
            [key for key in trainer.callback_metrics if key.startswith(stage)] for stage in ("val/", "train/")
        )
        will_test = getattr(trainer.datamodule, "feeds", {}).get("test")
        keys = [*validated, *(key.replace("val/", "test/", 1) for key in validated if will_test), *trained]
        self.board().hyperparameters(settings(self.engine), keys)
