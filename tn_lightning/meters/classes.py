"""What the meters whose targets are classes share: reading scores as rows, and checking the targets."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .arrays import Array, all_below, cast, count, floating, is_float, library, stack
from .base import Meter
from .merging import State


class ClassMeter(Meter):
    """A meter that takes a score for each class, or one score for the second of two, and the right class."""

    _built_in = True
    readings: Tensor

    def __init__(
        self, ignore_index: int | None, class_dim: int | None, logits: bool | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.ignore_index = self._inputs.index("ignore_index", ignore_index)
        self.class_dim = self._inputs.index("class_dim", class_dim)
        self.logits = logits
        # How many single scores mean another class as a logit than as a probability, and how many can only
        # be logits.
        self.add_state("readings", 0, "sum")

    def _verify(self) -> None:
        super()._verify()
        unclear, certain = self.readings.tolist() if np.ndim(self._states["readings"]) else (0, 0)
        if self.logits is None and unclear and not certain:
            raise self._inputs.error(
                "each sample has one score, and all lie between 0 and 1, so they may be logits or "
                "probabilities; say which, with logits=True or logits=False."
            )

    def _rows(self, output: Array, target: Array) -> tuple[Array, Array, State]:
        """Return scores of shape (N, C), N targets, and the batch's part of this class's states."""
        shape, wanted = tuple(output.shape), tuple(target.shape)
        if len(shape) == 2 and wanted == shape[:1] and shape[1] > 1 and self.class_dim in (None, 1, -1):
            return output, target, {}
        if _one_score_each(shape, wanted):
            return self._two_classes(output.reshape(-1), target.reshape(-1))
        axis = self._class_axis(shape, wanted)
        rows = library(output).moveaxis(output, axis, -1).reshape(-1, shape[axis])
        if wanted != shape:
            return rows, target.reshape(-1), {}
        hot = self._inputs.binary(library(target).moveaxis(target, axis, -1).reshape(rows.shape))[0]
        self._inputs.require(hot.sum(1), 1, 1, "a one-hot target has {} ones; each must have exactly one.")
        return rows, cast(hot, "uint8").argmax(1), {}

    def _class_axis(self, shape: tuple[int, ...], wanted: tuple[int, ...]) -> int:
        """Return the axis that the target lacks: `class_dim`, or else the last one or torch's axis 1."""
        named = (-1, 1) if self.class_dim is None else (self.class_dim,)
        axes = {axis % len(shape) for axis in named if -len(shape) <= axis < len(shape) and shape[axis] > 1}
        if wanted == shape and named[0] % len(shape) in axes:
            return named[0]
        one_row = math.prod(wanted) == 1 and math.prod(shape) in shape
        fitting = [axis for axis in axes if wanted == shape[:axis] + shape[axis + 1 :] or one_row]
        if len(fitting) == 1:
            return fitting[0]
        found = f"the output has shape {shape} and the target {wanted}"
        if fitting:
            cure = "say which, with class_dim=1 or class_dim=-1"
            raise self._inputs.error(f"{found}, so axis 1 or the last one may list the classes; {cure}.")
        where = "its last axis or axis 1" if self.class_dim is None else f"axis {self.class_dim}"
        raise self._inputs.error(f"{found}; give the target the output's shape without {where}, the classes.")

    def _two_classes(self, scores: Array, target: Array) -> tuple[Array, Array, State]:
        """Pair each single score with a rival for class 0: the score at which both classes are as likely."""
        if len(scores) and not is_float(scores):
            raise self._inputs.error(
                f"single scores must be floats, but these are {scores.dtype}; convert them."
            )
        scores, xp, part = floating(scores), library(scores), {}
        if self.logits is None:
            certain = count((scores < 0) | (scores > 1))
            part["readings"] = stack([count((scores >= 0) & (scores <= 0.5)), certain])
        elif not self.logits:
            self._inputs.probabilities(scores)
        rival = xp.full_like(scores, 0.0 if self.logits or self.logits is None else 0.5)
        return xp.stack([rival, scores], 1), target, part

    def _labels(self, target: Array, classes: int) -> tuple[Array, Array | None]:
        """Return targets that are safe to index with, and a mask of those that count, or None if all do."""
        ignore, scored, xp = self.ignore_index, None, library(target)
        if (ignore is None or not 0 <= ignore < classes) and all_below(target, classes):
            return target, None
        if not is_float(target):
            target = cast(target, "int64")
        if ignore is not None:
            scored = target != ignore
            target = target * scored
        message = f"a target is {{}} but there are {classes} classes; targets run from 0 to {classes - 1}"
        self._inputs.require(target, 0, classes - 1, f"{message}, or equal ignore_index ({ignore}).")
        if is_float(target):
            broken = xp.where(target == xp.floor(target), 0, target)
            self._inputs.require(broken, 0, 0, "a target is {}; classes are whole numbers.")
        return cast(target, "int64").clip(0, classes - 1), scored


def _one_score_each(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Return whether an output and a target of these shapes hold one score for each target."""
    if shape == wanted:
        return len(shape) < 2 or shape[-1] == 1
    return wanted == (*shape, 1) or shape in ((*wanted, 1), (*wanted[:1], 1, *wanted[1:]))
