"""The layers' equations, one step at a time, with masks that stay tensors.

Autograd, `torch.func`, a trace and a CUDA graph can all follow this, and it stops NaN at every mask.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .calls import LSTMCall, RNNCall, RNNWeights

Step = Callable[[list[Tensor], dict[str, Tensor]], list[Tensor]]
"""Returns the next state, whose first tensor is the output, from a state and one step of each sequence."""


def run_scan(a: Tensor, b: Tensor, h: Tensor, reset: Tensor | None) -> Tensor:
    """Return all of a scan."""
    sequences = {"a": a, "b": b}
    if reset is not None:
        sequences["reset"] = reset = reset.to(b.device, non_blocking=True)[:, :, *[None] * (b.dim() - 2)]
        sequences["a"] = a.masked_fill(reset, 0)
    return _loop(lambda state, now: [now["a"] * state[0] + now["b"]], [h], sequences)[0]


def run_rnn(call: RNNCall, lengths: Tensor | None, reset: Tensor | None) -> tuple[Tensor, ...]:
    """Return the result of a call on padded input, under these masks in place of its own."""
    input, masks = call.input, {}
    if reset is not None:
        masks["reset"] = reset.to(input.device, non_blocking=True)[:, :, None]
    if lengths is not None:
        steps = torch.arange(input.shape[0], device=input.device)
        masks["valid"] = steps[:, None, None] < lengths.to(input.device, non_blocking=True)[:, None]
        input = input.where(masks["valid"], 0)
    finals = []
    for layer in range(0, len(call.weights), call.directions):
        if layer and call.dropout:
            input = functional.dropout(input, call.dropout)
        outputs = []
        for row in range(layer, layer + call.directions):
            weights = call.weights[row]
            sequences = masks | {"gates": functional.linear(input, weights.weight_ih, weights.bias_ih)}
            if row > layer:
                sequences = {name: each.flip(0) for name, each in sequences.items()}
            step = _lstm_step(weights) if isinstance(call, LSTMCall) else _gru_step(weights)
            output, final = _loop(step, [each[row] for each in call.state], sequences)
            outputs.append(output.flip(0) if row > layer else output)
            finals.append(final)
        input = torch.cat(outputs, 2) if call.bidirectional else outputs[0]
    output = input if lengths is None else input.where(masks["valid"], 0)
    return output, *(torch.stack(rows) for rows in zip(*finals, strict=True))


def _lstm_step(weights: RNNWeights) -> Step:
    def step(state: list[Tensor], now: dict[str, Tensor]) -> list[Tensor]:
        gates = now["gates"] + functional.linear(state[0], weights.weight_hh, weights.bias_hh)
        enter, forget, candidate, leave = gates.chunk(4, 1)
        c = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
        h = leave.sigmoid() * c.tanh()
        return [h if weights.weight_hr is None else functional.linear(h, weights.weight_hr), c]

    return step


def _gru_step(weights: RNNWeights) -> Step:
    size = weights.weight_hh.shape[1]

    def step(state: list[Tensor], now: dict[str, Tensor]) -> list[Tensor]:
        gates, new = now["gates"].split_with_sizes([2 * size, size], 1)
        recurrent = functional.linear(state[0], weights.weight_hh, weights.bias_hh)
        recurrent_gates, recurrent_new = recurrent.split_with_sizes([2 * size, size], 1)
        read, keep = (gates + recurrent_gates).sigmoid_().chunk(2, 1)
        new = (new + read * recurrent_new).tanh_()
        return [new + keep * (state[0] - new)]

    return step


def _loop(step: Step, state: list[Tensor], sequences: dict[str, Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    """Return every output and the last state. "reset" clears a lane before a step; "valid" lets it step."""

    def masked(before: list[Tensor], now: dict[str, Tensor]) -> list[Tensor]:
        start = [each.masked_fill(now["reset"], 0) for each in before] if "reset" in now else before
        after = step(start, now)
        if "valid" in now:
            return [new.where(now["valid"], old) for new, old in zip(after, before, strict=True)]
        return after

    if isinstance(next(iter(sequences.values())).shape[0], torch.SymInt):
        return _exported_loop(masked, state, sequences)
    outputs = []
    for values in zip(*(each.unbind() for each in sequences.values()), strict=True):
        state = masked(state, dict(zip(sequences, values, strict=True)))
        outputs.append(state[0])
    return torch.stack(outputs), state


def _exported_loop(
    step: Step, state: list[Tensor], sequences: dict[str, Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Loop over a number of steps that only the exported program will know."""
    from torch._higher_order_ops import scan  # The public `while_loop` would copy all outputs at every step.

    def body(before: list[Tensor], now: dict[str, Tensor]) -> tuple[list[Tensor], Tensor]:
        after = step(before, now)
        return after, after[0].clone()

    # This operator takes no tensors that share memory, and needs a state's strides to stay the same.
    final, output = scan(
        body, [each.clone(memory_format=torch.contiguous_format) for each in state], sequences
    )
    return output, final
