"""The modes of torch that change how a layer runs: tracing, compiling, CUDA graphs and autocast."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_disabled = functools.cache(torch.compiler.disable)


def is_traced(input: Tensor) -> bool:
    """Return whether torch follows this call's operators: to export, trace or transform them.

    Such a call runs on torch's operators alone. A mask that the host read would become a constant, and a
    plugin's kernel would not be seen.
    """
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or in_forward_mode(input)
    )


def in_forward_mode(input: Tensor) -> bool:
    """Return whether forward-mode AD is on, so that the input, the state or a weight may have a tangent."""
    return forward_ad.unpack_dual(input).primal is not input  # Only then is the primal a view.


def is_capturing(tensor: Tensor) -> bool:
    """Return whether work on this tensor is being recorded in a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_autocast(tensor: Tensor) -> bool:
    """Return whether autocast is on for a tensor's device, and would cast it."""
    enabled = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return enabled and tensor.is_floating_point() and tensor.dtype != torch.float64


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Have a function run between the graphs of `torch.compile`, as `nn.LSTM` does.

    `torch.compiler.disable` alone would import the compiler, which takes a second, in programs without it.
    """

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not torch.compiler.is_exporting() and "torch._dynamo" in sys.modules:
            return _disabled(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
