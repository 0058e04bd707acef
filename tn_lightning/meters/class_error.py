"""Top-k classification error."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import as_tensor
from .arrays import Array, blocks, count, floating, pick, quotient
from .classes import ClassMeter
from .inputs import Values
from .keyed import KeyedMeter


class ClassErrorMeter(ClassMeter, KeyedMeter):
    """The percentage of samples whose target is not among the k best-scored classes.

    A tie or a NaN never counts in the target's favour. With nothing seen, the results are NaN.

    Args:
        topk: The values of k.
        accuracy: Return 100 minus the error.
        ignore_index: A target that marks samples to leave out, as in torch's criteria.
        class_dim: The output's axis of classes. It is needed where both axis 1 and the last one would fit.
        logits: Whether a single score for two classes is a logit or a probability. If None it is a logit,
            and the result is refused while all scores could be probabilities.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.ClassErrorMeter(topk=[1, 2])
        >>> meter.add([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [1, 1])
        >>> meter.value()
        {1: 50.0, 2: 0.0}
    """

    settings = ("topk",)
    count: Tensor

    def __init__(
        self,
        topk: int | Iterable[int] = (1,),
        accuracy: bool = False,
        *,
        ignore_index: int | None = -100,
        class_dim: int | None = None,
        logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_index, class_dim, logits, **kwargs)
        self.topk = self._read_keys("topk", topk, self._inputs.whole)
        self.accuracy = accuracy
        self._label = "accuracy" if accuracy else "error"
        for name in ("count", *(f"hits_{k}" for k in self.topk)):
            self.add_state(name, 0, "sum")

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        """True for accuracy, False for error."""
        return self.accuracy

    def update(self, output: Values, target: Values) -> None:
        """Take in scores of shape (..., C) or (N, C, ...), and classes or one-hot rows."""
        scores, labels, part = self._rows(*self._inputs.read(output, target))
        rows, classes = scores.shape
        if rows and classes < self.topk[-1]:
            raise self._inputs.error(f"topk has {self.topk[-1]} but there are {classes} classes; lower topk.")
        labels, scored = self._labels(labels, classes)
        own = pick(scores, labels)
        below = _count_below(scores, own[:, None])
        for k in self.topk:
            hits = below >= classes - k if k < classes else own == own
            part[f"hits_{k}"] = count(hits if scored is None else hits & scored)
        part["count"] = rows if scored is None else count(scored)
        self._accumulate(part)

    def _results(self) -> list[Array]:
        total = self._states["count"]
        hits = [self._states[f"hits_{k}"] for k in self.topk]
        return [quotient(100 * (each if self.accuracy else total - each), total) for each in hits]


def _count_below(scores: Array, own: Array) -> Array:
    """Count each row's scores that are strictly below `own`. A NaN is neither below nor above."""
    if isinstance(scores, Tensor) or scores.shape[1] > 1 << 24:
        return (scores < own).sum(1)
    if scores.shape[1] <= (255 if scores.size < 8192 else 8):  # Short rows are compared column by column.
        return np.add.reduce(np.less(scores.T, own.T, order="C").view(np.uint8), 0, np.uint8)
    # torch vectorises a comparison into floats and their sum, which is exact up to 2**24.
    rows, limits = as_tensor(floating(scores)), as_tensor(floating(own))
    step = blocks(scores)[0].stop
    pairs = (
        [(rows, limits)] if len(scores) <= step else zip(rows.split(step), limits.split(step), strict=True)
    )
    return np.concatenate([torch.lt(a, b, out=torch.empty_like(a)).sum(1).numpy() for a, b in pairs])
