"""Engines that train: with any torch optimizer and scheduler, or with plain SGD."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torchmetrics import Metric

from . import plateau
from .engine import Engine
from .stage import MeterInput


class OptimEngine(Engine):
    """An Engine that trains with any torch optimizer.

    Args:
        network: The model.
        criterion: Gives the mean loss over a batch's rows.
        optimizer: Makes the optimizer from the parameters, the criterion's own included: a class such as
            `torch.optim.Adam`, a `functools.partial` or a lambda.
        lr: Replaces the learning rate of the optimizer's first parameter group.
        scheduler: Makes a learning-rate scheduler from the optimizer. If it has a parameter `total_steps`,
            it is told how often it will be stepped.
        scheduler_interval: "step" to step the scheduler after each update, which is the default, or "epoch".
            ReduceLROnPlateau defaults to "epoch", and with "step" follows each validation.
        monitor: The logged key that ReduceLROnPlateau watches; "val/loss" by default.
        meters: Any torchmetrics Metrics, by name.
        meter_inputs: Which output each meter reads; see `Engine`.
    """

    def __init__(
        self,
        network: nn.Module,
        criterion: Callable[..., Tensor] | None = None,
        optimizer: Callable[..., Optimizer] = torch.optim.Adam,
        *,
        lr: float | None = None,
        scheduler: Callable[..., LRScheduler] | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        monitor: str | None = None,
        meters: Mapping[str, Metric] | None = None,
        meter_inputs: Mapping[str, MeterInput] | None = None,
    ) -> None:
        super().__init__(network, criterion, meters=meters, meter_inputs=meter_inputs)
        if not callable(optimizer):
            raise TypeError(
                "optimizer must make the optimizer from the parameters, as `torch.optim.Adam` or "
                "`functools.partial(torch.optim.SGD, lr=0.1)` do, not an instance of "
                f"{type(optimizer).__name__}."
            )
        if scheduler is not None and not callable(scheduler):
            raise TypeError(
                "scheduler must make the scheduler from the optimizer, as `functools.partial(StepLR, "
                f"step_size=10)` does, not an instance of {type(scheduler).__name__}."
            )
        if scheduler_interval not in (None, "step", "epoch"):
            raise ValueError(f"scheduler_interval is {scheduler_interval!r}; use 'step' or 'epoch'.")
        if lr is not None:
            self.lr = lr
        self.make_optimizer = optimizer
        self.make_scheduler = scheduler
        self.scheduler_interval = scheduler_interval
        self.monitor = monitor

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(list(self.parameters()))
        if self.lr is not None:
            optimizer.param_groups[0]["lr"] = self.lr
        if self.make_scheduler is None:
            return optimizer
        parameter = inspect.signature(self.make_scheduler).parameters.get("total_steps")
        wanted = parameter is not None and parameter.default in (None, inspect.Parameter.empty)
        scheduler = self.make_scheduler(optimizer, **({"total_steps": self._total_steps()} if wanted else {}))
        config: dict[str, Any] = {"scheduler": scheduler, "interval": self.scheduler_interval or "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            config |= plateau.settings(self.scheduler_interval, self.monitor)
        elif self.monitor is not None:
            raise ValueError(
                f"monitor is for ReduceLROnPlateau; a {type(scheduler).__name__} watches nothing."
            )
        return {"optimizer": optimizer, "lr_scheduler": config}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if metric is not None or not isinstance(scheduler, ReduceLROnPlateau):
            super().lr_scheduler_step(scheduler, metric)

    @property
    def lr(self) -> float | None:
        """The learning rate that a run starts with, if not the optimizer's own. `Tuner.lr_find` sets it."""
        return self.hparams.get("lr")

    @lr.setter
    def lr(self, value: float) -> None:
        self.hparams["lr"] = float(value)

    def _total_steps(self) -> int:
        trainer = self.trainer
        steps = trainer.estimated_stepping_batches
        if self.scheduler_interval == "epoch":
            steps = trainer.max_epochs or -1
            if trainer.max_steps > 0:
                if trainer.train_dataloader is None:
                    trainer.fit_loop.setup_data()
                per_epoch = math.ceil(
                    min(trainer.num_training_batches, sys.maxsize) / trainer.accumulate_grad_batches
                )
                steps = math.ceil(trainer.estimated_stepping_batches / per_epoch)
        if not 0 < steps < math.inf:
            raise ValueError(
                "The scheduler takes total_steps, but the run's length is unknown; set max_steps."
            )
        return int(steps)


class SGDEngine(OptimEngine):
    """An Engine that trains by plain stochastic gradient descent. Its other arguments are `OptimEngine`'s.

    Args:
        network: The model.
        criterion: Gives the mean loss over a batch's rows.
        lr: The learning rate.
        criterion_lr: The rate for the criterion's own parameters; `lr` by default.
    """

    def __init__(
        self,
        network: nn.Module,
        criterion: Callable[..., Tensor] | None,
        lr: float,
        *,
        criterion_lr: float | None = None,
        scheduler: Callable[..., LRScheduler] | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        monitor: str | None = None,
        meters: Mapping[str, Metric] | None = None,
        meter_inputs: Mapping[str, MeterInput] | None = None,
    ) -> None:
        super().__init__(
            network,
            criterion,
            self._sgd,
            lr=lr,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            monitor=monitor,
            meters=meters,
            meter_inputs=meter_inputs,
        )
        if criterion_lr is not None:
            self.hparams["criterion_lr"] = float(criterion_lr)

    def _sgd(self, parameters: list[nn.Parameter]) -> Optimizer:
        criterion = set(self.criterion.parameters()) if isinstance(self.criterion, nn.Module) else set()
        criterion -= set(self.network.parameters())
        groups: list[dict[str, Any]] = [{"params": [each for each in parameters if each not in criterion]}]
        if criterion:
            own = [each for each in parameters if each in criterion]
            groups.append({"params": own, "lr": self.hparams.get("criterion_lr", self.lr)})
        return torch.optim.SGD(groups, lr=self.hparams["lr"])
