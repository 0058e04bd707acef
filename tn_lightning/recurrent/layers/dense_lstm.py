"""Running an LSTM with lengths and resets on the CPU's dense kernel, which is far faster than its packed one.

Each layer gets two more input channels, with fixed weights so large that they decide the gates. One shuts
the input, forget and output gates: on a spare step in front of each reset it makes h and c exactly zero, and
lets no gradient through. The other opens the forget gate and shuts the rest: past a lane's end it holds c.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .calls import LSTMCall, LSTMResult, RNNWeights
from .gather import invert, take

# Rows: the input, forget, cell and output gates. Columns: the channels that clear and that hold.
_SIGNS = np.array([[-1, -1], [-1, 1], [0, 0], [-1, -1]], np.float32)


def run_dense_lstm(call: LSTMCall) -> LSTMResult:
    """Compute a call that has at least one position."""
    source, lengths = _spread(call)
    steps, lanes = np.arange(len(source))[:, None], np.arange(len(lengths))
    ended = steps >= lengths
    channels = torch.from_numpy(np.stack([(source < 0) & ~ended, ended], 2)).to(call.input.dtype)
    # Rows of the flattened output: each lane's last step, and each step's opposite within its lane.
    ends = np.where(lengths > 0, (lengths - 1) * len(lanes) + lanes, -1)
    mirror = np.where(ended, steps, lengths - 1 - steps) * len(lanes) + lanes

    input, final_h, final_c = take(call.input.flatten(0, -2), source), [], []
    for layer in range(0, len(call.weights), call.directions):
        if layer and call.dropout:
            input = functional.dropout(input, call.dropout)
        input, outputs = torch.cat([input, channels], 2), []
        for row in range(layer, layer + call.directions):
            ordered = take(input.flatten(0, 1), mirror) if row > layer else input
            output, c = _run_direction(ordered, call.h[row], call.c[row], call.weights[row])
            final_h.append(take(output.flatten(0, 1), ends))
            final_c.append(c)
            outputs.append(take(output.flatten(0, 1), mirror) if row > layer else output)
        input = torch.cat(outputs, 2) if call.bidirectional else outputs[0]

    empty = torch.from_numpy(lengths[:, None] == 0)
    output = take(input.flatten(0, 1), invert(source, call.input.shape[:-1]))
    return output, call.h.where(empty, torch.stack(final_h)), call.c.where(empty, torch.cat(final_c))


def _spread(call: LSTMCall) -> tuple[np.ndarray, np.ndarray]:
    """Return the call's `positions` with a spare step, -1, in front of each reset, and the new lengths."""
    positions = call.positions()
    reset = np.zeros(positions.shape, bool) if call.reset is None else call.reset
    steps, lanes = np.nonzero(positions >= 0)
    lengths = (positions >= 0).sum(0) + reset.sum(0)
    source = np.full((lengths.max(), len(lengths)), -1)
    source[steps + reset.cumsum(0)[steps, lanes], lanes] = positions[steps, lanes]
    return source, lengths


def _run_direction(input: Tensor, h: Tensor, c: Tensor, weights: RNNWeights) -> tuple[Tensor, Tensor]:
    weight = weights.weight_ih
    large = min(torch.finfo(weight.dtype).max / 2, 1e12)
    columns = torch.from_numpy(np.repeat(_SIGNS * large, len(weight) // 4, axis=0)).to(weight.dtype)
    flat = [torch.cat([weight, columns], 1), *(each for each in weights[1:] if each is not None)]
    biased, training = weights.bias_ih is not None, torch.is_grad_enabled()
    state = h[None].contiguous(), c[None].contiguous()
    output, _, c = torch.lstm(input, state, flat, biased, 1, 0.0, training, False, False)
    return output, c
