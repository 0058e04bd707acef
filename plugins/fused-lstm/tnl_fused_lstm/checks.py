"""Refuse a call that would lead a kernel outside its tensors, such as one with a replaced parameter."""

from tn_lightning.recurrent.layers import GRUCall, LSTMCall, RNNCall

_GATES = {LSTMCall: 4, GRUCall: 3}


def check_shapes(call: RNNCall) -> None:
    """Raise a ValueError unless the sizes of the call's tensors and masks agree."""
    rows, lanes, hidden = call.h.shape
    sums, states = _GATES[type(call)] * hidden, [each.shape for each in call.state]
    if states[-1] != states[0] or rows != len(call.weights) or rows % call.directions:
        raise ValueError(f"The fused backend cannot fit a state of {states} to its layers.")
    for row, weights in enumerate(call.weights):
        inputs = call.input.shape[-1] if row < call.directions else call.directions * hidden
        shapes = (sums, inputs), (sums, hidden), (sums,), (sums,)
        for name, tensor, shape in zip(weights._fields, weights, shapes, strict=False):
            if tensor is not None and (tensor.shape != shape or tensor.device != call.h.device):
                raise ValueError(
                    f"The fused backend needs {name} of layer {row // call.directions} to have shape {shape} "
                    f"on {call.h.device}, not {tuple(tensor.shape)} on {tensor.device}; was it replaced?"
                )
    _check_masks(call, lanes)


def _check_masks(call: RNNCall, lanes: int) -> None:
    shape = call.input.shape
    lengths = [shape[0]] * lanes if call.lengths is None else call.lengths.tolist()
    if len(lengths) != lanes or not any(lengths) or min(lengths) < 0:
        fits = False
    elif call.packed:
        fits = call.lengths is not None and sum(lengths) == shape[0] and lengths == sorted(lengths)[::-1]
    else:
        fits = len(shape) == 3 and shape[1] == lanes and max(lengths) <= shape[0]
    if not fits:
        raise ValueError(f"The fused backend cannot fit {lanes} lanes of lengths {lengths} to input {shape}.")
    mask = (lengths[0] if call.packed else shape[0], lanes)
    if call.reset is not None and (call.reset.shape != mask or call.reset.dtype != bool):
        raise ValueError(f"The fused backend needs reset to be a bool array of shape {mask}.")
