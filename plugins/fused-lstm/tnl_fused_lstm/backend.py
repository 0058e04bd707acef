"""The backend: which calls it takes. Numba or Triton is imported only when the first call needs it."""

import functools
import importlib.util
from types import ModuleType

import torch
from torch import Tensor, nn

from tn_lightning.recurrent.lstm import LSTMBackend, LSTMCall, LSTMResult

from .autograd import run_layers
from .checks import check_shapes


class FusedBackend(LSTMBackend):
    """LSTM kernels that follow the schedule themselves: they skip padding, and reset a lane at no cost."""

    name = "fused"
    priority = 10
    takes_device_reset = True

    def unsupported(self, call: LSTMCall) -> str | None:
        """Say why the call is left to another backend."""
        if call.weights[0].weight_hr is not None:
            return "it has no projections"
        if not call.input.numel() or (call.lengths is not None and not call.lengths.any()):
            return "the input is empty"
        for tensor in (call.input, call.h, call.c, *call.flat_weights()):
            if type(tensor) not in (Tensor, nn.Parameter):
                return f"it needs plain tensors, not {type(tensor).__name__}"
            if tensor.is_cpu and tensor.dtype is not torch.float32:
                return f"on a CPU it needs float32, without autocast, not {tensor.dtype}"
        layer = _layer(call.input.device)
        if layer is None:
            return f"it runs on a CPU, or on CUDA with Triton installed, and not on {call.input.device} here"
        return layer.unsupported(call)

    def is_slower(self, call: LSTMCall) -> bool:
        """On a CPU it never is."""
        layer = _layer(call.input.device)
        return call.input.is_cuda and layer is not None and layer.is_slower(call)

    def run(self, call: LSTMCall) -> LSTMResult:
        """Compute a call that is supported."""
        check_shapes(call)
        layer = _layer(call.input.device)
        if layer is None:
            raise ValueError(f"The fused LSTM cannot run this call: {self.unsupported(call)}.")
        return run_layers(call, layer.Passes(call))


@functools.cache
def _layer(device: torch.device) -> ModuleType | None:
    """Import the module with a device's `Passes` and `unsupported`."""
    if device.type == "cpu" or (device.type == "cuda" and importlib.util.find_spec("triton")):
        return importlib.import_module(f"{__package__}.{device.type}.layer")
    return None
