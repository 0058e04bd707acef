"""An LSTM or a GRU as ONNX's own operator, which takes any number of steps and is faster than a Scan."""

import torch
from torch import Tensor

from .calls import LSTMCall, RNNCall, RNNWeights

_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}  # Where torch has the gates, in ONNX's order.


def supports(call: RNNCall) -> bool:
    """Return whether a call is being exported to ONNX, and ONNX Runtime has an operator for it."""
    plain = call.weights[0].weight_hr is None and not call.dropout and call.h.dtype == torch.float32
    return plain and torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def run_rnn(call: RNNCall) -> tuple[Tensor, ...]:
    """Record a call without masks, as one operator for each layer."""
    operator, size = "LSTM" if isinstance(call, LSTMCall) else "GRU", call.h.shape[2]
    attributes = {"hidden_size": size, "direction": "bidirectional" if call.bidirectional else "forward"}
    if operator == "GRU":
        attributes["linear_before_reset"] = 1
    input, finals = call.input, []
    for layer in range(0, len(call.weights), call.directions):
        rows = slice(layer, layer + call.directions)
        directions = [_reordered(each, _GATES[operator]) for each in call.weights[rows]]
        weights = [torch.stack(each) for each in zip(*directions, strict=True)]
        state = [each[rows] for each in call.state]
        output, *final = torch.onnx.ops.symbolic_multi_out(
            operator,
            [input, *weights, None, *state],
            attributes,  # type: ignore[arg-type]
            dtypes=[input.dtype] * (1 + len(state)),
            shapes=[(input.shape[0], *state[0].shape), *(each.shape for each in state)],
        )
        input = torch.cat(output.unbind(1), 2) if call.bidirectional else output.squeeze(1)
        finals.append(final)
    return input, *(torch.cat(layers) for layers in zip(*finals, strict=True))


def _reordered(weights: RNNWeights, gates: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the operator's W, R and B for one direction."""
    size = weights.weight_hh.shape[1]

    def reorder(tensor: Tensor | None) -> Tensor:
        if tensor is None:
            return weights.weight_hh.new_zeros(len(gates) * size)
        return torch.cat([tensor[gate * size : (gate + 1) * size] for gate in gates])

    weight_ih, weight_hh, *biases = map(reorder, weights[:4])
    return weight_ih, weight_hh, torch.cat(biases)
