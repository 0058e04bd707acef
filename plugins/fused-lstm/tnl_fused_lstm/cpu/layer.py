"""One layer's passes on a CPU, as jobs of sizes and addresses."""

import functools
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from tn_lightning.recurrent.layers import GRUCall, LSTMCall, RNNCall, RNNWeights

from .kernels.backward import backward_loop
from .kernels.cells import gru, lstm
from .kernels.forward import forward_loop, forward_scratch
from .kernels.job import Job, lines, spread
from .kernels.launch import launch
from .kernels.machine import BFLOAT16, WIDTH
from .kernels.product_kernels import SPARE, multiply_kernel, pack_kernel
from .kernels.scratch import group_offset
from .kernels.steps import backward_step, forward_step
from .kernels.tile import tile_kernel
from .memory import address, borrow, fresh
from .schedule import plan, planner
from .speed import is_slower
from .teams import lacks_threads, share_out

_CELLS: dict[type, ModuleType] = {LSTMCall: lstm, GRUCall: gru}


def unsupported(call: RNNCall) -> str | None:
    """Return why a float32 call on the CPU is left to another backend."""
    paired = torch.is_autocast_enabled("cpu")
    if paired and not (BFLOAT16 and torch.get_autocast_dtype("cpu") == torch.bfloat16):
        return "on a CPU it follows only bfloat16 autocast, and for that needs AVX-512 BF16"
    if not is_slower(call):  # Now, so that "auto" passes over an installation in which compiling fails.
        planner()
        _kernels(_CELLS[type(call)], paired, False)
    return lacks_threads()


@functools.cache
def _kernels(cell: ModuleType, paired: bool, backward: bool) -> dict[str, int]:
    """Return the fields of a job that name its kernels. Only these are compiled."""
    return {
        "loop": backward_loop() if backward else forward_loop(),
        "step": backward_step(cell) if backward else forward_step(cell),
        "pack": pack_kernel(not backward),
        "multiply": multiply_kernel(),
        "tile": tile_kernel(paired),
        "paired": paired,
    }


