"""Engines that train: with any torch optimizer and scheduler, or with plain SGD."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torchmetrics import Metric

from .._internal.compiled import plain_name
from . import schedulers
from .combined_optimizer import CombinedOptimizer
from .engine import Engine
from .loss import Criterion
from .meter_inputs import MeterInput

OptimizerFactory = Callable[[Iterable], Optimizer]
SchedulerFactory = Callable[[Optimizer], LRScheduler]

_LEFT_OUT = "tn_lightning_left_out"


class OptimEngine(Engine):
    """An Engine that trains with any torch optimizer.

    Args:
        network: The model.
        criterion: Returns the mean loss over a batch's rows.
        optimizer: Makes the optimizer from the parameters that are not frozen, the criterion's own included:
            a class such as `torch.optim.Adam`, a `functools.partial` or a lambda. It may return several over
            separate parameters, or be a list of such functions; all then step on the one loss.
        lr: Replaces the learning rate of every parameter group that has no rate of its own.
        scheduler: Makes a learning-rate scheduler from the optimizer. If it has a parameter `total_steps`,
            it is told how often it will be stepped.
        scheduler_interval: "step" to step the scheduler after each update, or "epoch". It must be given for
            StepLR, MultiStepLR, ExponentialLR and CosineAnnealingLR. ReduceLROnPlateau defaults to "epoch",
            and with "step" follows each validation. All others default to "step".
        monitor: The logged key that ReduceLROnPlateau watches; "val/loss" by default.
        meters: Any torchmetrics Metrics, by name.
        val_meters: Further meters, for validation and test only.
        meter_inputs: Which output each meter reads; see `Engine`.

    Example:
        >>> from functools import partial
        >>> engine = tnl.OptimEngine(
        ...     nn.Linear(4, 3),
        ...     nn.CrossEntropyLoss(),
        ...     optimizer=partial(torch.optim.AdamW, weight_decay=0.1),
        ...     scheduler=partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1),
        ... )
    """

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion | None = None,
        optimizer: OptimizerFactory | Sequence[OptimizerFactory] = torch.optim.Adam,
        *,
        lr: float | None = None,
        scheduler: SchedulerFactory | None = None,
        scheduler_interval: schedulers.Interval | None = None,
        monitor: str | None = None,
        meters: Mapping[str, Metric] | None = None,
        val_meters: Mapping[str, Metric] | None = None,
        meter_inputs: Mapping[str, MeterInput] | None = None,
    ) -> None:
        super().__init__(network, criterion, meters=meters, val_meters=val_meters, meter_inputs=meter_inputs)
        self._optimizer_factories = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        for factory in self._optimizer_factories:
            if not callable(factory):
                raise TypeError(
                    "optimizer must make the optimizer from the parameters, as `torch.optim.Adam` or "
                    "`functools.partial(torch.optim.SGD, lr=0.1)` do, not an instance of "
                    f"{type(factory).__name__}."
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
        self.make_scheduler = scheduler
        self.scheduler_interval = scheduler_interval
        self.monitor = monitor
        self._frozen: dict[str, nn.Parameter] = {}
        self._left_out: list[str] = []

    @property
    def lr(self) -> float | None:
        """The learning rate that a run starts with, if not the optimizer's own. `Tuner.lr_find` sets it."""
        return self.hparams.get("lr")

    @lr.setter
    def lr(self, value: float) -> None:
        self.hparams["lr"] = float(value)

    def configure_optimizers(self) -> Any:
        named = {plain_name(name): parameter for name, parameter in self.named_parameters()}
        resumed = self._lifecycle is not None and self.trainer.ckpt_path is not None
        if not resumed:  # A resumed run's optimizer must be the saved one.
            self._left_out = [name for name, parameter in named.items() if not parameter.requires_grad]
        self._frozen = {name: named[name] for name in self._left_out if name in named}
        optimizers: list[Optimizer] = []
        for factory in self._optimizer_factories:
            made = factory([parameter for name, parameter in named.items() if name not in self._frozen])
            optimizers += made if isinstance(made, Sequence) else [made]
        if self.lr is not None:
            _replace_default_rate(optimizers, self.lr)
        if len(optimizers) > 1 and self.automatic_optimization:
            optimizers = [CombinedOptimizer(optimizers)]
        if self.make_scheduler is None:
            return optimizers[0] if len(optimizers) == 1 else optimizers
        settings = self.scheduler_interval, self.monitor, resumed
        configs = [
            {
                "optimizer": each,
                "lr_scheduler": schedulers.configure(self, self.make_scheduler, each, *settings),
            }
            for each in optimizers
        ]
        return configs[0] if len(configs) == 1 else configs

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if metric is not None or not isinstance(scheduler, ReduceLROnPlateau):  # See `schedulers.configure`.
            super().lr_scheduler_step(scheduler, metric)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if unfrozen := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            self._adopt(unfrozen)
        super().backward(loss, *args, **kwargs)

    def _adopt(self, names: list[str]) -> None:
        """Train parameters that were unfrozen and not added to an optimizer, as if they had been there."""
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        trained = {parameter for group in groups for parameter in group["params"]}
        adopted = {name: parameter for name in names if (parameter := self._frozen.pop(name)) not in trained}
        if adopted and len(groups) > 1:
            raise ValueError(
                f"{next(iter(adopted))} was unfrozen, but is in none of the {len(groups)} parameter groups; "
                "add it with `optimizer.add_param_group`, or use one of Lightning's fine-tuning callbacks."
            )
        if adopted:
            trained.update(adopted.values())
            own = [parameter for parameter in self.parameters() if parameter in trained]
            groups[0]["params"][:] = dict.fromkeys([*own, *groups[0]["params"]])
            self._left_out = [name for name in self._left_out if name not in adopted]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_LEFT_OUT] = self._left_out

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._left_out = checkpoint.get(_LEFT_OUT, [])  # In format 1, the optimizer has frozen ones too.


