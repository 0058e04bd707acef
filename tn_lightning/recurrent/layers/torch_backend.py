"""The "torch" backend: every call on torch's own operators."""

import numpy as np
import torch
from torch import Tensor

from . import modes, stepwise
from .backend import Backend
from .blocked_scan import run_blocked_scan
from .calls import Call, GRUCall, LSTMCall, RNNCall, ScanCall
from .dense_lstm import run_dense_lstm
from .gather import invert, send, take
from .packed import run_kernel, run_packed


class TorchBackend(Backend[Call]):
    """Runs every call, on any device. Dense input goes to the kernel of `nn.LSTM` or `nn.GRU` as it is."""

    name = "torch"
    calls: tuple[type[Call], ...] = (LSTMCall, GRUCall, ScanCall)
    priority = 0
    takes_device_reset = True

    def run(self, call: Call) -> tuple[Tensor, ...] | Tensor:
        """Compute the call."""
        return _run_scan(call) if isinstance(call, ScanCall) else run_rnn(call)


def _run_scan(call: ScanCall) -> Tensor:
    # The blocked scan reads a value on the host, and one step does not repay setting it up.
    if len(call.b) == 1 or call.b.is_meta or modes.is_capturing(call.b):
        reset = call.device_reset if call.reset is None else send(call.reset, call.b.device)
        return stepwise.run_scan(call.a, call.b, call.h, reset)
    return run_blocked_scan(call)


def run_rnn(call: RNNCall) -> tuple[Tensor, ...]:
    """Compute a call of an LSTM or a GRU."""
    if call.h.is_cuda and modes.is_autocast(call.h) and torch.get_autocast_dtype("cuda") == torch.bfloat16:
        return _run_for_bfloat16(call)
    if call.device_reset is not None:
        return stepwise.run_rnn(call, None, call.device_reset)
    if call.reset is not None and call.reset[0].any():
        call = _without_first_reset(call, call.reset)
    if call.lengths is None and call.reset is None:
        return run_kernel(call, call.input, call.state)
    if call.lengths is not None and not call.lengths.any():
        return _run_steps(call)
    if not call.input.is_cpu:
        return run_packed(call)
    if isinstance(call, LSTMCall):
        result = run_dense_lstm(call)
        # A shut gate multiplies by zero, which does not stop NaN. Whatever got through is still in c.
        if call.reset is None or result[2].isfinite().all():
            return result
    return _run_steps(call)  # On a CPU, torch's GRU kernel is such a loop too.


def _run_for_bfloat16(call: RNNCall) -> tuple[Tensor, ...]:
    """Autocast runs cuDNN in float16 even here, where no loss scaling keeps gradients from vanishing."""
    dtype = call.weights[0].weight_ih.dtype
    with torch.autocast("cuda", enabled=False):
        results = run_rnn(call.in_dtype(dtype))
    return tuple(each.bfloat16() for each in results)


def _without_first_reset(call: RNNCall, reset: np.ndarray) -> RNNCall:
    fresh, later = send(reset[0, :, None], call.h.device), reset.copy()
    later[0] = False
    call = call.with_tensors(call.input, *(each.masked_fill(fresh, 0) for each in call.state))
    call.reset = later if later.any() else None
    return call


def _run_steps(call: RNNCall) -> tuple[Tensor, ...]:
    lengths = None if call.lengths is None else torch.tensor(call.lengths)
    if not call.packed:
        return stepwise.run_rnn(call, lengths, None)
    positions = call.positions()
    output, *final = stepwise.run_rnn(
        call.with_tensors(take(call.input, positions), *call.state), lengths, None
    )
    return take(output.flatten(0, 1), invert(positions, call.input.shape[:-1])), *final
