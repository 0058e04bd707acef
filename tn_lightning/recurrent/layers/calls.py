"""What a backend is given: one call of a layer, checked and time-major. A backend changes nothing in it."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

LSTMResult = tuple[Tensor, Tensor, Tensor]
"""The output, the final h and the final c."""

GRUResult = tuple[Tensor, Tensor]
"""The output and the final h."""


class RNNWeights(NamedTuple):
    """The parameters of one direction of one layer, with torch's shapes and order of gates."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


class RNNCall:
    """What the calls of an `LSTM` and of a `GRU` have in common.

    The result is the output, laid out like `input` and zero past each lane's end; then each tensor of `state`
    at each lane's end. A lane of length 0 keeps its state. Tensors share a device, and may have any strides.

    Attributes:
        input: `(T, B, input_size)`, or `(N, input_size)` for the data of a `PackedSequence`.
        h: The initial h, `(layers * directions, B, proj_size or hidden_size)`.
        weights: One entry for each row of `h`: layer by layer, forward before reverse.
        bidirectional: Whether each layer has a reverse direction, which starts at a lane's own end.
        dropout: The probability of dropping an output between layers; 0 in evaluation mode.
        lengths: `(B,)` int64 steps in each lane, from 0 to T, or None when every lane is full. Packed input
            always has them, longest first. What lies past a lane's end is to be ignored, NaN included.
        reset: `(T, B)` bool, true where a lane's state is replaced by zeros before the step, or None when
            that happens nowhere. Never true past a lane's end, and never given with `bidirectional`.
        device_reset: While a CUDA graph is recorded, this `(T, B)` bool tensor on the GPU stands for `reset`,
            and there are no `lengths`. Only a backend that `takes_device_reset` meets it.
    """

    state_names: ClassVar[tuple[str, ...]]
    input: Tensor
    h: Tensor
    weights: list[RNNWeights]
    bidirectional: bool
    dropout: float
    lengths: np.ndarray | None
    reset: np.ndarray | None
    device_reset: Tensor | None

    @property
    def state(self) -> list[Tensor]:
        """The initial state: h, and for an LSTM c."""
        return [getattr(self, name) for name in self.state_names]

    @property
    def packed(self) -> bool:
        """Whether `input` is the data of a `PackedSequence`."""
        return self.input.dim() == 2

    @property
    def directions(self) -> int:
        """2 if bidirectional, otherwise 1."""
        return 2 if self.bidirectional else 1

    def with_tensors(self, input: Tensor, *state: Tensor) -> Self:
        """Return a copy of the call with another input and initial state."""
        return replace(self, input=input, **dict(zip(self.state_names, state, strict=True)))  # type: ignore[type-var]

    def in_dtype(self, dtype: torch.dtype) -> Self:
        """Return a copy of the call with the input and the initial state in another dtype."""
        return self.with_tensors(*(each.to(dtype) for each in (self.input, *self.state)))

    def flat_weights(self) -> list[Tensor]:
        """Return every parameter, in the order of the module's `parameters()`."""
        return [tensor for weights in self.weights for tensor in weights if tensor is not None]

    def positions(self) -> np.ndarray:
        """Return, for each step and lane, its row in `input.flatten(0, -2)`, or -1 past the lane's end."""
        lanes = self.h.shape[1]
        if self.lengths is None:
            return np.arange(len(self.input) * lanes).reshape(len(self.input), lanes)
        present = np.arange(self.lengths[0] if self.packed else len(self.input))[:, None] < self.lengths
        rows = present.cumsum() - 1 if self.packed else np.arange(present.size)
        return np.where(present, rows.reshape(present.shape), -1)


@dataclass
class LSTMCall(RNNCall):
    """One call of an `LSTM`. Its tensors share a dtype, except under autocast on a GPU.

    Attributes:
        c: The initial c, `(layers * directions, B, hidden_size)`. The other attributes are `RNNCall`'s.
    """

    state_names = ("h", "c")
    input: Tensor
    h: Tensor
    c: Tensor
    weights: list[RNNWeights]
    bidirectional: bool = False
    dropout: float = 0.0
    lengths: np.ndarray | None = None
    reset: np.ndarray | None = None
    device_reset: Tensor | None = None


@dataclass
class GRUCall(RNNCall):
    """One call of a `GRU`, as `RNNCall` describes it. Its tensors share a dtype, under autocast too."""

    state_names = ("h",)
    input: Tensor
    h: Tensor
    weights: list[RNNWeights]
    bidirectional: bool = False
    dropout: float = 0.0
    lengths: np.ndarray | None = None
    reset: np.ndarray | None = None
    device_reset: Tensor | None = None


@dataclass
class ScanCall:
    """One call of `scan`. The result is every `h[t] = a[t] * h[t-1] + b[t]`, shaped like `b`.

    The tensors share a device and a dtype, real or complex, of single or double precision. They may be
    expanded views.

    Attributes:
        a: The factors, `(T, B, ...)`.
        b: The terms, of the same shape.
        h: The value before the first step, `(B, ...)`.
        reset: `(T, B)` bool, true where `h[t]` is `b[t]`, or None when that happens nowhere.
        device_reset: As in `RNNCall`.
    """

    a: Tensor
    b: Tensor
    h: Tensor
    reset: np.ndarray | None = None
    device_reset: Tensor | None = None


Call = RNNCall | ScanCall
