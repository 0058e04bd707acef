"""The gradients of the weights and biases, from those of the sums."""

from .job import Job, Share, columns_of, lines, spread, start_of, wait
from .machine import WIDTH, inline
from .product import multiply, pack
from .product_kernels import Rows
from .scratch import Scratch, scratch_of
from .vector import load, splat, store


@inline
def add_weight_gradients(
    job: Job, team: Share, share: Share, scratch: Scratch, position: int, count: int
) -> None:
    """Add one block's part to the group's gradients. The block that comes last in time starts them."""
    sums, stride = job.gates * job.hidden, spread(job.gates * job.hidden)
    add = position + count < start_of(job, share, job.steps)
    first, rows = columns_of(share, sums)
    input = Rows(job.input, job.inputs, job.rows + 2 * position)
    h = Rows(job.records + position * job.record_size + lines(sums), job.record_size, 0)
    # Each member packs some of the columns, and then multiplies its rows by every member's.
    for packed, source, total in (scratch.input, input, job.inputs), (scratch.h, h, job.hidden):
        left, columns = columns_of(share, total)
        own = Rows(source.base + left, source.stride, source.table)
        pack(job, packed + left * count, own, count, columns)
    wait(share)
    d_weight_ih = scratch.d_weight_ih if share.group else job.d_weight_ih
    d_weight_hh = scratch.d_weight_hh if share.group else job.d_weight_hh
    for gradient, d_sums, packed, total in (
        (d_weight_ih, scratch.d_input_sums, scratch.input, job.inputs),
        (d_weight_hh, scratch.d_h_sums, scratch.h, job.hidden),
    ):
        for member in range(share.members):
            left, columns = columns_of(Share(share.group, member, share.members, 0), total)
            result, transposed = Rows(gradient + first * total + left, total, 0), Rows(d_sums + first, 1, 0)
            multiply(
                job, team, result, transposed, stride, packed + left * count, (rows, count, columns), add
            )


@inline
def add_bias_gradients(job: Job, share: Share, scratch: Scratch, row: int, position: int, count: int) -> None:
    """Add one step's part, which begins `row` floats into the block, while it is in the nearest cache."""
    first, columns = columns_of(share, job.gates * job.hidden)
    stride, add = spread(job.gates * job.hidden), position + count < start_of(job, share, job.steps)
    for side in range(1 + job.sums_apart if count else 0):
        to, source = (
            (scratch.d_bias_hh, scratch.d_h_sums) if side else (scratch.d_bias_ih, scratch.d_input_sums)
        )
        for column in range(first, first + columns, WIDTH):
            n, summed = first + columns - column, splat(0.0)
            for i in range(count):
                summed = summed + load(source + row + i * stride + column, n)
            store(to + column, summed + load(to + column, n) if add else summed, n)


@inline
def sum_groups(job: Job, team: Share) -> None:
    """Add the groups' gradients of the weights up, in a fixed order, once all groups have finished."""
    sums = job.gates * job.hidden
    for group in range(job.groups):
        scratch = scratch_of(job, group)
        if group:
            _add(team, job.d_weight_ih, scratch.d_weight_ih, sums * job.inputs, True)
            _add(team, job.d_weight_hh, scratch.d_weight_hh, sums * job.hidden, True)
        _add(team, job.d_bias_ih, scratch.d_bias_ih, sums, group > 0)
        _add(team, job.d_bias_hh, scratch.d_bias_hh, sums, group > 0)


@inline
def _add(share: Share, to: int, source: int, total: int, keep: bool) -> None:
    first, count = columns_of(share, total)
    for i in range(first, first + count, WIDTH):
        value = load(source + i, total - i)
        store(to + i, value + load(to + i, total - i) if keep else value, total - i)