def _replace_default_rate(optimizers: list[Optimizer], lr: float) -> None:
    # A group without a rate of its own holds the very object that is its optimizer's default.
    groups = [g for each in optimizers for g in each.param_groups if g.get("lr") is each.defaults.get("lr")]
    if not groups:
        raise ValueError("lr= would change nothing, since every parameter group has its own rate; drop one.")
    for settings in (*groups, *(each.defaults for each in optimizers)):
        settings["lr"] = lr


class SGDEngine(OptimEngine):
    """An Engine that trains by plain stochastic gradient descent. Its other arguments are `OptimEngine`'s.

    Args:
        network: The model.
        criterion: Returns the mean loss over a batch's rows.
        lr: The learning rate.
        criterion_lr: The rate for the criterion's own parameters; `lr` by default.

    Example:
        >>> engine = tnl.SGDEngine(nn.Linear(4, 3), nn.CrossEntropyLoss(), lr=0.1)
        >>> engine(torch.ones(2, 4)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion | None,
        lr: float,
        *,
        criterion_lr: float | None = None,
        scheduler: SchedulerFactory | None = None,
        scheduler_interval: schedulers.Interval | None = None,
        monitor: str | None = None,
        meters: Mapping[str, Metric] | None = None,
        val_meters: Mapping[str, Metric] | None = None,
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
            val_meters=val_meters,
            meter_inputs=meter_inputs,
        )
        if criterion_lr is not None:
            self.hparams["criterion_lr"] = float(criterion_lr)

    def _sgd(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        criterion = set(self.criterion.parameters()) if isinstance(self.criterion, nn.Module) else set()
        criterion -= set(self.network.parameters())
        groups: list[dict[str, Any]] = [{"params": [each for each in parameters if each not in criterion]}]
        if own := [each for each in parameters if each in criterion]:
            rate = {"lr": self.hparams["criterion_lr"]} if "criterion_lr" in self.hparams else {}
            groups.append({"params": own, **rate})
        return torch.optim.SGD(groups)
