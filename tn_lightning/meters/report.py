"""What to feed any torchmetrics Metric, and which numbers to log for it."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric, MetricCollection
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers.abstract import WrapperMetric

from .base import Meter
from .classes import ClassMeter
from .keyed import KeyedMeter
from .state import pooled

MOST_CLASSES = 32
"""The longest vector whose elements are logged one by one."""

Reads = Literal["prediction", "loss", "unweighted loss", "time"]


def reads(metric: Metric | MetricCollection) -> Reads:
    """Return what a metric's `update` takes, looking through wrappers, collections and arithmetic.

    Args:
        metric: Any metric. Its `reads` attribute decides, if it has one.

    Returns:
        `"prediction"` for `(output, target)`, `"loss"` for `(loss, weight)`, `"unweighted loss"` for
        `(loss)`, or `"time"` for nothing.

    Raises:
        TypeError: If the metrics inside it take different things.
    """
    found = _inputs(metric)
    if len(found) > 1:
        parts = " and ".join(f"{name} takes the {kind}" for kind, name in found.items())
        raise TypeError(
            f"A {type(metric).__name__} gives all its metrics the same arguments, but {parts}. "
            "Make them separate meters, or say what to pass with meter_inputs."
        )
    return next(iter(found), "prediction")


def _inputs(module: nn.Module) -> dict[Reads, str]:
    """Return each kind of input that is taken inside a module, with the name of a class that takes it."""
    name = type(module).__name__
    if isinstance(declared := getattr(module, "reads", None), str):
        return {cast(Reads, declared): name}
    if isinstance(module, BaseAggregator):
        return {"loss" if isinstance(module, MeanMetric) else "unweighted loss": name}
    if isinstance(module, Metric) and not isinstance(module, WrapperMetric | CompositionalMetric):
        return {"prediction": name}
    return {kind: name for child in module.children() for kind, name in _inputs(child).items()}


def assume_logits(metric: Metric | MetricCollection, logits: bool) -> None:
    """Tell the meters inside a metric that were left at `logits=None` what a single score is.

    Args:
        metric: Any metric, which is changed.
        logits: True for logits and False for probabilities, as the criterion has it.
    """
    for member in metric.modules():
        if isinstance(member, ClassMeter) and member.logits is None:
            member.logits = logits


def scalars(name: str, metric: Metric | MetricCollection) -> dict[str, float]:
    """Return the numbers to log for a metric, over all processes, which must all call this.

    Args:
        name: The metric's name in the logs.
        metric: Any metric or collection.

    Returns:
        One value as `name`, or several as `name@key`: `error@5` for a k, `ap@3` for a class. Matrices, curves
        and vectors longer than `MOST_CLASSES` give nothing, and nor does a metric other than a `Meter` that
        no process has updated.
    """
    if isinstance(metric, MetricCollection):
        parts = [scalars(f"{name}@{key}", member) for key, member in metric.items(copy_state=False)]
        return {key: number for part in parts for key, number in part.items()}
    if isinstance(metric, Meter):
        result = metric.compute()
        if isinstance(metric, KeyedMeter) and isinstance(result, dict):
            result = {key.partition("@")[2]: item for key, item in result.items()}
        return _flatten(name, result)
    with pooled(metric) as seen:
        return _flatten(name, metric.compute()) if seen else {}


def _flatten(name: str, result: Any) -> dict[str, float]:
    if isinstance(result, Mapping):
        parts = [_flatten(f"{name}@{key}", item) for key, item in result.items()]
        return {key: number for part in parts for key, number in part.items()}
    if isinstance(result, tuple):
        # A headline with its companions, such as a mean and a deviation; or the parts of a curve.
        return _flatten(name, result[0]) if result and _is_number(result[0]) else {}
    if isinstance(result, list) and all(map(_is_number, result)):
        result = torch.tensor([float(item) for item in result], dtype=torch.float64)
    if _is_number(result):
        return {name: float(result)}
    if isinstance(result, Tensor) and result.ndim == 1 and len(result) <= MOST_CLASSES:
        return {f"{name}@{index}": float(number) for index, number in enumerate(result.tolist())}
    return {}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)
