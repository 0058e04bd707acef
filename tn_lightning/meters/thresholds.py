"""Precision and recall at fixed thresholds."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from .arrays import Array, count, library, ratio
from .inputs import Values
from .keyed import KeyedMeter


class _ThresholdMeter(KeyedMeter):
    settings = ("thresholds", "per_class", "logits")
    higher_is_better = True
    _among: ClassVar[Literal["predicted", "relevant"]]

    def __init__(
        self,
        thresholds: float | Iterable[float] = (0.5,),
        per_class: bool = False,
        *,
        logits: bool = False,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.thresholds = self._read_keys("thresholds", thresholds, self._probability)
        self.per_class, self.logits = per_class, logits
        self.ignore_index = self._inputs.index("ignore_index", ignore_index)
        self._columns = ("classes", 0) if per_class else None
        self._cuts = [
            (f"hits_{index}", f"{self._among}_{index}", _logit(threshold) if logits else threshold)
            for index, threshold in enumerate(self.thresholds)
        ]
        for hits, total, _ in self._cuts:
            self.add_state(hits, 0, "sum")
            self.add_state(total, 0, "sum")

    def _probability(self, name: str, value: object) -> float:
        if not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise self._inputs.error(f"{name} is {value!r}; thresholds are probabilities, from 0 to 1.")
        return float(value)

    def update(self, output: Values, target: Values) -> None:
        """Take in scores and targets of 0 and 1, both of shape (..., C)."""
        scores, labels = self._inputs.matching(output, target, column=True)
        labels, ignored = self._inputs.binary(labels, self.ignore_index)
        if not self.logits:
            self._inputs.probabilities(scores, ignored)
        scores, part = self._inputs.scores(scores, labels), {}
        tally = _count_columns if self.per_class else count
        for hits, total, cut in () if 0 in scores.shape else self._cuts:
            positive = scores >= cut if ignored is None else (scores >= cut) & ~ignored
            part[hits] = tally(positive & labels)
            part[total] = tally(positive if self._among == "predicted" else labels)
        self._accumulate(part)

    def value(self, k: float | None = None, *, threshold: float | None = None) -> Any:
        """Return a dict from each threshold to its result, or the result for one threshold alone."""
        return super().value(k if threshold is None else threshold)

    def _results(self) -> list[Tensor]:
        results = [ratio(100 * getattr(self, hits), getattr(self, total)) for hits, total, _ in self._cuts]
        return [x.new_zeros(0) if self.per_class and not x.ndim else x for x in results]


class PrecisionMeter(_ThresholdMeter):
    """The percentage of positive predictions that are right, or 0 if there are none.

    A score at or above the threshold is a positive prediction. A NaN is a wrong prediction.

    Args:
        thresholds: Probabilities, from 0 to 1.
        per_class: Return a vector with one result for each class, which is empty with nothing seen.
        logits: The scores are logits. Otherwise a score outside 0 to 1 is an error.
        ignore_index: A target that marks elements to leave out.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.PrecisionMeter([0.5, 0.8])
        >>> meter.add([0.9, 0.6, 0.1], [1, 0, 1])
        >>> meter.value()
        {0.5: 50.0, 0.8: 100.0}
    """

    _label = "precision"
    _among = "predicted"


class RecallMeter(_ThresholdMeter):
    """The percentage of positive targets that are predicted, or 0 if there are none.

    A score at or above the threshold is a positive prediction. A NaN is a wrong prediction.

    Args:
        thresholds: Probabilities, from 0 to 1.
        per_class: Return a vector with one result for each class, which is empty with nothing seen.
        **kwargs: `logits`, `ignore_index` and the others of `PrecisionMeter`.

    Example:
        >>> meter = tnl.RecallMeter()
        >>> meter.add([0.9, 0.6, 0.1], [1, 0, 1])
        >>> meter.value()
        {0.5: 50.0}
    """

    _label = "recall"
    _among = "relevant"


def _count_columns(mask: Array) -> Array:
    rows = mask.reshape(-1, mask.shape[-1] if mask.ndim else 1)
    if library(rows) is torch or len(rows) >= 1 << 16:
        return rows.sum(0)
    return rows.view("uint8").sum(0, dtype="uint16").astype("int64")  # Narrow sums are faster.


def _logit(probability: float) -> float:
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))
