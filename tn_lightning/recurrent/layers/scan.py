"""The linear recurrence, and a gated layer on it."""

import functools
from typing import cast

import torch
from torch import Tensor, nn

from . import masks, modes, selection, stepwise
from .backend import Backend
from .calls import ScanCall


@modes.uncompiled
def scan(
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    *,
    reset: Tensor | None = None,
    backend: str | Backend = "auto",
) -> Tensor:
    """Return all of `h[t] = a[t] * h[t-1] + b[t]`, real or complex: the core of minGRU, LRU and Mamba.

    The sums have at least single precision. Under autocast the result keeps it.

    Args:
        a: The factors, `(T, B, ...)`. `a` and `b` broadcast against each other.
        b: The terms, `(T, B, ...)`.
        state: The value before the first step, `(B, ...)`; zeros by default.
        reset: A `(T, B)` bool mask, true where `h[t]` is `b[t]`. No gradient, NaN or inf crosses it.
        backend: "auto", or the name or an instance of a backend, as for `LSTM`.

    Returns:
        `h`, `(T, B, ...)`. Its last step is the state for the next call.

    Example:
        >>> b = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
        >>> tnl.scan(torch.tensor(0.5), b, reset=b == 3).flatten()
        tensor([1.0000, 2.5000, 3.0000, 5.5000])
    """
    a, b = torch.broadcast_tensors(a, b)
    state = b.new_zeros(b.shape[1:]) if state is None else state
    dtype = functools.reduce(torch.promote_types, (a.dtype, b.dtype, state.dtype))
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"scan needs real or complex tensors, not {dtype}; convert them with .float().")
    if not torch.jit.is_tracing():  # There sizes are tensors, and comparing them draws a warning.
        _check(b, state)
    if reset is not None:
        reset = masks.check_reset(reset, b.shape[:2])

    wide = torch.promote_types(dtype, torch.float32)
    a, b, state = (each if each.dtype == wide else each.to(wide) for each in (a, b, state))
    if modes.is_traced(b):
        h = stepwise.run_scan(a, b, state, reset)
    else:
        call = ScanCall(a, b, state, *masks.read_reset(reset, b))
        h = cast(Tensor, selection.choose(backend, call).run(call))
    return h if dtype == wide or modes.is_autocast(h) else h.to(dtype)


def _check(b: Tensor, state: Tensor) -> None:
    if b.dim() < 2 or b.shape[0] == 0:
        raise ValueError(
            f"scan needs a and b of shape (T, B, ...) with at least one step, got {tuple(b.shape)}."
        )
    if state.shape != b.shape[1:]:
        raise ValueError(
            f"scan needs a state of shape {tuple(b.shape[1:])}, which is one step of its result, "
            f"got {tuple(state.shape)}."
        )


class MinGRU(nn.Module):
    """A GRU whose gate sees only the input, so that the recurrence is a `scan`.

    `h[t] = (1 - z) * h[t-1] + z * candidate(x[t])`, with `z = sigmoid(gate(x[t]))`. Both are linear layers.

    Args:
        input_size: The number of features in the input.
        hidden_size: The number of features in the state and the output.

    Example:
        >>> output, state = tnl.MinGRU(8, 16)(torch.randn(5, 3, 8))
        >>> output.shape, state.shape
        (torch.Size([5, 3, 16]), torch.Size([3, 16]))
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.gate = nn.Linear(input_size, hidden_size)
        self.candidate = nn.Linear(input_size, hidden_size)

    def forward(
        self, input: Tensor, state: Tensor | None = None, *, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the layer over a batch.

        Args:
            input: `(T, B, input_size)`.
            state: `(B, hidden_size)`; zeros by default.
            reset: A `(T, B)` bool mask, true where a lane's state is zeroed before the step.

        Returns:
            The output `(T, B, hidden_size)`, and the state after it.
        """
        if input.dim() != 3:
            raise ValueError(f"MinGRU needs input of shape (T, B, input_size), got {tuple(input.shape)}.")
        gate = self.gate(input)
        # In half precision 1 - z would round to 1 for a small z, and the state would never decay.
        z = (gate.float() if modes.is_autocast(gate) else gate).sigmoid()
        output = scan(1 - z, z * self.candidate(input), state, reset=reset)
        return output, output[-1].clone()
