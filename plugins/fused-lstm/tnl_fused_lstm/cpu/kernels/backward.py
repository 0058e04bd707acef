"""The backward time loop.

The gradients of the sums are held for one block of steps only, and go into those of the input and the weights
while they are still in the cache. The records are left as they are, so the pass can be repeated.
"""

import functools

from numba import types

from .compiler import kernel
from .job import (
    Job,
    Share,
    columns_of,
    is_reset,
    lane_of,
    lines,
    records_to_fetch,
    share_of,
    spread,
    start_of,
    wait,
)
from .launch import reader, team_of
from .machine import WIDTH, entry, inline
from .product import multiply, pack
from .product_kernels import Rows
from .scratch import scratch_of
from .steps import call_step
from .vector import load, splat, store
from .weight_gradients import add_bias_gradients, add_weight_gradients, sum_groups

_read_job = reader(Job)


@functools.cache
def backward_loop() -> int:
    """Return the address of the kernel that runs a backward job."""
    return kernel(_work, types.int64)


def _work(message: int) -> None:
    """Run the thread's lanes and units back through time, one block of steps after another."""
    job, team = _read_job(message), team_of(message)
    sums, stride = job.gates * job.hidden, spread(job.gates * job.hidden)
    for task in range(team.member, max(team.members, job.groups), team.members):
        share = share_of(job, team, task)
        scratch = scratch_of(job, share.group)
        first, units = columns_of(share, job.hidden)
        first_input, inputs = columns_of(share, job.inputs)
        weight_hh, weight_ih = scratch.weight_hh + first * sums, scratch.weight_ih + first_input * sums
        pack(job, weight_hh, Rows(job.weight_hh + first, job.hidden, 0), sums, units)
        if job.d_input:
            pack(job, weight_ih, Rows(job.weight_ih + first_input, job.inputs, 0), sums, inputs)
        dh = Rows(scratch.d_states + first, job.states * lines(job.hidden), 0)
        _move_states(job, share, scratch.d_states, True)

        for block in range(job.block_count - 1, -1, -1):
            begin, end = entry(job.blocks, block), entry(job.blocks, block + 1)
            position = start_of(job, share, begin)
            count = start_of(job, share, end) - position
            for step in range(end - 1, begin - 1, -1):
                start = start_of(job, share, step)
                alive, row = start_of(job, share, step + 1) - start, (start - position) * stride
                d_input_sums, d_h_sums = scratch.d_input_sums + row, scratch.d_h_sums + row
                call_step(job.step, (job, share, step, d_input_sums, d_h_sums, scratch.d_states))
                wait(share)
                if job.d_weight_ih:
                    add_bias_gradients(job, share, scratch, row, start, alive)
                # Meanwhile the records of the step before come into the cache.
                before, d_sums = start_of(job, share, max(0, step - 1)), Rows(d_h_sums, stride, 0)
                soon = records_to_fetch(job, share, job.records + before * job.record_size, start - before)
                multiply(job, team, dh, d_sums, 1, weight_hh, (alive, sums, units), True, soon)
                _stop_at_resets(job, share, scratch.d_states, start, alive)
            if job.d_input:
                d_input = Rows(job.d_input + first_input, job.inputs, job.rows + 2 * position)
                d_sums, add = Rows(scratch.d_input_sums, stride, 0), job.add_to_d_input != 0
                multiply(job, team, d_input, d_sums, 1, weight_ih, (count, sums, inputs), add)
            if job.d_weight_ih:
                add_weight_gradients(job, team, share, scratch, position, count)
            wait(share)
        _move_states(job, share, scratch.d_states, False)
    if job.d_weight_ih:
        wait(team)
        sum_groups(job, team)


@inline
def _stop_at_resets(job: Job, share: Share, d_states: int, start: int, alive: int) -> None:
    first, units = columns_of(share, job.hidden)
    for rank in range(alive):
        for part in range(job.states if is_reset(job, start + rank) else 0):
            for unit in range(first, first + units, WIDTH):
                store(d_states + (rank * job.states + part) * lines(job.hidden) + unit, splat(0.0), WIDTH)


@inline
def _move_states(job: Job, share: Share, d_states: int, inward: bool) -> None:
    """Fetch the gradients of the final state, or deliver those of the initial one."""
    first, units = columns_of(share, job.hidden)
    for rank in range(job.width):
        lane = lane_of(job, share, rank) * job.hidden
        for part in range(job.states if lane >= 0 else 0):
            own = d_states + (rank * job.states + part) * lines(job.hidden)
            source = job.state_in + part * job.gap_in + lane if inward else own
            to = own if inward else job.state_out + part * job.gap_out + lane
            for unit in range(first, first + units, WIDTH):
                store(to + unit, load(source + unit, job.hidden - unit), job.hidden - unit)
