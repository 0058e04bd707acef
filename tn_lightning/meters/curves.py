"""What AUC and average precision share: stored or binned scores, and the curves drawn from them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import as_array
from . import tallies
from .arrays import Array, cast, concatenate, library, ratio
from .base import Meter
from .inputs import Values
from .merging import Cells
from .tallies import Tally

_PLAIN, _WEIGHTED = ("scores", "kinds"), ("weighted_scores", "weighted_kinds", "weights")
"""The lists that store batches without weights, and batches with them."""


class ROCCurve(NamedTuple):
    """False and true positive rates at falling thresholds, from (0, 0) to (1, 1)."""

    fpr: Tensor
    tpr: Tensor
    thresholds: Tensor


class PRCurve(NamedTuple):
    """Precision and recall at falling thresholds, starting from a precision of 1 at a recall of 0."""

    precision: Tensor
    recall: Tensor
    thresholds: Tensor


class PRCounts(NamedTuple):
    """The weights of the four outcomes, each of shape (classes, thresholds), at rising thresholds."""

    tp: Tensor
    fp: Tensor
    tn: Tensor
    fn: Tensor


class CurveMeter(Meter):
    """A meter of how well scores rank targets of 1 above targets of 0. Results are worked out on the host."""

    settings = ("bins", "logits")
    higher_is_better = True
    _built_in = True

    counts: Tensor
    """(classes, 3, bins): the weight of each kind of sample in each bin."""

    def __init__(
        self, *, bins: int | None = None, logits: bool = False, ignore_index: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.bins = None if bins is None else self._inputs.whole("bins", bins)
        self.logits, self.ignore_index = logits, self._inputs.index("ignore_index", ignore_index)
        self._columns = "classes", 0 if bins else 1
        if bins:
            self.add_state("counts", 0.0, "sum")
        for name in () if bins else (*_PLAIN, *_WEIGHTED):
            self.add_state(name, [], "cat")

    def _samples(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the axes of an input that list samples. The one after them, if any, lists classes."""
        raise NotImplementedError

    def update(self, output: Values, target: Values, weight: Values | None = None) -> None:
        """Take in scores and targets of 0 and 1, of one shape, and optionally a weight for each sample."""
        scores, labels = self._inputs.matching(output, target, column=True)
        samples, weights = self._samples(tuple(scores.shape)), None
        if weight is not None:
            scores, labels, weights = self._inputs.read(scores, labels, weight)
            weights = self._sample_weights(weights, samples)
        if 0 in scores.shape:
            return self._accumulate({})
        scores, xp = scores.reshape(math.prod(samples), -1), library(scores)
        labels, ignored = self._inputs.binary(labels.reshape(scores.shape), self.ignore_index)
        if self.bins and not self.logits:
            self._inputs.probabilities(scores, ignored)
        scores, kinds = self._inputs.scores(scores, labels), labels.view(xp.uint8)
        if ignored is not None:
            kinds = kinds + cast(ignored, "uint8") * tallies.IGNORED
        if self.bins:
            return self._accumulate({"counts": self._binned(scores, kinds, weights, self.bins)})
        names = _PLAIN if weights is None else _WEIGHTED
        batch = xp.asarray(scores, copy=True), kinds, weights
        self._accumulate({name: [array] for name, array in zip(names, batch, strict=False)})
        for chunks in map(self._states.__getitem__, names):
            if len(chunks) >= 32 and len(chunks[-32]) < 4096:  # A tensor's overhead is that of 100 scores.
                chunks[-32:] = [concatenate(chunks[-32:])]
        return None

    def _sample_weights(self, weight: Array, samples: tuple[int, ...]) -> Array:
        if weight.ndim and samples not in (weight.shape, (*weight.shape, 1)):
            raise self._inputs.error(
                f"the weights have shape {tuple(weight.shape)} but the samples {samples}; "
                "give one weight, or one for each sample."
            )
        return self._inputs.weights(library(weight).broadcast_to(weight.ravel(), (math.prod(samples),)))

    def _binned(self, scores: Array, kinds: Array, weights: Array | None, bins: int) -> Cells:
        scores, xp, classes = cast(scores, "float64"), library(scores), scores.shape[1]
        if self.logits:
            scores = xp.tanh(scores / 2) / 2 + 0.5
        positions = cast((scores * bins).clip(0, bins - 1), "int64")
        positions += (xp.arange(classes, device=scores.device) * 3 + kinds) * bins
        if weights is not None:
            weights = xp.broadcast_to(weights[:, None], positions.shape).reshape(-1)
        return Cells((classes, 3, bins), positions.reshape(-1), weights)

    def _tallies(self) -> Iterator[Tally]:
        """Yield each class's tally, or none with nothing seen."""
        if self.bins:
            edges = torch.arange(self.bins, dtype=torch.float64) / self.bins
            for counts in as_array(self.counts) if self.counts.ndim else ():
                yield tallies.from_bins(as_array(edges.logit() if self.logits else edges), counts)
            return
        state = {name: list(map(as_array, self._states[name])) for name in (*_PLAIN, *_WEIGHTED)}
        if state["scores"] or state["weights"]:
            scores, kinds = (np.concatenate(state[name] + state[f"weighted_{name}"]).T for name in _PLAIN)
            weights = None
            if state["weights"]:
                weights = np.concatenate([np.ones(sum(map(len, state["scores"]))), *state["weights"]])
            for own, kind in zip(scores, kinds, strict=True):
                yield tallies.from_scores(np.ascontiguousarray(own), np.ascontiguousarray(kind), weights)

    def _all_tallies(self) -> list[Tally]:
        return self._read(lambda: list(self._tallies()))

    def roc_curves(self) -> list[ROCCurve]:
        """Return each class's ROC curve. A rate is NaN if the class has no samples to measure it on."""
        return [ROCCurve(*self._tensors((*rates(x), x.thresholds))) for x in self._all_tallies()]

    def pr_curves(self) -> list[PRCurve]:
        """Return each class's precision-recall curve."""
        curves = []
        for thresholds, true, false in self._all_tallies():
            precision = np.append(1.0, true[1:] / (true + false)[1:])
            curves.append(PRCurve(*self._tensors((precision, ratio(true, true[-1]), thresholds))))
        return curves

    def pr_counts(self, thresholds: int = 127) -> PRCounts:
        """Count each class's outcomes at evenly spaced thresholds, over all processes.

        Args:
            thresholds: How many. They run from 0 to 1 if all scores lie there, and otherwise from the lowest
                finite score to the highest. A binned score is its bin's lower edge.

        Returns:
            The counts, where a score at or above a threshold is positive.
        """
        steps, classes = self._inputs.whole("thresholds", thresholds, least=2), self._all_tallies()
        finite = np.concatenate([[], *(each.thresholds[np.isfinite(each.thresholds)] for each in classes)])
        inside = not len(finite) or (finite.min() >= 0 and finite.max() <= 1)
        cuts = np.linspace(0, 1, steps) if inside else np.linspace(finite.min(), finite.max(), steps)
        counts = np.zeros((4, len(classes), steps))
        for index, (scores, true, false) in enumerate(classes):
            reached = np.searchsorted(-scores[1:], -cuts.astype(scores.dtype), side="right")
            hits, alarms = true[reached], false[reached]
            counts[:, index] = hits, alarms, false[-1] - alarms, true[-1] - hits
        return PRCounts(*self._tensors(tuple(counts)))


@np.errstate(invalid="ignore")
def rates(tally: Tally) -> tuple[Array, Array]:
    """Return one class's false and true positive rates."""
    return tally.false / tally.false[-1], tally.true / tally.true[-1]
