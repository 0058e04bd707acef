"""Confusion matrices, for samples with one class and with several labels."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._internal.arrays import as_tensor
from .arrays import Array, blocks, cast, concatenate, floating, is_float, largest, library, pick, ratio
from .base import Meter
from .classes import ClassMeter
from .inputs import Values
from .merging import Cells, State
from .plotting import Plot, draw_confusion

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _MatrixMeter(Meter):
    settings = ("k",)
    _built_in = True
    _count_type = "float64"
    matrix: Tensor

    def __init__(self, k: int, normalized: bool, class_names: Sequence[str] | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k = self._inputs.whole("k", k, least=2)
        self.normalized = normalized
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        if self.class_names is not None and (given := len(self.class_names)) != k:
            raise self._inputs.error(f"there are {given} class_names for k={k}; give one for each.")
        self.add_state("matrix", 0.0, "sum")  # It takes its shape from the first batch.

    def _wrong_width(self, output: Array) -> ValueError:
        return self._inputs.error(
            f"the output has shape {tuple(output.shape)} but k={self.k}; score k classes."
        )

    def compute(self) -> Tensor:
        """Return the matrix, with targets as rows and predictions as columns."""
        matrix = self.matrix.expand(self.k, self.k)
        if self.normalized:
            return ratio(matrix, matrix.sum(1, keepdim=True))
        return cast(matrix, self._count_type, copy=True)

    def plot(self, val: Tensor | None = None, ax: "Axes | None" = None) -> Plot:
        """Draw the matrix, or the one given as `val`, and return matplotlib's figure and axes."""
        return draw_confusion(ax, self.compute() if val is None else val, self.class_names)


class ConfusionMeter(_MatrixMeter, ClassMeter):
    """A k by k matrix that counts each target (row) against each prediction (column).

    The prediction is the best-scored class. A tie or a NaN never counts in the target's favour, so the
    diagonal agrees with `ClassErrorMeter`. With nothing seen, the matrix is all zeros.

    Args:
        k: The number of classes.
        normalized: Divide each row that has samples by its sum.
        class_names: The names of the classes, for plots and logs.
        ignore_index: A target that marks samples to leave out, as in torch's criteria.
        class_dim: The output's axis of classes, as in `ClassErrorMeter`.
        logits: Whether a single score for two classes is a logit, as in `ClassErrorMeter`.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.ConfusionMeter(2)
        >>> meter.add([[0.9, 0.1], [0.6, 0.4]], [0, 1])
        >>> meter.value().tolist()
        [[1, 0], [1, 0]]
    """

    _count_type = "int64"

    def __init__(
        self,
        k: int,
        normalized: bool = False,
        *,
        class_names: Sequence[str] | None = None,
        ignore_index: int | None = -100,
        class_dim: int | None = None,
        logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            k,
            normalized,
            class_names,
            ignore_index=ignore_index,
            class_dim=class_dim,
            logits=logits,
            **kwargs,
        )

    def update(self, output: Values, target: Values) -> None:
        """Take in what `ClassErrorMeter` takes, or a vector of predicted classes as integers."""
        (scores, labels), k = self._inputs.read(output, target), self.k
        part: State = {}
        if scores.ndim < 2 and scores.shape == labels.shape and not is_float(scores):
            predicted = cast(scores.reshape(-1), "int64")
            self._inputs.require(predicted, 0, k - 1, f"a prediction is {{}} but k={k}; classes start at 0.")
            predicted = predicted.clip(0, k - 1)
            labels, scored = self._labels(labels.reshape(-1), k)
        else:
            if k > 2 and scores.shape == labels.shape == (k,):
                scores, labels = scores[None], labels[None]
            rows, labels, part = self._rows(scores, labels)
            if rows.shape[1] != k and len(rows):
                raise self._wrong_width(scores)
            labels, scored = self._labels(labels, k)
            predicted = concatenate([_predictions(rows[x], labels[x]) for x in blocks(rows)])
        weights = None if scored is None else cast(scored, "float64")
        self._accumulate({**part, "matrix": Cells((k, k), labels * k + predicted, weights)})


def _predictions(scores: Array, target: Array) -> Array:
    """Return the target where it beats every other class, and elsewhere the first of the best others."""
    scores = floating(scores)
    top, rival = _best_rivals(scores, target)
    # Where all other scores are -inf, the first class is found even if it is the target.
    rival += rival == target
    return library(scores).where(pick(scores, target) > top, target, rival)


def _best_rivals(scores: Array, target: Array) -> tuple[Array, Array]:
    """Return the value and the class of each row's first highest score, or first NaN, beside the target's."""
    if isinstance(scores, Tensor):
        return scores.scatter(1, target[:, None], -math.inf).max(1)
    rows, k = scores.shape
    if k < 64 and rows > 512:  # Many short rows are searched column by column.
        columns = scores.T.copy()
        columns.put(target * rows + np.arange(rows), -math.inf)
        if not np.isnan(top := columns.max(0)).any():
            countdown = np.arange(k, 0, -1, dtype=np.uint8)[:, None]
            return top, k - ((columns == top).view(np.uint8) * countdown).max(0).astype(np.int64)
    rivals, starts = scores.copy(), np.arange(0, scores.size, k)
    rivals.put(starts + target, -math.inf)
    rival = rivals.argmax(1)
    return rivals.take(starts + rival), rival


class MultiLabelConfusionMeter(_MatrixMeter):
    """A k by k confusion matrix for samples with any number of labels.

    A sample with m labels is predicted to have its m best-scored ones. Each hit adds 1 on the diagonal, and
    each missed label spreads 1 evenly over the wrong predictions, in its own row. A tie or a NaN never
    counts in a label's favour. With nothing seen, the matrix is all zeros.

    Args:
        k: The number of classes.
        normalized: Divide each row that has samples by its sum.
        class_names: The names of the classes, for plots and logs.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.MultiLabelConfusionMeter(3)
        >>> meter.add([[0.9, 0.1, 0.5]], [[1, 1, 0]])
        >>> meter.value().tolist()
        [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """

    def __init__(
        self, k: int, normalized: bool = True, *, class_names: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(k, normalized, class_names, **kwargs)

    def update(self, output: Values, target: Values) -> None:
        """Take in scores and targets of 0 and 1, both of shape (..., k)."""
        scores, labels = self._inputs.matching(output, target)
        if scores.shape[-1:] != (self.k,) and scores.shape != (0,):
            raise self._wrong_width(scores)
        labels = self._inputs.binary(labels.reshape(-1, self.k))[0]
        chosen = _choose(self._inputs.scores(scores.reshape(-1, self.k), labels), labels)
        wrong, missed = chosen & ~labels, as_tensor(labels & ~chosen).T.double()
        # On the host, a sparse product costs in proportion to the misses.
        missed = missed if isinstance(labels, Tensor) else missed.to_sparse()
        matrix = missed @ as_tensor(ratio(wrong, wrong.sum(1)[:, None]))
        matrix.diagonal().add_(as_tensor((labels & chosen).sum(0)))
        self._accumulate({"matrix": matrix})


def _choose(scores: Array, labels: Array) -> Array:
    """Mark as many of each row's best scores as it has labels. Among equals, wrong classes come first."""
    wanted = labels.sum(1)
    cutoff = pick(largest(scores, scores.shape[1]), (wanted - 1).clip(0))[:, None]
    above, tied = scores > cutoff, scores == cutoff
    wrong = (tied & ~labels).cumsum(1)
    position = library(scores).where(labels, wrong[:, -1:] + (tied & labels).cumsum(1), wrong)
    return above | (tied & (position <= (wanted - above.sum(1))[:, None]))
