"""The layers of a call, as nodes of torch's graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tn_lightning.recurrent.layers import RNNCall, RNNWeights, TorchBackend


class Passes(Protocol):
    """What a device provides: both passes over any layer of one call, on contiguous tensors."""

    def forward(
        self, input: Tensor, state: Sequence[Tensor], weights: Sequence[RNNWeights], keep: bool
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Return a layer's output and final state, and the records for `backward`, valid only if `keep`."""

    def backward(
        self,
        input: Tensor,
        weights: Sequence[RNNWeights],
        records: Sequence[Tensor],
        gradients: Sequence[Tensor],
        for_input: bool,
        for_weights: bool,
    ) -> list[Tensor | None]:
        """Return the gradients of the input, the state and each direction's two weights and two biases."""


class _Form(NamedTuple):
    """A call without its tensors, which a node of the graph must not keep alive."""

    kind: Any
    bidirectional: bool
    lengths: np.ndarray | None
    reset: np.ndarray | None

    def split(self, tensors: Sequence[Any]) -> tuple[Tensor, Sequence[Tensor], list[RNNWeights]]:
        """Return the input, state and weights in a layer's list of tensors."""
        end = 1 + len(self.kind.state_names)
        weights = [RNNWeights(*tensors[start : start + 4]) for start in range(end, len(tensors), 4)]
        return tensors[0], tensors[1:end], weights


def run_layers(call: RNNCall, passes: Passes) -> tuple[Tensor, ...]:
    """Run every layer, with dropout between them."""
    form = _Form(type(call), call.bidirectional, call.lengths, call.reset)
    count, output, finals = call.directions, call.input, []
    layers = len(call.weights) // count
    states = [call.state] if layers == 1 else zip(*(each.chunk(layers) for each in call.state), strict=True)
    for layer, state in enumerate(states):
        if layer and call.dropout:
            output = functional.dropout(output, call.dropout)
        weights = [
            tensor for each in call.weights[layer * count : (layer + 1) * count] for tensor in each[:4]
        ]
        tensors = _contiguous([output, *state, *weights])
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
            output, *final = _Layer.apply(passes, form, *tensors)
        else:
            output, *final = passes.forward(*form.split(tensors), False)[0]
        finals.append(final)
    return output, *(finals[0] if layers == 1 else map(torch.cat, zip(*finals, strict=True)))


def needs_operators(gradients: Sequence[Tensor]) -> bool:
    """Return whether a backward pass needs torch's operators: it is batched, or will be differentiated."""
    try:
        return torch.is_grad_enabled() or not all(each.data_ptr() for each in gradients)
    except RuntimeError:
        return True


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, form: _Form, *tensors: Any) -> tuple[Tensor, ...]:
        results, records = passes.forward(*form.split(tensors), True)
        ctx.passes, ctx.form = passes, form
        ctx.save_for_backward(*tensors, *records)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        tensors, records = saved[: len(needed)], saved[len(needed) :]
        if needs_operators(gradients):
            return None, None, *_through_torch(ctx.form, tensors, needed, gradients)
        input, state, weights = ctx.form.split(_contiguous(tensors))
        wants = needed[0], any(needed[1 + len(state) :])
        results = ctx.passes.backward(input, weights, records, _contiguous(gradients), *wants)
        return None, None, *(each if wanted else None for each, wanted in zip(results, needed, strict=True))


def _through_torch(
    form: _Form, tensors: Sequence[Any], needed: Sequence[bool], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """Redo the layer on torch's operators, and return its gradients."""
    if gradients[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("The fused LSTM has no second derivatives in a CUDA graph; run this without one.")
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Aliases keep apart two arguments that are one tensor, or of which one was computed from the other.
        aliases: list[Any] = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        input, state, weights = form.split(aliases)
        call = form.kind(input, *state, weights, form.bidirectional, 0.0, form.lengths, form.reset)
        results = TorchBackend().run(call)
    leaves = [alias for alias, wanted in zip(aliases, needed, strict=True) if wanted]
    found = iter(torch.autograd.grad(results, leaves, gradients, create_graph=again, materialize_grads=True))
    return [next(found) if wanted else None for wanted in needed]
