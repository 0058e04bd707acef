"""The forward time loop."""

import functools

from numba import types

from .compiler import kernel
from .job import (
    Job,
    Share,
    columns_of,
    lane_of,
    lines,
    next_state,
    records_to_fetch,
    share_of,
    spread,
    start_of,
    wait,
)
from .launch import reader, team_of
from .machine import WIDTH, entry, inline
from .product import multiply, multiply_once, pack
from .product_kernels import Rows
from .steps import call_step
from .vector import load, store

_read_job = reader(Job)


@functools.cache
def forward_loop() -> int:
    """Return the address of the kernel that runs a forward job."""
    return kernel(_work, types.int64)


@inline
def forward_scratch(job: Job) -> int:
    """Count the floats that a group needs for its packed weights, and for one step's sums from h."""
    columns = job.gates * job.hidden
    return (job.inputs + job.hidden) * lines(columns) + job.sums_apart * job.width * spread(columns)


def _work(message: int) -> None:
    """Run the thread's lanes and units through time, one block of steps after another."""
    job, team = _read_job(message), team_of(message)
    size, columns = job.record_size, job.gates * job.hidden
    for task in range(team.member, max(team.members, job.groups), team.members):
        share = share_of(job, team, task)
        first, units = columns_of(share, job.hidden)
        left, own = job.gates * first, job.gates * units
        scratch = job.scratch + share.group * forward_scratch(job)
        packed_ih = scratch + left * job.inputs
        packed_hh = scratch + lines(columns) * job.inputs + left * job.hidden
        h_sums, order = scratch + lines(columns) * (job.inputs + job.hidden), job.gate_order + 2 * left
        weight_ih, weight_hh = Rows(job.weight_ih, job.inputs, order), Rows(job.weight_hh, job.hidden, order)
        if job.block_count > 1:
            pack(job, packed_ih, weight_ih, job.inputs, own)
        if job.steps > 1:
            pack(job, packed_hh, weight_hh, job.hidden, own)
        _begin(job, share)

        for block in range(job.block_count):
            begin, end = entry(job.blocks, block), entry(job.blocks, block + 1)
            position, records = start_of(job, share, begin), _records(job, share, block)
            count = start_of(job, share, end) - position
            sums, input = Rows(records + left, size, 0), Rows(job.input, job.inputs, job.rows + 2 * position)
            if job.block_count > 1:
                multiply(job, team, sums, input, 1, packed_ih, (count, job.inputs, own), False)
            else:
                multiply_once(job, team, sums, input, weight_ih, packed_ih, (count, job.inputs, own), False)
            for step in range(begin, end):
                alive = start_of(job, share, step + 1) - start_of(job, share, step)
                following = records + alive * size if step + 1 < end else _records(job, share, block + 1)
                h, add = Rows(records + lines(columns), size, 0), not job.sums_apart
                sums = Rows(records + left, size, 0) if add else Rows(h_sums + left, spread(columns), 0)
                wait(share)
                if job.steps > 1:
                    soon = records_to_fetch(job, share, following, alive)
                    multiply(job, team, sums, h, 1, packed_hh, (alive, job.hidden, own), add, soon)
                else:
                    multiply_once(job, team, sums, h, weight_hh, packed_hh, (alive, job.hidden, own), add)
                call_step(job.step, (job, share, step, records, following, h_sums))
                records = following


@inline
def _records(job: Job, share: Share, block: int) -> int:
    """Return the address of a block's records. Without a backward pass, two places serve all in turn."""
    kept = start_of(job, share, entry(job.blocks, block))
    number = kept if job.keep_records else (2 * share.group + block % 2) * job.capacity
    return job.records + number * job.record_size


@inline
def _begin(job: Job, share: Share) -> None:
    first, units = columns_of(share, job.hidden)
    for rank in range(job.width):
        lane = lane_of(job, share, rank)
        if lane >= 0:
            to, gap, reset = next_state(job, share, 0, rank, _records(job, share, 0))
            for part in range(job.states):
                source = job.state_in + part * job.gap_in + lane * job.hidden
                for unit in range(first, first + units, WIDTH):
                    n = job.hidden - unit
                    store(to + part * gap + unit, load(source + unit, 0 if reset else n), n)
