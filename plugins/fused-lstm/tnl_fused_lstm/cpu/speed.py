"""The calls of a layer on which the "torch" backend is as fast. The limits are measured on AMD Zen 5."""

import torch

from tn_lightning.recurrent.layers import LSTMCall, RNNCall

from .kernels.machine import AMX


def is_slower(call: RNNCall) -> bool:
    """Return whether "auto" should leave a call to "torch"."""
    # Backends draw dropout differently, and a checkpoint repeats with gradients a call that had none.
    autocast, training = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled() or call.dropout > 0
    if autocast and AMX:
        return True
    if call.lengths is not None:
        return False
    steps, lanes, _ = call.input.shape
    hidden = call.h.shape[2]
    weights = hidden * (call.weights[-1].weight_ih.shape[-1] + hidden)  # Of one gate.
    work = steps * lanes * weights
    if not isinstance(call, LSTMCall):
        # torch runs a GRU step by step and packs no weights, which a few steps do not repay.
        return steps < (4 if training else 8) and (steps * lanes < 32 or work < 2e6)
    if call.reset is not None:
        return False
    # On a dense LSTM with few weights, oneDNN's products in bfloat16 are as fast, and it moves less memory.
    if autocast:
        return (weights < 2e4 and lanes >= 100) if training else weights < 1e5
    # It also starts sooner, unless it has threads to wake.
    return not training and weights < 5e4 and work < 1e7 and torch.get_num_threads() == 1
