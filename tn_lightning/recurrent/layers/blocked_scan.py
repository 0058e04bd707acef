"""The "torch" backend's scan: written in place, with a backward pass that is the same scan in reverse."""

import cmath
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .calls import ScanCall
from .gather import send

# With fewer values in a step than this, calling an operator costs more than its work.
_NARROW = 2048

Resets = tuple[Tensor, ...] | None
"""The steps and the lanes of the resets."""


def run_blocked_scan(call: ScanCall) -> Tensor:
    """Compute a call, in which a reset becomes a factor of zero."""
    return _Scan.apply(call.a, call.b, call.h, call.reset)


class _Scan(torch.autograd.Function):
    """Each pass runs at full speed first. If NaN or inf turn up, it runs again with zeros that stop them."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, start: Tensor, reset: np.ndarray | None) -> Tensor:
        ctx.reset, ctx.resets = reset, _listed(reset, a.device)
        factors, h = _zeroed(a, ctx.resets), b.new_empty(b.shape)
        ctx.finite = _solve(factors, b, start, h, reverse=False)
        if not ctx.finite:
            for step, before in enumerate([start, *h[:-1]]):
                h[step] = factors[step] * before.where(factors[step] != 0, 0) + b[step]
        ctx.save_for_backward(a, factors, start, h)
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        a, factors, start, h = (each.conj() for each in ctx.saved_tensors)
        if ctx.finite and not torch.is_grad_enabled():
            grad_a, grad_b = h.new_empty(h.shape), h.new_empty(h.shape)
            grad_b[-1] = grad[-1]
            if _solve(factors[1:], grad[:-1], grad[-1], grad_b[:-1], reverse=True):
                torch.mul(grad_b[0], start, out=grad_a[0])
                torch.mul(grad_b[1:], h[:-1], out=grad_a[1:])
                if ctx.resets:
                    grad_a[ctx.resets] = 0
                return grad_a, grad_b, grad_b[0] * factors[0], None
        return *scan_gradients(a, start, h, grad, ctx.reset), None


def scan_gradients(
    a: Tensor, start: Tensor, h: Tensor, grad: Tensor, reset: np.ndarray | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of a, b and the start, in operators that can be differentiated again."""
    resets = _listed(reset, a.device)
    factors, steps = _zeroed(a, resets), [grad[-1]]
    for factor, term in zip(factors.unbind()[:0:-1], grad.unbind()[-2::-1], strict=True):
        steps.append(term + _times(factor, steps[-1]))
    grad_b = torch.stack(steps[::-1])
    grad_a = _zeroed(_times(grad_b, torch.cat([start[None], h[:-1]])), resets)
    return grad_a, grad_b, _times(grad_b[0], factors[0])


def _listed(reset: np.ndarray | None, device: torch.device) -> Resets:
    return None if reset is None else send(np.argwhere(reset), device).unbind(1)


def _zeroed(tensor: Tensor, resets: Resets) -> Tensor:
    return tensor.index_put(resets, tensor.new_zeros(())) if resets else tensor


def _times(x: Tensor, y: Tensor) -> Tensor:
    """Multiply, such that zero times NaN or inf is zero."""
    return x.where(x.isfinite() | (y != 0), 0) * y.where(y.isfinite() | (x != 0), 0)


def _solve(a: Tensor, b: Tensor, h: Tensor, out: Tensor, *, reverse: bool) -> bool:
    """Write the scan from `h` into `out`, and return whether it is finite, which each sweep's end shows."""

    def steps(*tensors: Tensor, dim: int = 0) -> list[tuple[Tensor, ...]]:
        return list(zip(*(each.unbind(dim) for each in tensors), strict=True))[:: -1 if reverse else 1]

    size = math.isqrt(len(b) // 2)
    if h.numel() >= _NARROW or size < 3:
        return cmath.isfinite(_sweep(steps(a, b, out), h).sum().item())

    # Blocks of steps run side by side: from zero, to find where each really starts, and then from there.
    count, spare = divmod(len(b), size)
    whole = slice(spare, None) if reverse else slice(count * size)
    rest = slice(spare) if reverse else slice(count * size, None)
    blocks = [each[whole].unflatten(0, (count, size)) for each in (a, b, out)]
    within = steps(*blocks, dim=1)
    starts = h.new_empty(count + 1, *h.shape)
    before, after = (starts[1:], starts[:-1]) if reverse else (starts[:-1], starts[1:])
    starts[-1 if reverse else 0] = h
    h = _sweep(steps(blocks[0].prod(1), _sweep(within, torch.zeros_like(h)), after), h)
    ends = _sweep(within, before)
    return cmath.isfinite((ends.sum() + _sweep(steps(a[rest], b[rest], out[rest]), h).sum()).item())


def _sweep(steps: Iterable[tuple[Tensor, ...]], h: Tensor) -> Tensor:
    for a, b, out in steps:
        h = torch.addcmul(b, a, h, out=out)
    return h
