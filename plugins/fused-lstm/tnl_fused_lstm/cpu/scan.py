"""`scan` on a CPU, as a node of torch's graph."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tn_lightning.recurrent.layers import ScanCall
from tn_lightning.recurrent.layers.blocked_scan import scan_gradients

from ..autograd import needs_operators
from .kernels.launch import launch
from .kernels.scan import ScanJob, scan_loop
from .memory import address, fresh
from .teams import lacks_threads

_VALUES_PER_THREAD = 30_000  # Fewer do not repay starting a thread.


def unsupported(call: ScanCall) -> str | None:
    """Return why a float32 call on the CPU is left to another backend."""
    if not is_slower(call):  # Now, so that "auto" passes over an installation in which compiling fails.
        scan_loop(False)
    return lacks_threads()


def is_slower(call: ScanCall) -> bool:
    """Return whether "torch" is as fast: on one step, and on many lanes that leave the vectors empty."""
    steps, lanes = call.b.shape[:2]
    return steps == 1 or (
        lanes > 256 and call.h.numel() < 8 * lanes and not _is_flat(call.a, call.b, call.reset)
    )


def _is_flat(a: Tensor, terms: Tensor, reset: np.ndarray | None) -> bool:
    """Return whether nothing tells the lanes apart, so that they can run as one."""
    return reset is None and a.is_contiguous() and terms.is_contiguous()


def run_scan(call: ScanCall) -> Tensor:
    """Compute a call."""
    reset = None if call.reset is None else np.ascontiguousarray(call.reset, bool)
    if call.a.shape != call.b.shape or (reset is not None and reset.shape != call.b.shape[:2]):
        raise ValueError(f"The fused scan needs a and reset to fit b, of shape {tuple(call.b.shape)}.")
    if torch.is_grad_enabled() and (call.a.requires_grad or call.b.requires_grad or call.h.requires_grad):
        return _Scan.apply(call.a, call.b, call.h, reset)
    return _forward(call.a, call.b, call.h, reset)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, start: Tensor, reset: np.ndarray | None) -> Tensor:
        h, ctx.reset = _forward(a, b, start, reset), reset
        ctx.save_for_backward(a, start, h)
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, start, h = ctx.saved_tensors
        if needs_operators([grad]):
            return *scan_gradients(a, start, h, grad, ctx.reset), None
        d_a, d_b = fresh(h, h.shape) if ctx.needs_input_grad[0] else None, fresh(h, h.shape)
        d_start = h.new_zeros(h.shape[1:])
        results = address(d_a, *h.shape), address(d_b, *h.shape), address(d_start, *h.shape[1:])
        _launch(a, grad, start, h.contiguous(), ctx.reset, results)
        return d_a, d_b, d_start, None


def _forward(a: Tensor, b: Tensor, start: Tensor, reset: np.ndarray | None) -> Tensor:
    h = fresh(b, b.shape)
    _launch(a, b, start, h, reset, ())
    return h


def _launch(
    a: Tensor, terms: Tensor, start: Tensor, h: Tensor, reset: np.ndarray | None, gradients: tuple[int, ...]
) -> None:
    """Run the forward pass, or with the addresses of `gradients` the backward pass."""
    shape = h.shape
    lanes = 1 if _is_flat(a, terms, reset) else shape[1]
    sizes = shape[0], lanes, shape.numel() // shape[0] // lanes
    a, terms, start = _rows(a, sizes), _rows(terms, sizes), start.contiguous()
    fields = [scan_loop(bool(gradients)), *sizes, 0 if reset is None else reset.ctypes.data]
    for rows in a, terms:
        fields += [rows.data_ptr() // 4, *rows.stride()[:2]]
    fields += [address(start, *shape[1:]), address(h, *shape), *gradients]
    launch(ScanJob(*fields), min(torch.get_num_threads(), shape.numel() // _VALUES_PER_THREAD))


def _rows(tensor: Tensor, sizes: tuple[int, int, int]) -> Tensor:
    """Return a tensor as `(steps, lanes, width)` with contiguous rows. Steps and lanes may stay expanded."""
    rows = tensor.resolve_neg().reshape(sizes)
    rows = rows if rows.stride(2) == 1 else rows.contiguous()
    if rows.dtype is not torch.float32 or not rows.is_cpu or rows.data_ptr() % 4:
        raise ValueError(f"The fused scan needs float32 on the CPU, but got {rows.dtype} on {rows.device}.")
    return rows
