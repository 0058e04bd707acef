"""What an engine tells its Trainer's loggers, callbacks and progress bar, and when."""

import math
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from .._internal.distributed import all_gather
from .._internal.tensorboard import writer_of
from .hyperparameters import hyperparameters
from .loss import Weight
from .loss_totals import means
from .stage import Stage
from .tensorboard import Board

_MOST_ON_THE_BAR = 4
_DEFAULT_INTERVAL = 50
_FEWEST_POINTS = 20


class Throughput:
    """Times training batches and the waits before them; validation and checkpoints count as neither."""

    def __init__(self) -> None:
        self.samples = 0
        self.waiting = self.working = 0.0
        self._mark = perf_counter()

    def lap(self) -> float:
        """Return the seconds since the last such call."""
        last, self._mark = self._mark, perf_counter()
        return self._mark - last

    def take(self, processes: int) -> dict[str, float]:
        """Return the metrics since the last such call."""
        seconds, waiting, samples = self.waiting + self.working, self.waiting, self.samples
        self.waiting, self.working, self.samples = 0.0, 0.0, 0
        if not (seconds and samples):
            return {}
        return {
            "speed/samples_per_second": samples * processes / seconds,
            "speed/data_wait": waiting / seconds,
        }


class Reporter:
    """Logs on the steps that are written and at the ends of epochs, since `self.log` costs more than a step.

    All processes must call its methods together.

    Attributes:
        steps: Finished updates; under manual optimization, finished batches, as Lightning's logs count.
        own_keys: The keys that the user logs, which the engine leaves to them.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.throughput = Throughput()
        self.steps = 0
        self.own_keys: set[str] = set()
        self._interval = 0
        self._detailed = False
        self._monitored: set[str] = set()
        self._update: dict[str, float | Tensor] = {}

    @property
    def step(self) -> int:
        """The step that everything is logged at: as in `self.log`, that of the latest update, from 0."""
        return max(self.steps - 1, 0)

    def start(self, stage: Stage, resumed: bool) -> None:
        """Begin a run."""
        trainer = self.trainer
        self._interval = trainer.log_every_n_steps
        if (
            self._interval == _DEFAULT_INTERVAL
            and 0 < (length := trainer.estimated_stepping_batches) < math.inf
        ):
            self._interval = min(_DEFAULT_INTERVAL, max(length // _FEWEST_POINTS, 1))
        watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]
        self._monitored = {str(key) for each in watchers if (key := getattr(each, "monitor", None))}
        further = any(key != "train/loss" and not key.startswith("val/") for key in self._monitored)
        self._detailed = bool(trainer.loggers) or further
        settings, board = hyperparameters(trainer, stage.state.network), Board(trainer, self.step)
        for logger in trainer.loggers:
            if not writer_of(logger):
                logger.log_hyperparams(settings)
        if resumed and self.steps:
            board.forget_from(self.steps)
        board.hyperparameters(settings)

    def note_batch(self, loss: Weight | None, rows: int) -> None:
        """Count a training batch, and let callbacks that monitor the loss see it."""
        self.throughput.samples += rows
        if loss is not None:
            self.trainer.callback_metrics["train/loss"] = torch.as_tensor(loss)

    def _is_due(self, steps: int) -> bool:
        return self._interval > 0 and steps % self._interval == 0

    def before_update(self, optimizer: Optimizer) -> None:
        """Note the rates and the gradient's norm before clipping, if this update will be logged."""
        trainer = self.trainer
        if not self._detailed or not (self._is_due(self.steps + 1) or trainer.is_last_batch):
            return
        number = trainer.optimizers.index(optimizer) if optimizer in trainer.optimizers else 0
        suffix = f"/optimizer_{number}" if number else ""
        for index, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None:
                self._update[f"lr{suffix}" + (f"/group_{index}" if index else "")] = float(group["lr"])
        gradients = [
            p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        norm = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        if trainer.scaler is not None and optimizer.defaults.get("fused"):  # It unscales inside its step.
            norm = norm / trainer.scaler.get_scale()
        self._update[f"train/grad_norm{suffix}"] = norm

    def after_update(self, stage: Stage) -> None:
        """Log the mean loss since the last time, on every `log_every_n_steps`-th update."""
        if self._is_due(self.steps):
            stage.totals.settle()
            self.throughput.working += self.throughput.lap()  # Reading the loss has waited for the device.
            self._log_recent(stage, {})

    def _log_recent(self, stage: Stage, more: Mapping[str, float]) -> None:
        trainer = self.trainer
        details = {name: float(value) for name, value in self._update.items()}
        details |= self.throughput.take(trainer.world_size)
        details |= stage.step_metrics() if self._detailed and stage.totals.recent else {}
        self._update = {}
        processes = all_gather((stage.totals.take_recent(), details), trainer.world_size)
        losses = {f"train/{name}": value for name, value in means(sums for sums, _ in processes).items()}
        if "train/loss" in losses.keys() - self.own_keys:
            trainer.progress_bar_metrics["train/loss"] = losses["train/loss"]
        self.show({name: value for name, value in losses.items() if name != "train/loss"})
        details = {**processes[0][1], **more}
        if self._detailed:  # Timings differ from run to run, and come only on request.
            self.show(
                {k: v for k, v in details.items() if k in self._monitored or not k.startswith("speed/")}
            )
        self._write(losses | details)

    def _write(self, metrics: Mapping[str, float]) -> None:
        trainer = self.trainer
        if metrics := {name: value for name, value in metrics.items() if name not in self.own_keys}:
            trainer.logged_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
            for logger in trainer.loggers:
                logger.log_metrics({**metrics, "epoch": trainer.current_epoch}, self.step)
                logger.save()

    def show(self, metrics: Mapping[str, float]) -> None:
        """Let callbacks and schedulers monitor these values."""
        device = self.trainer.lightning_module.device
        self.trainer.callback_metrics.update({k: torch.tensor(v, device=device) for k, v in metrics.items()})

    def mid_epoch(self, stage: Stage) -> None:
        """Log training's meters so far, beside a validation inside an epoch."""
        meters = {name: value for name, value in stage.metrics().items() if not _is_loss(name)}
        self.show(meters)
        self._write(meters)

    def end_epoch(self, stage: Stage) -> None:
        """Log an epoch. Its mean losses have their own keys, so as not to kink the curves of recent ones."""
        stage.pool()
        metrics = stage.metrics()
        renamed = {k.replace("/loss", "/epoch_loss", 1) if _is_loss(k) else k: v for k, v in metrics.items()}
        self._log_recent(stage, renamed)
        self.show(metrics)
        stage.draw(Board(self.trainer, self.step))

    def end_evaluation(self, stages: list[Stage]) -> None:
        """Log a validation or a test through the Trainer, which returns and prints it."""
        trainer, fitting = self.trainer, self.trainer.state.fn == "fit"
        for stage in stages:
            stage.pool()
            metrics = {name: value for name, value in stage.metrics().items() if name not in self.own_keys}
            loss = metrics.get(f"{stage.prefix}loss", 0.0)
            if fitting and not math.isfinite(loss):
                raise FloatingPointError(
                    f"{stage.prefix}loss is {loss} at step {trainer.global_step}; earlier checkpoints are "
                    "intact. Look for NaN in the validation data, or lower the learning rate."
                )
            for number, (name, value) in enumerate(metrics.items()):
                on_bar = fitting and number < _MOST_ON_THE_BAR // len(stages)
                # Every process has the same value, so their maximum is that value.
                LightningModule.log(
                    trainer.lightning_module, name, value, on_bar, sync_dist=True, reduce_fx="max"
                )
            stage.draw(Board(trainer, self.step))


def _is_loss(key: str) -> bool:
    return key == "train/loss" or key.startswith("train/loss/")
