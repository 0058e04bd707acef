"""The running sums of a stage's loss."""

import math

import torch
from torch import Tensor

from .criteria import Weight

_MOST_PENDING = 1000


class Ledger:
    """Weighted sums of the loss, over the epoch and since the last report.

    Losses on a GPU are kept there and read together at `settle`, so that a step never waits for the device.

    Attributes:
        epoch: The sum of loss times weight, and the sum of weights.
        recent: The same since `take_recent`.
    """

    def __init__(self, must_be_finite: bool) -> None:
        self.must_be_finite = must_be_finite
        self.epoch = [0.0, 0.0]
        self.recent = [0.0, 0.0]
        self._pending: list[tuple[int, Weight, Weight]] = []

    def add(self, step: int, loss: Weight, weight: Weight) -> None:
        """Add a batch's mean loss."""
        if isinstance(loss, Tensor) and not loss.is_cpu:
            self._pending.append((step, loss, weight))
            if len(self._pending) >= _MOST_PENDING:
                self.settle()
        else:
            self._enter(step, float(loss), float(weight))

    def settle(self) -> None:
        """Read the losses that are still on the device."""
        pending, self._pending = self._pending, []
        if pending:
            steps, losses, weights = zip(*pending, strict=True)
            for entry in zip(steps, _numbers(losses), _numbers(weights), strict=True):
                self._enter(*entry)

    def _enter(self, step: int, loss: float, weight: float) -> None:
        if weight == 0:
            return
        if self.must_be_finite and not math.isfinite(loss):
            raise FloatingPointError(
                f"The training loss is {loss} at step {step}; earlier checkpoints are intact. Look for NaN "
                "in the data, lower the learning rate, or set the Trainer's gradient_clip_val."
            )
        for sums in (self.epoch, self.recent):
            sums[0] += loss * weight
            sums[1] += weight

    def take_recent(self) -> float | None:
        """Give the mean since the last such call, or None if nothing was scored."""
        self.settle()
        (weighted, weight), self.recent = self.recent, [0.0, 0.0]
        return weighted / weight if weight else None


def _numbers(values: tuple[Weight, ...]) -> list[float]:
    on_device = [value for value in values if isinstance(value, Tensor)]
    read = iter(torch.stack(on_device).tolist() if on_device else ())
    return [next(read) if isinstance(value, Tensor) else value for value in values]
