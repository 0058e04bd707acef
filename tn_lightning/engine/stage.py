"""One stage's state, meters and loss, and the figures that it logs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torchmetrics import MeanMetric, Metric
from torchmetrics.aggregation import BaseAggregator

from .._internal.tree import map_tensors
from ..meters import Meter
from ..meters.report import scalars
from .criteria import Weigher, Weight
from .loss_totals import Ledger
from .processes import gather
from .state import State

MeterInput = str | int | Callable[[Any], tuple[Any, ...]]
"""A key or index into the network's outputs, or a function of the state that gives a meter's arguments."""


class Stage:
    """Training, or the evaluation of one dataset.

    Attributes:
        prefix: What its logged keys start with, as `val/` or `val/news/`.
        loader: The loader that it reads.
    """

    def __init__(self, state: State, inputs: Mapping[str, MeterInput]) -> None:
        self.state = state
        self.loader: Any = None
        self.prefix = f"{state.stage}/{state.dataset}/" if state.dataset else f"{state.stage}/"
        self.ledger = Ledger(must_be_finite=state.training)
        self.weigh = Weigher(state.criterion)
        self._inputs = inputs

    def read(self, loader: Any) -> None:
        """Take the loader of the next pass. A data module's learns its Trainer here, if it came alone."""
        if getattr(loader, "batched", None) is False:
            raise TypeError(
                "The Trainer was given a dataset of single samples; batch it with "
                "tnl.DataModule(train=dataset, batch_size=...)."
            )
        self.loader = loader
        if hasattr(loader, "is_filler"):
            loader.module.trainer = self.state.trainer

    def reset(self) -> None:
        """Start an epoch or an evaluation."""
        self.ledger = Ledger(must_be_finite=self.state.training)
        for meter in self.state.meters.values():
            meter.reset()

    def is_filler(self, index: int) -> bool:
        """Tell whether a batch only keeps this process in step with others that still have data."""
        return hasattr(self.loader, "is_filler") and self.loader.is_filler(index)

    def gather_predictions(self, batches: list[Any]) -> list[list[Any]]:
        """Give each process's predictions. Only a data module's order is known; others' stay apart."""
        if not hasattr(self.loader, "is_filler"):
            return [batches]
        return gather(
            self.state.trainer, [each for index, each in enumerate(batches) if not self.is_filler(index)]
        )

    def measure(self, weight: Weight) -> None:
        """Add the state's batch to the meters."""
        state = self.state
        if not state.meters:
            return
        output, target = state.scored
        output = map_tensors(torch.Tensor.detach, output)
        for name, meter in state.meters.items():
            choice = self._inputs.get(name)
            reads = _reads(meter)
            if callable(choice):
                meter.update(*map_tensors(torch.Tensor.detach, choice(state)))
            elif reads == "prediction":
                meter.update(*_choose(name, choice, output, target))
            elif reads == "time":
                meter.update()
            elif state.loss is not None:
                meter.update(state.loss.detach(), *([weight] if reads == "loss" else []))

    def pool(self) -> None:
        """Merge the meters over the processes after a pass, so that a hook may read them on one alone."""
        for meter in self.state.meters.values():
            if isinstance(meter, Meter) and self.state.trainer.world_size > 1:
                meter.sync()

    def figures(self) -> dict[str, float]:
        """Give the mean loss and the meters' values so far, over all processes, which must all call this."""
        self.ledger.settle()
        # Training's losses were summed over the processes at each step.
        parts = [self.ledger.epoch] if self.state.training else gather(self.state.trainer, self.ledger.epoch)
        weighted, weight = map(sum, zip(*parts, strict=True))
        figures = {"loss": weighted / weight} if weight else {}
        for name, meter in self.state.meters.items():
            figures.update(scalars(name, meter))
        return {self.prefix + name: value for name, value in figures.items()}


def check_meters(meters: Any, inputs: Mapping[str, MeterInput]) -> None:
    """Refuse anything but Metrics by name, and inputs for meters that are not there."""
    if not hasattr(meters, "items"):
        raise TypeError('meters needs a name for each, as in meters={"error": tnl.ClassErrorMeter()}.')
    for name, meter in meters.items():
        if not isinstance(meter, Metric):
            raise TypeError(f"The meter {name!r} is {meter!r}; give an instance of a torchmetrics Metric.")
    if unknown := inputs.keys() - set(meters.keys()):
        raise ValueError(f"meter_inputs names {sorted(unknown)}, but the meters are {list(meters.keys())}.")


def _reads(meter: Metric) -> str:
    if isinstance(meter, BaseAggregator):
        return "loss" if isinstance(meter, MeanMetric) else "unweighted loss"
    return getattr(meter, "reads", "prediction")


def _choose(name: str, choice: Any, output: Any, target: Any) -> tuple[Any, Any]:
    if choice is None:
        return output, target
    if isinstance(output, Mapping):
        keys = list(output)
    else:
        keys = list(range(len(output))) if isinstance(output, tuple | list) else []
    if choice not in keys:
        has = f"has the outputs {keys}" if keys else "has a single output"
        raise ValueError(f"meter_inputs gives the meter {name!r} output {choice!r}, but the network {has}.")
    return output[choice], target[choice] if isinstance(target, Mapping | tuple | list) else target
