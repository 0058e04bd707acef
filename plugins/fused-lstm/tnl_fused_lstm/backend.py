"""The backend: which calls it takes. Numba or Triton is imported only when the first call needs it."""

import functools
import importlib.util
from types import ModuleType

from torch import Tensor, float32, nn

from tn_lightning.recurrent.layers import Backend, GRUCall, LSTMCall, RNNCall, ScanCall

from .autograd import run_layers
from .checks import check_shapes


class FusedBackend(Backend[RNNCall | ScanCall]):
    """Kernels that follow the schedule themselves: they skip padding, and reset a lane at no cost."""

    name = "fused"
    calls = (LSTMCall, GRUCall, ScanCall)
    priority = 10
    takes_device_reset = True
    takes_cpu_autocast = True

    def unsupported(self, call: RNNCall | ScanCall) -> str | None:
        """Return why the call is left to another backend."""
        if isinstance(call, ScanCall):
            tensors = [call.a, call.b, call.h]
        elif call.weights[0].weight_hr is not None:
            return "it has no projections"
        elif call.lengths is not None and not call.lengths.any():
            return "the input is empty"
        else:
            tensors = [call.input, *call.state, *call.flat_weights()]
        if not tensors[0].numel():
            return "the input is empty"
        for tensor in tensors:
            if type(tensor) not in (Tensor, nn.Parameter):
                return f"it needs plain tensors, not {type(tensor).__name__}"
            if tensor.is_cpu and tensor.dtype is not float32:
                return f"on a CPU it needs float32, not {tensor.dtype}"
        module = _module(call)
        if module is None:
            return f"it runs on a CPU, and an LSTM on CUDA with Triton installed; not on {call.h.device} here"
        return module.unsupported(call)

    def is_slower(self, call: RNNCall | ScanCall) -> bool:
        """Return whether "torch" is as fast."""
        module = _module(call)
        return module is not None and module.is_slower(call)

    def run(self, call: RNNCall | ScanCall) -> tuple[Tensor, ...] | Tensor:
        """Compute a call that is supported."""
        module = _module(call)
        if module is None:
            raise ValueError(f"The fused backend cannot run this call: {self.unsupported(call)}.")
        if isinstance(call, ScanCall):
            return module.run_scan(call)
        check_shapes(call)
        return run_layers(call, module.Passes(call))


def _module(call: RNNCall | ScanCall) -> ModuleType | None:
    """Return the module that runs a call, with its `unsupported` and `is_slower`."""
    if call.h.is_cpu:
        return _imported("cpu.scan" if isinstance(call, ScanCall) else "cpu.layer")
    return _imported("cuda.layer") if call.h.is_cuda and isinstance(call, LSTMCall) else None


@functools.cache
def _imported(name: str) -> ModuleType | None:
    if name == "cuda.layer" and not importlib.util.find_spec("triton"):
        return None
    return importlib.import_module(f"{__package__}.{name}")
