"""The running sums of a stage's loss and of its parts."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .loss import Weight

Sums = dict[str, list[float]]
"""By name: the sum of value times weight, and the sum of weights."""

_MOST_UNREAD = 1000


class Entry(NamedTuple):
    """One mean of one batch. Its name is "loss", or "loss/" and a part's."""

    name: str
    value: Weight
    weight: Weight
    step: int


def refuse_non_finite(loss: float, step: int) -> None:
    """Raise if a training loss is NaN or infinite."""
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"The training loss is {loss} at step {step}; earlier checkpoints are intact. Look for NaN in "
            "the data, lower the learning rate, or set the Trainer's gradient_clip_val."
        )


class LossTotals:
    """This process's weighted sums, over the epoch and since the last report.

    Losses on a GPU are kept there and read together at `settle`, so that a step never waits for the device.
    """

    def __init__(self, must_be_finite: bool) -> None:
        self.must_be_finite = must_be_finite
        self.epoch: Sums = {}
        self.recent: Sums = {}
        self._unread: list[Entry] = []

    def add(self, entry: Entry) -> None:
        """Add a batch's mean."""
        if any(isinstance(number, Tensor) and not number.is_cpu for number in entry[1:3]):
            self._unread.append(entry)
            if len(self._unread) >= _MOST_UNREAD:
                self.settle()
        else:
            self._enter(entry.name, float(entry.value), float(entry.weight), entry.step)

    def settle(self) -> None:
        """Read the means that are still on the device."""
        unread, self._unread = self._unread, []
        if unread:
            names, values, weights, steps = zip(*unread, strict=True)
            for entry in zip(names, _numbers(values), _numbers(weights), steps, strict=True):
                self._enter(*entry)

    def _enter(self, name: str, value: float, weight: float, step: int) -> None:
        if weight == 0:
            return
        if self.must_be_finite and name == "loss":
            refuse_non_finite(value, step)
        for sums in (self.epoch.setdefault(name, [0.0, 0.0]), self.recent.setdefault(name, [0.0, 0.0])):
            sums[0] += value * weight
            sums[1] += weight

    def take_recent(self) -> Sums:
        """Return the sums since the last such call."""
        self.settle()
        recent, self.recent = self.recent, {}
        return recent


def merged(parts: Iterable[Sums]) -> Sums:
    """Add up the sums of several processes."""
    total: Sums = {}
    for part in parts:
        for name, (weighted, weight) in part.items():
            before = total.get(name, [0.0, 0.0])
            total[name] = [before[0] + weighted, before[1] + weight]
    return total


def means(parts: Iterable[Sums]) -> dict[str, float]:
    """Return each name's mean over the sums of several processes."""
    return {name: weighted / weight for name, (weighted, weight) in merged(parts).items() if weight}


def _numbers(values: tuple[Weight, ...]) -> list[float]:
    on_device = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    read = iter(torch.stack(on_device).tolist() if on_device else ())
    return [
        next(read) if isinstance(value, Tensor) and not value.is_cpu else float(value) for value in values
    ]
