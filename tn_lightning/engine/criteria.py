"""What the engine must know of a criterion: what it ignores, what its mean is over, if it broadcasts."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._internal.arrays import moved
from .._internal.tree import tensors
from .loss import IGNORED, Criterion, Loss, ModelLoss, Weight
from .samples import count_rows

_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
_ARITHMETIC = {"sub", "rsub", "add", "mul", "div", "true_divide", "eq", "ne", "xlogy", "dist"}
_ELEMENTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"),
    *("soft_margin_loss", "multilabel_soft_margin_loss", "hinge_embedding_loss"),
}


def _setting(criterion: Criterion | None, name: str, default: Any = None) -> Any:
    if isinstance(criterion, partial):
        return criterion.keywords.get(name, default)
    return getattr(criterion, name, default)


def _takes_classes(criterion: Criterion | None) -> bool:
    function = criterion.func if isinstance(criterion, partial) else criterion
    return isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss) or function in _CLASS_LOSSES


def check_criterion(criterion: Criterion | None) -> None:
    """Refuse a class in place of a criterion, and a criterion that says it is not a mean."""
    if isinstance(criterion, type):
        raise TypeError(f"The criterion is a class; give an instance, as in {criterion.__name__}().")
    reduction = _setting(criterion, "reduction")
    if reduction in ("sum", "none"):
        raise ValueError(
            f"The criterion has reduction={reduction!r}, but batches are weighed together as means over "
            "their rows; use reduction='mean'."
        )


def class_axis(criterion: Criterion | None) -> int | None:
    """Return the axis on which a criterion takes the classes' scores, if that is known."""
    return 1 if _takes_classes(criterion) else -1 if isinstance(criterion, ModelLoss) else None


def takes_logits(criterion: Criterion | None) -> bool | None:
    """Return whether a binary criterion takes logits or else probabilities, if it is one of torch's."""
    function = criterion.func if isinstance(criterion, partial) else criterion
    if isinstance(function, nn.BCEWithLogitsLoss) or function is functional.binary_cross_entropy_with_logits:
        return True
    return False if isinstance(function, nn.BCELoss) or function is functional.binary_cross_entropy else None


def ignore_index(criterion: Criterion | None, output: Any, target: Any) -> int | None:
    """Return the value of the targets that do not count, if there is one.

    That is the criterion's `ignore_index`. Without one it is torch's -100, wherever the targets are classes:
    integers, for which the output has scores on one more axis.
    """
    if not isinstance(target, Tensor) or target.is_floating_point():
        return None
    stated = _setting(criterion, "ignore_index", IGNORED if _takes_classes(criterion) else None)
    if stated is None and target.dtype.is_signed and any(s.ndim == target.ndim + 1 for s in tensors(output)):
        return IGNORED
    return stated


class Scorer:
    """Calls a criterion, and knows what its mean is over.

    A function or a module around torch's criteria shows none of their settings, and unequal shapes alone do
    not prove that it broadcasts. So its calls are watched: the first with each pair of shapes, and every one
    if it gives a cross-entropy an `ignore_index` or class weights.
    """

    def __init__(self, criterion: Criterion | None) -> None:
        self.criterion = criterion
        classes = _setting(criterion, "weight") if _takes_classes(criterion) else None
        self._classes = None if classes is None else classes.detach().to("cpu", torch.float32)
        self._hidden_ignore_index: int | None = None
        self._cleared: set[tuple[object, torch.Size]] = set()

    def ignore_index(self, output: Any, target: Any) -> int | None:
        """Return the value of the targets that do not count, as stated or as seen in the latest call."""
        hidden = self._hidden_ignore_index
        return ignore_index(self.criterion, output, target) if hidden is None else hidden

    def weight(self, output: Any, target: Any) -> Weight:
        """Return what the mean is over as stated: rows, less ignored targets, times class weights."""
        ignored = ignore_index(self.criterion, output, target)
        return count_rows(target) if ignored is None else _count(target, ignored, self._classes)

    def __call__(self, output: Any, target: Any) -> Tensor | Loss:
        """Return the loss, with its weight where that is not `weight`'s."""
        criterion, shape = self.criterion, getattr(output, "shape", None)
        assert criterion is not None
        if not isinstance(target, Tensor) or shape == target.shape:
            return criterion(output, target)
        if (kind := (shape and shape[1:], target.shape[1:])) in self._cleared:
            return criterion(output, target)
        with _Watch(shape, target.shape) as watch:
            loss = criterion(output, target)
        if len(watch.means) == 1 and not _takes_classes(criterion):
            scored, ignored, classes = watch.means[0]
            if ignored != IGNORED or classes is not None:
                self._hidden_ignore_index = ignored
                loss = loss if isinstance(loss, Loss) else Loss(loss)
                return replace(loss, weight=_count(scored, ignored, classes)) if loss.weight is None else loss
        if target.numel() > 1:
            self._cleared.add(kind)
        return loss


def _count(target: Tensor, ignored: int, classes: Tensor | None) -> Weight:
    if classes is None:
        if target.is_cpu:
            return int(np.count_nonzero(target.numpy() != ignored))
        return (target != ignored).count_nonzero()
    weights = moved(classes.detach().float(), target.device)
    # A target outside the classes is left for the criterion to report.
    weight = (weights[target.long().clamp(0, len(weights) - 1)] * (target != ignored)).sum()
    return weight.item() if weight.is_cpu else weight


class _Watch(TorchFunctionMode):
    """Refuses to broadcast two shapes, and notes the target and settings of each mean cross-entropy."""

    def __init__(self, output: torch.Size | None, target: torch.Size) -> None:
        super().__init__()
        self.output, self.target = output, target
        self.means: list[tuple[Tensor, int, Tensor | None]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CLASS_LOSSES and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            self.means.append((args[1], kwargs["ignore_index"], kwargs["weight"]))
        name = getattr(func, "__name__", "").strip("_")
        meeting = {each.shape for each in args[:2] if isinstance(each, Tensor)} == {self.output, self.target}
        if not (meeting and name in _ELEMENTWISE_LOSSES):
            result = func(*args, **(kwargs or {}))
            if not (meeting and name in _ARITHMETIC) or result.shape in (self.output, self.target):
                return result
        raise ValueError(
            f"The criterion would broadcast an output of shape {tuple(self.output or ())} against a target "
            f"of shape {tuple(self.target)}; squeeze or unsqueeze one so that they match."
        )
