"""The layers' equations, one step at a time, with masks that stay tensors.

Autograd, `torch.func`, a trace and a CUDA graph can all follow this, and it stops NaN at every mask.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..._internal.arrays import moved
from .calls import LSTMCall, RNNCall, RNNWeights
from .gather import send

Step = Callable[[list[Tensor], dict[str, Tensor]], list[Tensor]]
"""Returns the next state, whose first tensor is the output, from a state and one step of each sequence."""


def run_scan(a: Tensor, b: Tensor, h: Tensor, reset: Tensor | None) -> Tensor:
    """Return all of a scan."""
    sequences = {"a": a, "b": b}
    if reset is not None:
        carries = ~moved(reset, b.device)[:, :, *[None] * (b.dim() - 2)]
        sequences |= {"a": a.where(carries, 0), "carries": carries}
    return _loop(lambda state, now: [now["a"] * state[0] + now["b"]], [h], sequences)[0]


def run_rnn(call: RNNCall, lengths: Tensor | None, reset: Tensor | None) -> tuple[Tensor, ...]:
    """Return the result of a call on padded input, with lengths and any resets but its own as tensors."""
    input, masks = call.input, {}
    if reset is not None:
        masks["carries"] = ~moved(reset, input.device)[:, :, None]
    if lengths is not None:
        steps = torch.arange(input.shape[0], device=input.device)
        masks["valid"] = steps[:, None, None] < moved(lengths, input.device)[:, None]
        input = input.where(masks["valid"], 0)
    fresh: Sequence[Tensor] = ()
    if call.reset is not None:
        fresh = send(call.reset.nonzero()[1], input.device).split(call.reset.sum(1).tolist())
    cell, finals = _lstm if isinstance(call, LSTMCall) else _gru, []
    for layer in range(0, len(call.weights), call.directions):
        if layer and call.dropout:
            input = functional.dropout(input, call.dropout)
        outputs = []
        for row in range(layer, layer + call.directions):
            step, sequences = cell(input, call.weights[row], call.h.dtype)
            sequences |= masks
            if row > layer:
                sequences = {name: each.flip(0) for name, each in sequences.items()}
            output, final = _loop(step, [each[row] for each in call.state], sequences, fresh)
            outputs.append(output.flip(0) if row > layer else output)
            finals.append(final)
        input = torch.cat(outputs, 2) if call.bidirectional else outputs[0]
    output = input if lengths is None else input.where(masks["valid"], 0)
    return output, *(torch.stack(rows) for rows in zip(*finals, strict=True))


def _lstm(input: Tensor, weights: RNNWeights, dtype: torch.dtype) -> tuple[Step, dict[str, Tensor]]:
    """Return the step and the sequences that it reads. Autocast lowers products; the rest is `dtype`."""

    def step(state: list[Tensor], now: dict[str, Tensor]) -> list[Tensor]:
        gates = now["gates"] + functional.linear(state[0], weights.weight_hh, weights.bias_hh)
        enter, forget, candidate, leave = gates.chunk(4, 1)
        c = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
        h = leave.sigmoid() * c.tanh()
        return [h if weights.weight_hr is None else functional.linear(h, weights.weight_hr).to(dtype), c]

    return step, {"gates": functional.linear(input, weights.weight_ih, weights.bias_ih).to(dtype)}


def _gru(input: Tensor, weights: RNNWeights, dtype: torch.dtype) -> tuple[Step, dict[str, Tensor]]:
    """As `_lstm`. The gates and the new value have products of their own, so that no step splits or adds."""
    size = 2 * weights.weight_hh.shape[1]

    def parts(tensor: Tensor | None) -> list[Tensor]:
        tensor = weights.weight_hh.new_zeros(weights.weight_hh.shape[0]) if tensor is None else tensor
        return [tensor[:size].clone(), tensor[size:].clone()]

    (gates_ih, new_ih), (gates_hh, new_hh), bias_ih, bias_hh = map(parts, weights[:4])
    gates_hh, new_hh = gates_hh.t(), new_hh.t()

    def step(state: list[Tensor], now: dict[str, Tensor]) -> list[Tensor]:
        read, keep = now["gates"].addmm(state[0], gates_hh).to(dtype).sigmoid_().chunk(2, 1)
        new = now["new"].addcmul(read, bias_hh[1].addmm(state[0], new_hh)).tanh_()
        return [new.lerp(state[0], keep)]

    gates = functional.linear(input, gates_ih, bias_ih[0] + bias_hh[0])
    return step, {"gates": gates, "new": functional.linear(input, new_ih, bias_ih[1]).to(dtype)}


def _loop(
    step: Step, state: list[Tensor], sequences: dict[str, Tensor], fresh: Sequence[Tensor] = ()
) -> tuple[Tensor, Sequence[Tensor]]:
    """Return every output and the last state.

    Two of the sequences are masks: a lane starts a step from zeros unless it "carries", and keeps its state
    unless it is "valid". Resets that the host knows are cheaper as `fresh`: each step's lanes to clear.
    """

    def masked(before: list[Tensor], now: dict[str, Tensor]) -> list[Tensor]:
        start = [each.where(now["carries"], 0) for each in before] if "carries" in now else before
        after = step(start, now)
        if "valid" in now:
            return [new.where(now["valid"], old) for new, old in zip(after, before, strict=True)]
        return after

    if isinstance(next(iter(sequences.values())).shape[0], torch.SymInt):
        return _exported_loop(masked, state, sequences)
    outputs = []
    for index, values in enumerate(zip(*(each.unbind() for each in sequences.values()), strict=True)):
        if fresh and fresh[index].numel():
            state = [each.index_fill(0, fresh[index], 0) for each in state]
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
    state = [each.clone(memory_format=torch.contiguous_format) for each in state]
    final, output = scan(body, state, sequences)
    return output, final
