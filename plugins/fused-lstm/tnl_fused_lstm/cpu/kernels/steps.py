"""Apply a cell to the lanes of one step. This is the only code that is compiled for each cell."""

import functools
from types import ModuleType

from numba import types

from .compiler import kernel
from .job import Job, Share, columns_of, lines, next_state, spread, start_of
from .machine import WIDTH, caller, entry, type_of
from .vector import add_each, load, load_each, store, store_each

_ARGUMENTS = types.Tuple([type_of(Job), type_of(Share), *[types.int64] * 4])

call_step = caller(_ARGUMENTS)
"""Call either kernel by its address, with the job, the share, the step and three addresses."""


@functools.cache
def forward_step(cell: ModuleType) -> int:
    """Return the address of the kernel that turns a step's sums into gates, outputs and the next states."""
    gate_count, state_count, apart = cell.GATES, cell.STATES, cell.SUMS_APART

    def forward(arguments: tuple) -> None:
        job, share, step, records, following, h_sums = arguments
        first, units = columns_of(share, job.hidden)
        hidden, line, position = job.hidden, lines(job.hidden), start_of(job, share, step)
        alive, state_offset = start_of(job, share, step + 1) - position, lines(gate_count * hidden)
        for rank in range(alive):
            record, sums = records + rank * job.record_size, h_sums + rank * spread(gate_count * hidden)
            for unit in range(first, first + units, WIDTH):
                n, at = min(WIDTH, hidden - unit), record + gate_count * unit
                from_input = load_each(gate_count, job.bias_ih + unit, hidden, n)
                from_input = add_each(from_input, load_each(gate_count, at, n, n))
                from_h = load_each(gate_count, job.bias_hh + unit, hidden, n)
                if apart:
                    from_h = add_each(from_h, load_each(gate_count, sums + gate_count * unit, n, n))
                gates, notes = cell.activate(from_input, from_h)
                store_each(gates, at, n, n)
                store_each(notes, record + state_offset + state_count * line + unit, line, n)
        # A loop of its own: short chains of dependent instructions overlap better than one long one.
        for rank in range(alive):
            record = records + rank * job.record_size
            output = job.output + entry(job.rows, position + rank) * job.output_stride
            to, gap, reset = next_state(job, share, step + 1, rank, following)
            for unit in range(first, first + units, WIDTH):
                n = min(WIDTH, hidden - unit)
                gates = load_each(gate_count, record + gate_count * unit, n, n)
                state = cell.advance(gates, load_each(state_count, record + state_offset + unit, line, n))
                store(output + unit, state[0], n)
                store_each(load_each(state_count, 0, 0, 0) if reset else state, to + unit, gap, n)

    return kernel(forward, _ARGUMENTS, variant=cell.__name__.rpartition(".")[2])


@functools.cache
def backward_step(cell: ModuleType) -> int:
    """Return the address of the kernel that gives a step's sums their gradients, and carries the state's."""
    gate_count, state_count, note_count, apart = cell.GATES, cell.STATES, cell.NOTES, cell.SUMS_APART

    def backward(arguments: tuple) -> None:
        job, share, step, d_input_sums, d_h_sums, d_states = arguments
        first, units = columns_of(share, job.hidden)
        hidden, line, position = job.hidden, lines(job.hidden), start_of(job, share, step)
        for rank in range(start_of(job, share, step + 1) - position):
            record, row = (
                job.records + (position + rank) * job.record_size,
                rank * spread(gate_count * hidden),
            )
            state, d_state = record + lines(gate_count * hidden), d_states + rank * state_count * line
            d_output = job.output + entry(job.rows, position + rank) * job.output_stride
            for unit in range(first, first + units, WIDTH):
                n = min(WIDTH, hidden - unit)
                d_next = load_each(state_count, d_state + unit, line, n)
                d_from_input, d_from_h, d_previous = cell.differentiate(
                    load_each(gate_count, record + gate_count * unit, n, n),
                    load_each(note_count, state + state_count * line + unit, line, n),
                    load_each(state_count, state + unit, line, n),
                    (d_next[0] + load(d_output + unit, n),) + d_next[1:],  # noqa: RUF005
                )
                store_each(d_previous, d_state + unit, line, n)
                store_each(d_from_input, d_input_sums + row + unit, hidden, n)
                if apart:
                    store_each(d_from_h, d_h_sums + row + unit, hidden, n)

    return kernel(backward, _ARGUMENTS, variant=cell.__name__.rpartition(".")[2])
