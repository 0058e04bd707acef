"""The areas under the ROC curve and under the precision-recall curve."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .arrays import Array, dot, ratio
from .curves import CurveMeter, rates
from .plotting import Plot, draw_curves
from .tallies import Tally

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NOTHING = Tally(np.full(1, math.inf), np.zeros(1), np.zeros(1))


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

    Example:
        >>> meter = tnl.AUCMeter()
        >>> meter.add([0.2, 0.5, 0.5, 0.8], [0, 0, 1, 1])
        >>> area, tpr, fpr = meter.value()
        >>> area
        0.875
    """

    def _samples(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def compute(self) -> Tensor:
        """Return the area as a tensor."""
        return self._tensors(_area(next(self._tallies(), _NOTHING)))

    def value(self) -> tuple[float, Tensor, Tensor]:
        """Return the area, and the curve's true and false positive rates at falling thresholds."""
        (tally,) = self._all_tallies() or [_NOTHING]
        fpr, tpr = self._tensors(rates(tally))
        return _area(tally), tpr, fpr

    def error_bound(self) -> float:
        """Return the most by which binning can have moved the area: half the share of pairs in one bin."""
        if self.bins is None:
            return 0.0
        _, true, false = next(iter(self._all_tallies()), _NOTHING)
        return float(ratio(dot(np.diff(true), np.diff(false)), 2 * true[-1] * false[-1]))

    def plot(self, ax: "Axes | None" = None) -> Plot:  # type: ignore[override]
        """Draw the ROC curve, and return matplotlib's figure and axes."""
        area, tpr, fpr = self.value()
        lines = {} if math.isnan(area) else {f"AUC {area:.3f}": (fpr, tpr)}
        return draw_curves(ax, lines, "False positive rate", "True positive rate")


@np.errstate(invalid="ignore")
def _area(tally: Tally) -> float:
    _, true, false = tally
    widths = np.diff(false)
    return float((dot(widths, true[1:]) + dot(widths, true[:-1])) / (2 * true[-1] * false[-1]))


class APMeter(CurveMeter):
    """Each class's average precision, from 0 to 1, with ties and weights as in scikit-learn.

    Inputs have shape (..., C), or (N,) for one class. A class with no positive sample gets 0. With nothing
    seen, the vector is empty. Scores follow the rules of `AUCMeter`.

    Args:
        **kwargs: `bins`, `logits`, `ignore_index` and the others of `AUCMeter`.

    Example:
        >>> meter = tnl.APMeter()
        >>> meter.add([[0.9, 0.8], [0.1, 0.3]], [[1, 0], [0, 1]])
        >>> meter.value().tolist()
        [1.0, 0.5]
    """

    def _samples(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:-1] if len(shape) > 1 else shape

    def _summary(self, per_class: list[float]) -> Array:
        return np.array(per_class)

    def compute(self) -> Tensor:
        """Return the value as a tensor."""
        per_class = [_by_recall(x, x.true[1:] / (x.true + x.false)[1:]) for x in self._tallies()]
        return self._tensors(self._summary(per_class))

    def error_bound(self) -> Any:
        """Return the most by which binning can have moved the value, in the value's form."""
        bound = self._summary(self._read(lambda: [_slack(x) if self.bins else 0.0 for x in self._tallies()]))
        return bound if isinstance(bound, float) else self._tensors(bound)

    def plot(self, ax: "Axes | None" = None) -> Plot:  # type: ignore[override]
        """Draw each class's precision-recall curve, and return matplotlib's figure and axes."""
        lines = {f"Class {index}": (x.recall, x.precision) for index, x in enumerate(self.pr_curves())}
        return draw_curves(ax, lines, "Recall", "Precision", "steps-pre")


class mAPMeter(APMeter):
    """The mean of `APMeter`'s values over all classes, or 0 with nothing seen. The arguments are alike.

    Example:
        >>> meter = tnl.mAPMeter()
        >>> meter.add([[0.9, 0.8], [0.1, 0.3]], [[1, 0], [0, 1]])
        >>> meter.value()
        0.75
    """

    def _summary(self, per_class: list[float]) -> float:
        return sum(per_class) / max(1, len(per_class))


def _by_recall(tally: Tally, precisions: np.ndarray) -> float:
    """Return the mean of a number for each threshold, weighted by the recall that the threshold adds."""
    return float(ratio(dot(np.diff(tally.true), precisions), tally.true[-1]))


def _slack(tally: Tally) -> float:
    """Bound each bin's precisions by putting its positives all before, or all after, its negatives."""
    _, true, false = tally
    binned = true[1:] / (true + false)[1:]
    best = ratio(true[1:], true[1:] + false[:-1])
    worst = 1 - ratio(false[1:], false[1:] + true[:-1])
    return _by_recall(tally, np.maximum(best - binned, binned - worst))
