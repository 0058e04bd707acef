"""The GRU layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .backend import Backend
from .calls import GRUCall, RNNCall
from .masks import Lengths
from .rnn import RNNLayer


class GRU(RNNLayer, nn.GRU):
    """A drop-in for `nn.GRU` that also takes each row's length, and can reset a row at any step.

    The parameters, the `state_dict` and the arguments that are not listed are those of `nn.GRU`.

    Args:
        backend: "auto", or the name or an instance of a backend, as for `LSTM`.

    Attributes:
        last_backend: The name of the backend that ran the latest call, or None before the first.

    Example:
        >>> gru, input = tnl.GRU(8, 16), torch.randn(5, 1, 8)
        >>> output, h = gru(input, reset=torch.arange(5)[:, None] == 3)
        >>> torch.allclose(output[3:], gru(input[3:])[0], atol=1e-6)
        True
    """

    _call_class = GRUCall

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str | Backend = "auto",
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        nn.GRU.__init__(self, input_size, hidden_size, *options, device=device, dtype=dtype)
        self._set_backend(backend)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Run the GRU over a batch.

        Args:
            input: As for `nn.GRU`: a batch, one sequence, or a `PackedSequence`.
            hx: The initial h; zeros by default.
            lengths: The steps in each row, as for `LSTM`.
            reset: A `(T, B)` bool mask, true where a row starts afresh, as for `LSTM`.

        Returns:
            `output, h`, as from `nn.GRU`.
        """
        if hx is not None and not isinstance(hx, Tensor):
            raise TypeError(f"GRU: hx must be one tensor, or None, not a {type(hx).__name__}.")
        output, (h,) = self._forward(input, hx if hx is None else [hx], lengths, reset)
        return output, h

    def _run_autocast(self, call: RNNCall) -> Sequence[Tensor]:
        # Autocast lowers the products. The state stays wide, or a nearly shut update gate would round away.
        return self._run_backend(call.in_dtype(call.weights[0].weight_ih.dtype))