@functools.cache
def _gate_order(gates: int, hidden: int) -> tuple[np.ndarray, int]:
    """Return the row of the weights for each gate column of a record, and that array's address."""
    order = np.argsort(np.arange(gates * hidden) % hidden // WIDTH, kind="stable")
    order = np.pad(order, (0, WIDTH)).astype(np.int64)
    return order, order.ctypes.data // 4


class Passes:
    """Runs the layers of one call. Every tensor that it is given must be contiguous."""

    def __init__(self, call: RNNCall) -> None:
        self.cell = cell = _CELLS[type(call)]
        self.paired = BFLOAT16 and torch.is_autocast_enabled("cpu")
        self.directions, self.leading = call.directions, call.input.shape[:-1]
        _, self.lanes, self.hidden = call.h.shape
        self.sums = cell.GATES * self.hidden
        self.record_size = spread(lines(self.sums) + (cell.STATES + cell.NOTES) * lines(self.hidden))
        lengths = [self.leading[0]] * self.lanes if call.lengths is None else call.lengths.tolist()
        self.steps, self.positions = max(lengths), sum(lengths)
        used, inputs = self.lanes - lengths.count(0), call.weights[-1].weight_ih.shape[1]
        sizes = self.steps, used, self.positions, inputs, self.hidden, cell.GATES / (1 + self.paired)
        self.threads, self.groups = share_out(torch.get_num_threads(), *sizes)
        self.schedule = plan(call, self.groups)

    def forward(
        self, input: Tensor, state: Sequence[Tensor], weights: Sequence[RNNWeights], keep: bool
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Return a layer's results, and each direction's records, which `backward` needs if `keep`."""
        output, final = self._rows(input, self.directions * self.hidden), [*map(torch.empty_like, state)]
        count = self.positions if keep else 2 * self.groups * self.schedule.capacity
        records = [borrow(count * self.record_size) for _ in weights]
        for direction, each in enumerate(weights):
            bias_ih, bias_hh = (input.new_zeros(self.sums) if bias is None else bias for bias in each[2:4])
            fields = {
                **_kernels(self.cell, self.paired, False),
                "records": records[direction].data_ptr() // 4,
                "bias_ih": address(bias_ih, self.sums),
                "bias_hh": address(bias_hh, self.sums),
                "gate_order": _gate_order(self.cell.GATES, self.hidden)[1],
                "keep_records": keep,
            }
            job = self._job(direction, input, each, output, (state, final), fields)
            self._launch(job, self.groups * forward_scratch(job))
        return (output, *final), records

    def backward(
        self,
        input: Tensor,
        weights: Sequence[RNNWeights],
        records: Sequence[Tensor],
        gradients: Sequence[Tensor],
        for_input: bool,
        for_weights: bool,
    ) -> list[Tensor | None]:
        """Return the gradients of the input, the state and each direction's two weights and two biases."""
        d_input = self._rows(input, input.shape[-1]) if for_input else None
        d_state = [*map(torch.empty_like, gradients[1:])]
        shapes = (self.sums, input.shape[-1]), (self.sums, self.hidden), (self.sums,), (self.sums,)
        results = [d_input, *d_state]
        for direction, each in enumerate(weights):
            fields = {
                **_kernels(self.cell, self.paired, True),
                "records": address(records[direction], self.positions * self.record_size),
                "d_input": address(d_input, *input.shape),
                "add_to_d_input": direction > 0,
            }
            for name, shape in zip(each._fields, shapes, strict=False):
                results.append(fresh(input, shape) if for_weights else None)
                fields[f"d_{name}"] = address(results[-1], *shape)
            job = self._job(direction, input, each, gradients[0], (gradients[1:], d_state), fields)
            self._launch(job, group_offset(job, self.groups))
        return results

    def _rows(self, like: Tensor, columns: int) -> Tensor:
        """Make a tensor with a row for each position, and zeros where there is none."""
        rows = fresh(like, (*self.leading, columns))
        return rows if self.positions == self.leading.numel() else rows.zero_()

    def _job(
        self,
        direction: int,
        input: Tensor,
        weights: RNNWeights,
        output: Tensor,
        states: Sequence[Sequence[Tensor]],
        fields: dict[str, int],
    ) -> Job:
        """Complete a job with the fields that both passes share. `states` are those to read and to write."""
        hidden, inputs, schedule = self.hidden, input.shape[-1], self.schedule
        lanes, starts, blocks, rows, resets = schedule.addresses
        offset, shape = direction * self.lanes * hidden, (self.directions, self.lanes, hidden)
        read, written = [[address(each, *shape) + offset for each in state] for state in states]
        return Job(
            inputs=inputs,
            hidden=hidden,
            output_stride=self.directions * hidden,
            record_size=self.record_size,
            gates=self.cell.GATES,
            states=self.cell.STATES,
            sums_apart=self.cell.SUMS_APART,
            groups=self.groups,
            width=schedule.lanes.shape[1],
            steps=self.steps,
            block_count=len(schedule.blocks) - 1,
            capacity=schedule.capacity,
            lanes=lanes,
            starts=starts,
            blocks=blocks,
            rows=rows + 2 * direction * self.positions,
            resets=resets,
            input=address(input, *self.leading, inputs),
            weight_ih=address(weights.weight_ih, self.sums, inputs),
            weight_hh=address(weights.weight_hh, self.sums, hidden),
            output=address(output, *self.leading, self.directions * hidden) + direction * hidden,
            state_in=read[0],
            gap_in=read[-1] - read[0],
            state_out=written[0],
            gap_out=written[-1] - written[0],
            **fields,
        )

    def _launch(self, job: Job, scratch: int) -> None:
        """Run a job, with `scratch` floats of working memory for its groups."""
        buffer = borrow(scratch + self.paired * self.threads * SPARE)
        start = buffer.data_ptr() // 4
        launch(job._replace(scratch=start, spare=start + scratch), min(self.threads, torch.get_num_threads()))
