"""The confusion matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from . import plotting
from .arrays import Array, blocks, cast, concatenate, floating, is_float
from .buffered import BufferedMeter
from .checked import CheckedMeter
from .classes import NARROW, ClassMeter, own_scores
from .merging import Cells, State, add_cells


class MatrixMeter(CheckedMeter):
    """A meter whose value is a k by k matrix of counts."""

    settings = ("k",)
    _count_type = "float64"

    def __init__(self, k: int, normalized: bool, class_names: Sequence[str] | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k = self._whole("k", k, least=2)
        self.normalized = normalized
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        if self.class_names is not None and len(self.class_names) != k:
            raise self._error(f"there are {len(self.class_names)} class_names for k={k}; give one for each.")
        self.matrix: Array | None
        self._declare("matrix", None, add_cells)

    def _check_width(self, output: Array) -> None:
        if output.shape[-1:] != (self.k,) and output.shape != (0,):
            shape = tuple(output.shape)
            raise self._error(f"the output has shape {shape} but k={self.k}; its last axis must have size k.")

    def compute(self) -> Tensor:
        """Give the matrix, with targets as rows and predictions as columns."""
        matrix = np.zeros((self.k, self.k)) if self.matrix is None else self.matrix
        if self.normalized:
            sums = matrix.sum(1)[:, None]
            return matrix / (sums + (sums == 0))
        return cast(matrix, self._count_type, copy=True)

    def plot(self, val: Tensor | None = None, ax: Any = None) -> tuple[Any, Any]:
        """Draw the matrix, or the one given as `val`, and give matplotlib's figure and axes."""
        return plotting.draw_confusion(ax, self.compute() if val is None else val, self.class_names)


class ConfusionMeter(MatrixMeter, ClassMeter, BufferedMeter):
    """A k by k matrix that counts each target (row) against each prediction (column).

    The prediction is the best-scored class. A tie or a NaN never counts in the target's favour, so the
    diagonal agrees with `ClassErrorMeter`. With nothing seen, the matrix is all zeros.

    Args:
        k: The number of classes.
        normalized: Divide each row that has samples by its sum.
        class_names: The names of the classes, for plots and logs.
        ignore_index: A target that marks samples to leave out, as in torch's criteria.
        **kwargs: See `Meter`.
    """

    _count_type = "int64"

    def __init__(
        self,
        k: int,
        normalized: bool = False,
        *,
        class_names: Sequence[str] | None = None,
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        super().__init__(k, normalized, class_names, ignore_index=ignore_index, **kwargs)

    def update(self, output: Any, target: Any) -> None:
        """Take in scores of shape (..., k), and classes of shape (...) or one-hot rows.

        The output may also be a vector of predicted classes, as integers.
        """
        output, target = self._pair(output, target)
        if output.ndim < 2 and output.shape == target.shape and not is_float(output):
            return self._submit(output.reshape(-1), target.reshape(-1))
        self._check_width(output)
        if output.shape == target.shape == (self.k,):
            output, target = output[None], target[None]
        return self._submit(*self._rows(output, target))

    def _check(self, output: Array, target: Array, *weight: Array) -> None:
        self._labels(target, self.k)
        if output.ndim == 1:
            self._given(output)

    def _given(self, predicted: Array) -> Array:
        k, predicted = self.k, cast(predicted, "int64")
        self._require(predicted, 0, k - 1, f"a prediction is {{}} but k={k}; classes run from 0 to {k - 1}.")
        return predicted.clip(0, k - 1)

    def _count(self, output: Array, target: Array, *weight: Array) -> State:
        target, scored = self._labels(target, self.k)
        if output.ndim == 1:
            predicted = self._given(output)
        else:
            predicted = concatenate([_predictions(output[block], target[block]) for block in blocks(output)])
        weights = None if scored is None else cast(scored, "float64")
        return {"matrix": Cells((self.k, self.k), target * self.k + predicted, weights)}


def _predictions(scores: Array, target: Array) -> Array:
    """Give the target where it beats every other class, and elsewhere the first of the best others."""
    scores = floating(scores)
    rival, top = _best_rivals(scores, target)
    # Where all other scores are -inf, the first class is found even if it is the target.
    rival += rival == target
    return rival + (own_scores(scores, target) > top) * (target - rival)


def _best_rivals(scores: Array, target: Array) -> tuple[Array, Array]:
    """Give the place and the value of each row's first highest score, or first NaN, beside the target's."""
    if isinstance(scores, Tensor):
        top, rival = scores.scatter(1, target[:, None], -math.inf).max(1)
        return rival, top
    rows, k = scores.shape
    if k < NARROW and rows > 512:
        columns = scores.T.copy()
        columns.ravel()[target * rows + np.arange(rows)] = -math.inf
        top = columns.max(0)
        if not np.isnan(top).any():
            countdown = np.arange(k, 0, -1, dtype=np.uint8)[:, None]
            return k - ((columns == top).view(np.uint8) * countdown).max(0).astype(np.int64), top
    rivals, starts = scores.copy(), np.arange(0, scores.size, k)
    rivals.ravel()[starts + target] = -math.inf
    rival = rivals.argmax(1)
    return rival, rivals.take(starts + rival)
