"""The LSTM layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import selection
from .backend import Backend
from .calls import LSTMCall, RNNCall, RNNWeights
from .masks import Lengths
from .rnn import RNNLayer


class LSTM(RNNLayer, nn.LSTM):
    """A drop-in for `nn.LSTM` that also takes each row's length, and can reset a row at any step.

    The parameters, the `state_dict` and the arguments that are not listed are those of `nn.LSTM`.

    Args:
        backend: "auto" takes the fastest installed backend that supports each call. A name such as "torch"
            or "fused", or an `LSTMBackend`, takes that one, and raises on a call that it does not support.

    Attributes:
        last_backend: The name of the backend that ran the latest call, or None before the first.

    Example:
        >>> lstm = tnl.LSTM(8, 16, backend="torch")
        >>> output, (h, c) = lstm(torch.randn(5, 2, 8), lengths=[5, 2])
        >>> torch.equal(h[0, 1], output[1, 1])
        True
    """

    _call_class = LSTMCall

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str | Backend = "auto",
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        nn.LSTM.__init__(self, input_size, hidden_size, *options, device=device, dtype=dtype)
        self._set_backend(backend)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Run the LSTM over a batch.

        Args:
            input: As for `nn.LSTM`: a batch, one sequence, or a `PackedSequence`.
            hx: The initial `(h, c)`; zeros by default.
            lengths: The steps in each row, in any order, 0 included. Outputs past a row's end are zero, its
                final state is the one at its end, and what the padding holds has no effect.
            reset: A `(T, B)` bool mask, whatever `batch_first` is; `(T,)` for one sequence. `reset[t, b]`
                zeroes row b's state before step t, and no gradient crosses that point.

        Returns:
            `output, (h, c)`, as from `nn.LSTM`.
        """
        if hx is not None and (isinstance(hx, Tensor) or len(hx) != 2):
            raise TypeError("LSTM: hx must be the pair (h, c), or None.")
        output, (h, c) = self._forward(input, hx, lengths, reset)
        return output, (h, c)

    def _run_autocast(self, call: RNNCall) -> Sequence[Tensor]:
        if not call.input.is_cpu:
            return self._run_backend(call)
        dtype, wide = torch.get_autocast_dtype("cpu"), call.in_dtype(call.weights[0].weight_ih.dtype)
        if backend := selection.choose_for_autocast(self.backend, wide):
            return [each.to(dtype) for each in self._run_backend(wide, backend)]
        # Left to autocast, oneDNN is handed types that it lacks on some processors, and mixed states.
        call = call.in_dtype(dtype)
        call.weights = [
            RNNWeights._make(each if each is None else each.to(dtype) for each in row) for row in call.weights
        ]
        with torch.autocast("cpu", enabled=False):
            return self._run_backend(call)
