"""Average precision for each class, and its mean."""

from typing import Any

from torch import Tensor

from . import plotting
from .arrays import Array, library, ratio
from .curves import CurveMeter
from .tallies import Tally


class APMeter(CurveMeter):
    """Each class's average precision, from 0 to 1, with ties and weights as in scikit-learn.

    Inputs have shape (..., C), or (N,) for one class, and scores may be on any scale. A NaN ranks last for a
    positive sample and first for a negative one. A class with no positive sample gets 0. With nothing seen,
    the vector is empty.

    Args:
        bins: Count each class's scores in this many equal bins from 0 to 1, in fixed memory, instead of
            storing them. `error_bound` then says how far the value can be from the exact one.
        logits: The scores are logits, to be binned by their sigmoid. Without `bins` it changes nothing.
        ignore_index: A target that marks elements to leave out.
        **kwargs: See `Meter`.
    """

    def _samples(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:-1] if len(shape) > 1 else shape

    def _summary(self, per_class: Array) -> Array:
        return per_class

    def compute(self) -> Tensor:
        """Give the value as a tensor."""
        return self._summary(self._per_class(_average_precision))

    def error_bound(self) -> Any:
        """Give the most by which binning can have moved the value, in the value's form."""
        slack = _slack if self.bins else lambda tally: tally.true[:, 0]
        return self._plain(self._summary(self._read(lambda: self._per_class(slack))))

    def plot(self, ax: Any = None) -> tuple[Any, Any]:  # type: ignore[override]
        """Draw each class's precision-recall curve, and give matplotlib's figure and axes."""
        lines = {
            f"Class {index}": (each.recall, each.precision) for index, each in enumerate(self.pr_curves())
        }
        return plotting.draw_curves(ax, lines, "Recall", "Precision", "steps-pre")


class mAPMeter(APMeter):
    """The mean of `APMeter`'s values over all classes, or 0 with nothing seen. The arguments are alike."""

    def _summary(self, per_class: Array) -> Array:
        return ratio(per_class.sum(), len(per_class), 0.0)


def _weighted_by_recall(tally: Tally, figures: Array) -> Array:
    true = tally.true
    return ratio(((true[:, 1:] - true[:, :-1]) * figures).sum(1), true[:, -1], 0.0)


def _precision(true: Array, false: Array) -> Array:
    predicted = true + false
    return true / (predicted + (predicted == 0))


def _average_precision(tally: Tally) -> Array:
    return _weighted_by_recall(tally, _precision(tally.true[:, 1:], tally.false[:, 1:]))


def _slack(tally: Tally) -> Array:
    """Bound each bin's precisions by putting its positives all before, or all after, its negatives."""
    _, true, false = tally
    binned = _precision(true[:, 1:], false[:, 1:])
    best = _precision(true[:, 1:], false[:, :-1])
    worst = 1 - _precision(false[:, 1:], true[:, :-1])
    return _weighted_by_recall(tally, library(true).maximum(best - binned, binned - worst))
