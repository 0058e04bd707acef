"""Read a meter's inputs and check them, without ever waiting for a CUDA device."""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import MaskedError, as_array, as_tensor
from .arrays import Array, all_below, cast, floating, is_float, library, stack, together

Values: TypeAlias = Tensor | np.ndarray | Sequence[Any] | float
"""What a meter can read: a tensor, an array, a number, or nested lists of these."""

LARGEST = sys.float_info.max


class Inputs:
    """Reads and checks the inputs of one meter, whose name starts every error message."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.extremes: dict[tuple[str, float, float], Sequence[Tensor]] = {}

    def error(self, message: str) -> ValueError:
        """Return the error to raise."""
        return ValueError(f"{self.owner}: {message}")

    def whole(self, name: str, value: object, least: float = 1) -> int:
        """Check an argument that must be a whole number."""
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
            bound = f", {least} or more" if math.isfinite(least) else ""
            raise self.error(f"{name} is {value!r}; it must be a whole number{bound}.")
        return int(value)

    def index(self, name: str, value: object) -> int | None:
        """Check an argument that may be any whole number, or None."""
        return None if value is None else self.whole(name, value, -math.inf)

    def read(self, *values: Values) -> Sequence[Array]:
        """Return inputs as arrays on one device, without a graph. They may share memory with the inputs."""
        try:
            return together(tuple(map(_read, values)))
        except MaskedError as error:
            advice = "leave those samples out of every input, as in x[~mask]"
            raise self.error(f"an input has masked elements, whose fill is not data; {advice}.") from error
        except (TypeError, ValueError) as error:
            advice = "pass tensors, NumPy arrays, numbers, or lists of numbers with rows of one length"
            raise self.error(f"cannot read an input ({error}); {advice}.") from error

    def tensors(self, values: Sequence[Any]) -> list[Any]:
        """Return what is numeric as tensors on one device, floats in at least float32, and the rest as is."""
        numeric = {index: value for index, value in enumerate(values) if _is_numeric(value)}
        arrays = [floating(array) if is_float(array) else array for array in self.read(*numeric.values())]
        tensors = dict(zip(numeric, map(as_tensor, arrays), strict=True))
        return [tensors.get(index, value) for index, value in enumerate(values)]

    def matching(self, output: Values, target: Values, column: bool = False) -> Sequence[Array]:
        """Read two inputs of one shape. With `column`, one of them may have a last axis of size 1 more."""
        scores, labels = self.read(output, target)
        if scores.shape == labels.shape:
            return scores, labels
        if column and (scores.shape == (*labels.shape, 1) or labels.shape == (*scores.shape, 1)):
            shape = max(scores.shape, labels.shape, key=len)
            return scores.reshape(shape), labels.reshape(shape)
        raise self.error(
            f"the output has shape {tuple(scores.shape)} but the target {tuple(labels.shape)}; "
            "give them the same shape."
        )

    def require(self, values: Array, low: float, high: float, message: str) -> None:
        """Refuse values outside `low` to `high`, and NaN. `message` has `{}` where the value goes.

        On a device only the extremes are kept, for `fault` to judge when the result is read.
        """
        if not isinstance(values, Tensor):
            # On small arrays, argmin and argmax take a third of the time of min and max.
            for position in (values.argmin(), values.argmax()) if values.size else ():
                if not low <= values.item(position) <= high:
                    raise self.error(message.format(values.item(position)))
        elif values.numel():
            check = message, low, high
            self.extremes[check] = stack([*values.aminmax(), *self.extremes.get(check, ())]).aminmax()

    def fault(self) -> str | None:
        """Return what is wrong with a value that came on a device, if anything is."""
        for (message, low, high), extremes in self.extremes.items():
            for value in extremes:
                if not low <= value.item() <= high:
                    return message.format(value.item())
        return None

    def weights(self, weight: Array) -> Array:
        """Return weights as a new float64 array."""
        weight = cast(weight, "float64", copy=True)
        self.require(weight, 0, LARGEST, "a weight is {}; weights must be finite and not negative.")
        return weight

    def binary(self, target: Array, ignore: int | None = None) -> tuple[Array, Array | None]:
        """Read targets of 0 and 1. Return new masks of the ones, and of those to ignore or None."""
        ignored, message = None, "a target is {}; targets must be 0 or 1."
        if ignore is not None:
            ignored = cast(target, "float64" if is_float(target) else "int64") == ignore
            target = target * ~ignored
        ones = cast(target, "bool", copy=True)
        if is_float(target):
            self.require(target * (target != 1), 0, 0, message)
        elif target.dtype != ones.dtype and not all_below(target, 2):
            self.require(target, 0, 1, message)
        return ones, ignored

    def scores(self, output: Array, wanted: Array) -> Array:
        """Return scores as floats, with a NaN at the bottom where `wanted` and at the top elsewhere."""
        scores, xp = floating(output), library(output)
        if xp is np and not (scores.size and math.isnan(scores.item(scores.argmax()))):
            return scores
        missing = xp.isnan(scores)
        return xp.where(missing & wanted, -math.inf, xp.where(missing, math.inf, scores))

    def probabilities(self, output: Array, ignored: Array | None = None) -> None:
        """Refuse scores outside 0 to 1, apart from NaN and the ignored ones."""
        scores, xp = floating(output), library(output)
        if ignored is not None:
            scores = xp.where(ignored, 0, scores)
        if xp is torch or (scores.size and math.isnan(scores.item(scores.argmax()))):
            scores = xp.where(xp.isnan(scores), 0, scores)
        self.require(scores, 0, 1, "a score is {}, outside 0 to 1; apply a sigmoid, or set logits=True.")


def _read(value: Values) -> Array:
    if isinstance(value, Tensor) and value.is_cuda and not value.is_complex():
        return value.detach()
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        return stack([_read(item) for item in value])
    array = as_array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"got {type(value).__name__} ({array.dtype})")
    return array.astype(np.float32) if array.dtype.char == "e" else array  # "e" is float16.


def _is_numeric(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Tensor | np.ndarray | np.number | float | int | list)
