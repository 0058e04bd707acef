"""The area under the ROC curve."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from . import plotting
from .arrays import Array, dot, ratio
from .curves import CurveMeter, rates
from .tallies import Tally


class AUCMeter(CurveMeter):
    """The chance that a positive sample scores above a negative one, with ties counting half.

    Every element of the input is a sample, and scores may be on any scale. A NaN ranks last for a positive
    sample and first for a negative one. Without samples of both kinds, the area is NaN.

    Args:
        bins: Count scores in this many equal bins from 0 to 1, in fixed memory, instead of storing them.
            `error_bound` then says how far the area can be from the exact one.
        logits: The scores are logits, to be binned by their sigmoid. Without `bins` it changes nothing.
        ignore_index: A target that marks samples to leave out.
        **kwargs: See `Meter`.
    """

    def _samples(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def compute(self) -> Tensor:
        """Give the area as a tensor."""
        return _area(next(self._tallies(), _NOTHING))

    def value(self) -> tuple[float, Tensor, Tensor]:
        """Give the area, and the curve's true and false positive rates at falling thresholds."""
        (points,) = self._read(self._points) or [_NOTHING]
        fpr, tpr = self._tensors(rates(points))
        return float(_area(points)), tpr, fpr

    def error_bound(self) -> float:
        """Give the most by which binning can have moved the area: half the share of pairs in one bin."""
        if self.bins is None:
            return 0.0
        _, true, false = next(iter(self._read(self._points)), _NOTHING)
        pairs = (true[1:] - true[:-1]) * (false[1:] - false[:-1])
        return float(ratio(pairs.sum(), 2 * true[-1] * false[-1], 0.0))

    def plot(self, ax: Any = None) -> tuple[Any, Any]:  # type: ignore[override]
        """Draw the ROC curve, and give matplotlib's figure and axes."""
        area, tpr, fpr = self.value()
        lines = {} if math.isnan(area) else {f"AUC {area:.3f}": (fpr, tpr)}
        return plotting.draw_curves(ax, lines, "False positive rate", "True positive rate", "default")


_NOTHING = Tally(np.full(1, math.inf), np.zeros(1), np.zeros(1))


def _area(tally: Tally) -> Array:
    true, false = tally.true.reshape(-1), tally.false.reshape(-1)
    widths = false[1:] - false[:-1]
    return ratio(dot(widths, true[1:]) + dot(widths, true[:-1]), 2 * true[-1] * false[-1])
