"""Means and deviations of values such as losses."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .._internal.arrays import as_tensor
from .arrays import Array, cast, dot, library, stack
from .base import Meter
from .inputs import LARGEST, Values


class _MomentMeter(Meter):
    reads = "loss"
    _built_in = True

    def _moments(self) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def compute(self) -> Tensor:
        """Return the mean as a tensor."""
        return self._moments()[0]

    def value(self) -> tuple[float, float]:
        """Return the mean and the unbiased standard deviation."""
        mean, deviation = self._read(self._moments)
        return float(mean), float(deviation)


class AverageValueMeter(_MomentMeter):
    """The weighted mean of all values, and their unbiased standard deviation.

    A weight of n counts like n copies of the value, and a value of weight 0 is left out even if it is NaN.
    The mean of nothing is NaN, and so is the deviation until the weights add up to more than 1.

    Args:
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.AverageValueMeter()
        >>> meter.add(6.0, n=3)
        >>> meter.add(2.0)
        >>> meter.value()
        (5.0, 2.0)
    """

    groups: list[Tensor]
    """For some values each: their total weight, their mean, and the weighted squared distances from it."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("groups", [], "cat")

    def update(self, value: Values, n: Values = 1) -> None:
        """Take in a value or an array of values, with one weight `n` for each, or an array of weights."""
        if isinstance(n, (int, float)) and 0 <= n <= LARGEST:
            if (number := _number(value)) is not None:
                group = np.array((n, number, 0.0))
            else:
                group = stack(_summarise(float(n), cast(self._inputs.read(value)[0], "float64")))
        else:
            values, weights = self._inputs.read(value, n)
            if (
                weights.ndim
                and weights.shape != values.shape
                and math.prod(weights.shape + values.shape) != 1
            ):
                raise self._inputs.error(
                    f"the values have shape {tuple(values.shape)} but the weights {tuple(weights.shape)}; "
                    "give one weight, or one for each value."
                )
            group = stack(_summarise(self._inputs.weights(weights), cast(values, "float64")))
        self._accumulate({"groups": [group]})
        if len(self._states["groups"]) > 256:
            self.groups = [stack(self._folded())]

    def _folded(self) -> tuple[Tensor, Tensor, Tensor]:
        weights, means, squares = as_tensor(stack(self._states["groups"] or [np.zeros(3)])).T
        weight, mean, between = _summarise(weights, means)
        return weight, mean, between + squares.where(weights > 0, 0).sum()

    def _moments(self) -> tuple[Tensor, Tensor]:
        weight, mean, squares = self._folded()
        return mean, (squares / (weight - 1)).where(weight > 1, math.nan).sqrt()


def _number(value: Values) -> float | None:
    """Return a single value on the host, such as a loss, as a float."""
    if isinstance(value, Tensor):
        return None if value.ndim or value.is_cuda else float(value.item())
    return value if isinstance(value, float) else None


@np.errstate(all="ignore")
def _summarise(weights: Array, values: Array) -> tuple[Array, Array, Array]:
    """Describe float64 values in two passes, which keeps the deviation exact however large the mean is."""
    values = values.ravel()
    if not getattr(weights, "ndim", 0):
        mean = values.sum() / len(values)
        distances = values - mean
        return weights * len(values), mean, dot(distances, distances) * weights
    weights = weights.ravel()
    values, weight = library(values).where(weights > 0, values, 0), weights.sum()
    mean = dot(weights, values) / weight
    return weight, mean, dot(weights, (values - mean) ** 2)


class MovingAverageValueMeter(_MomentMeter):
    """The mean and the unbiased standard deviation of the last values.

    The deviation of one value is 0. With nothing seen, both are NaN. Several processes pool their windows.

    Args:
        window: How many values count.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.MovingAverageValueMeter(3)
        >>> meter.add([100.0, 1.0, 2.0, 3.0])
        >>> meter.value()
        (2.0, 1.0)
    """

    settings = ("window",)
    recent: Tensor

    def __init__(self, window: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window = self._inputs.whole("window", window)
        self.add_state("recent", np.zeros(0), "cat")

    def update(self, value: Values, n: Values = 1) -> None:
        """Take in a value, or an array of values in order. Each counts once, whatever `n` is."""
        number = _number(value)
        if number is None:
            values = cast(self._inputs.read(value)[0].reshape(-1)[-self.window :], "float64", copy=True)
        self._accumulate({"recent": values if number is None else np.array([number])})
        self._states["recent"] = self._states["recent"][-self.window :]

    def _moments(self) -> tuple[Tensor, Tensor]:
        count, mean, squares = _summarise(1.0, self.recent)
        return mean, (squares / max(1, count - 1)).sqrt() if count else mean
