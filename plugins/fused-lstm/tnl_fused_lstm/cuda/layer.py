"""One layer's passes on a GPU: the products over all steps in torch, the recurrence in one kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional

from tn_lightning.recurrent.lstm import LSTMCall, LSTMResult, LSTMWeights

from . import kernels

_UNITS = kernels.UNITS.value


@functools.cache
def _shared_memory(device: torch.device) -> int:
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0)


@functools.cache
def _processors(device: torch.device) -> int:
    """Count the programs that surely run at once on a device; 0 if the kernels cannot run there."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8 or _shared_memory(device) < 100_000:
        return 0
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception:  # Such as for want of a C compiler.
        return 0
    return properties.multi_processor_count


def _lanes_per_program(call: LSTMCall) -> int | None:
    _, lanes, hidden = call.h.shape
    fitting = (n for n in (16, 32) if -(-lanes // n) * -(-hidden // _UNITS) <= _processors(call.h.device))
    return next(fitting, None)


def _dtype(call: LSTMCall) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else call.input.dtype


def unsupported(call: LSTMCall) -> str | None:
    """Return why a call on a GPU is left to cuDNN."""
    hidden = call.h.shape[2]
    if not _processors(call.h.device):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later, and a working Triton"
    if call.h.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it needs float32, float16 or bfloat16, not {call.h.dtype}"
    if not torch.backends.cudnn.enabled:
        return "it stands in for cuDNN, which is switched off"
    if not _lanes_per_program(call) or call.input.shape[:-1].numel() * 4 * hidden >= 2**31:
        return "the state is too large for this GPU to hold in registers"
    return None


def is_slower(call: LSTMCall) -> bool:
    """Return whether cuDNN is as fast: on short or narrow dense input, and on large float32 products."""
    _, lanes, hidden = call.h.shape
    if call.lengths is None and call.reset is None and (hidden <= 128 or call.input.shape[0] < 32):
        return True
    return _dtype(call) == torch.float32 and lanes * hidden * (hidden + call.input.shape[-1]) > 8e7


def _table(call: LSTMCall) -> Tensor:
    """Make the kernels' table: on the device, as a CUDA graph needs, unless masks come from the host."""
    if call.lengths is None and call.reset is None:
        shape = call.input.shape[:2]
        table = torch.arange(0, 2 * shape.numel(), 2, dtype=torch.int32, device=call.h.device).view(shape)
        return table if call.device_reset is None else table.add_(call.device_reset)
    array = (2 * call.positions() + (0 if call.reset is None else call.reset)).astype(np.int32, order="C")
    return torch.from_numpy(array).pin_memory().to(call.h.device, non_blocking=True)


class Passes:
    """Runs the layers of one call. Every tensor that it is given must be contiguous."""

    def __init__(self, call: LSTMCall) -> None:
        self.directions = call.directions
        self.leading, self.dtype = call.input.shape[:-1], _dtype(call)
        _, self.lanes, self.hidden = call.h.shape
        self.table = _table(call)
        self.steps = len(self.table) if call.lengths is None else int(call.lengths.max())
        self.padded = self.dirty = call.lengths is not None and not call.packed
        self.lanes_per_program = _lanes_per_program(call) or 0
        self.grid = -(-self.hidden // _UNITS), -(-self.lanes // self.lanes_per_program)
        self.precision = "tf32" if torch.backends.cudnn.rnn.fp32_precision == "tf32" else "tf32x3"  # type: ignore[attr-defined]

    def forward(
        self, input: Tensor, state: Sequence[Tensor], weights: Sequence[LSTMWeights], keep: bool
    ) -> tuple[LSTMResult, list[Tensor]]:
        """Return a layer's results, and what `backward` needs."""
        h, c = state
        if self.dirty:  # The caller's padding may hold NaN. The layers' own holds zeros.
            input, self.dirty = input.masked_fill(self.table[:, :, None] < 0, 0), False
        input = input.to(self.dtype).flatten(0, -2)
        output = self._rows(input, *self.leading, self.directions * self.hidden)
        results, records = (output, input.new_empty(h.shape), input.new_empty(h.shape)), [input]
        for direction, each in enumerate(weights):
            weight_ih, weight_hh = each.weight_ih.to(self.dtype), each.weight_hh.to(self.dtype)
            bias = (
                None
                if each.bias_ih is None or each.bias_hh is None
                else (each.bias_ih + each.bias_hh).to(self.dtype)
            )
            gates = functional.linear(input, weight_ih, bias)
            h_before = self._rows(input, input.shape[0], self.hidden)
            c_before = torch.empty_like(h_before, dtype=torch.float32)
            self._launch(
                kernels.forward, direction, gates, h_before, c_before, weight_hh, output, h, c, *results[1:]
            )
            records += [gates, h_before, c_before, weight_ih, weight_hh]
        return results, records

    def backward(
        self,
        input: Tensor,
        weights: Sequence[LSTMWeights],
        records: Sequence[Tensor],
        gradients: Sequence[Tensor],
        for_input: bool,
        for_weights: bool,
    ) -> list[Tensor | None]:
        """Return the gradients of the input, h, c and each direction's two weights and two biases."""
        rows, d_input = records[0], None
        d_state = torch.empty_like(gradients[1]), torch.empty_like(gradients[2])
        programs = triton.next_power_of_2(self.grid[0])
        parts = rows.new_empty((2, programs, self.lanes, self.hidden), dtype=torch.float32)
        d_weights: list[Tensor | None] = []
        for direction in range(self.directions):
            gates, h_before, c_before, weight_ih, weight_hh = records[1 + 5 * direction : 6 + 5 * direction]
            d_gates = self._rows(gates, *gates.shape)
            tensors = gates, d_gates, c_before, weight_hh, *gradients, *d_state, parts
            self._launch(kernels.backward, direction, *tensors, PROGRAMS=programs)
            if for_input:
                d_input = d_gates @ weight_ih if d_input is None else d_input.addmm(d_gates, weight_ih)
            if for_weights:
                transposed, d_bias = d_gates.T, d_gates.sum(0, dtype=torch.float32)
                d_weights += [transposed @ rows, transposed @ h_before, d_bias, d_bias.clone()]
            else:
                d_weights += [None] * 4
        return [None if d_input is None else d_input.view(input.shape), *d_state, *d_weights]

    def _rows(self, like: Tensor, *shape: int) -> Tensor:
        """Make a tensor with a row for each position, and zeros where there is none."""
        return like.new_zeros(shape) if self.padded else like.new_empty(shape)

    def _launch(self, kernel: Any, direction: int, *tensors: Tensor, **constants: int) -> None:
        sizes = self.steps, self.lanes, self.hidden, direction, self.directions
        options = {
            "LANES": self.lanes_per_program,
            "PRECISION": self.precision,
            "launch_cooperative_grid": True,
            # Three stages of loads take up to 144 KiB of shared memory, and two 96 KiB.
            "num_stages": 3 if _shared_memory(self.table.device) >= 160_000 else 2,
        }
        with torch.cuda.device(self.table.device):
            kernel[self.grid](
                *tensors, self.table.new_zeros(32 * self.grid[1]), self.table, *sizes, **options, **constants
            )
