"""Running an LSTM or a GRU on torch's kernel: dense, or packed with a row for each stretch between resets."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .calls import LSTMCall, RNNCall
from .gather import invert, send, take


def run_kernel(
    call: RNNCall, input: Tensor, state: Sequence[Tensor], batch_sizes: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Run the call's weights over other input, which is packed if `batch_sizes` are given."""
    state = [each.contiguous() for each in state]
    kernel: Callable[..., tuple[Tensor, ...]] = torch.lstm if isinstance(call, LSTMCall) else torch.gru
    hx = state if isinstance(call, LSTMCall) else state[0]
    biased, layers = call.weights[0].bias_ih is not None, len(call.weights) // call.directions
    # A trace must be the same with and without gradients.
    training = torch.is_grad_enabled() or call.dropout > 0 or torch.jit.is_tracing()
    options = call.flat_weights(), biased, layers, call.dropout, training, call.bidirectional
    if batch_sizes is None:
        return kernel(input, hx, *options, False)
    return kernel(input, batch_sizes, hx, *options)


class Layout:
    """The stretches between resets as the rows of a `PackedSequence`: longest first, stored step by step.

    Args:
        call: A call with at least one position.

    Attributes:
        batch_sizes: The number of rows at each step.
        source: For each row of the packed data, its row of the flattened input.
        first: For each stretch, the lane whose initial state it takes, or -1 for zeros.
        last: For each lane, the stretch that has its final state, or -1 for an empty lane.
    """

    def __init__(self, call: RNNCall) -> None:
        positions = call.positions().T
        present = positions >= 0
        lanes, lengths = present.nonzero()[0], present.sum(1)
        resets = np.zeros(len(lanes), bool) if call.reset is None else call.reset.T[present]
        starts = resets | (np.diff(lanes, prepend=-1) > 0)

        heads, stretch = np.flatnonzero(starts), starts.cumsum() - 1
        step = np.arange(len(lanes)) - heads[stretch]
        order = np.argsort(-np.bincount(stretch), kind="stable")
        rank = np.argsort(order)[stretch]

        self.batch_sizes = np.bincount(step)
        self.source = np.empty_like(lanes)
        self.source[(self.batch_sizes.cumsum() - self.batch_sizes)[step] + rank] = positions[present]
        self.first = np.where(resets[heads], -1, lanes[heads])[order]
        self.last = np.where(lengths > 0, rank[lengths.cumsum() - 1], -1)


def run_packed(call: RNNCall) -> tuple[Tensor, ...]:
    """Compute a call with lengths or resets on the packed kernel, without waiting for the device."""
    layout = Layout(call)
    input = take(call.input.flatten(0, -2), layout.source)
    state = [take(each, layout.first) for each in call.state]
    output, *final = run_kernel(call, input, state, torch.from_numpy(layout.batch_sizes))
    final = [take(each, layout.last) for each in final]
    if layout.last.min() < 0:
        empty = send(layout.last[:, None] < 0, output.device)
        final = [old.to(new.dtype).where(empty, new) for old, new in zip(call.state, final, strict=True)]
    return take(output, invert(layout.source, call.input.shape[:-1])), *final
