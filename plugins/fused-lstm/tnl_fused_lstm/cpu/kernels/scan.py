"""The linear recurrence. Its work is reading and writing, so each pass touches every value once."""

import functools
from typing import NamedTuple

from numba import types

from .compiler import kernel
from .job import Share, columns_of
from .launch import reader, team_of
from .machine import WIDTH, flag, inline
from .vector import load, multiply_add, splat, store, where_zero


class ScanJob(NamedTuple):
    """One pass over `(steps, lanes, width)`. Its results are contiguous; `a` and `terms` have two strides.

    Attributes:
        resets: The address in bytes of the `(steps, lanes)` bool mask, or 0.
        terms: Forward `b`; backward the gradient of `h`.
    """

    kernel: int
    steps: int
    lanes: int
    width: int
    resets: int
    a: int
    a_step: int
    a_lane: int
    terms: int
    terms_step: int
    terms_lane: int
    start: int
    h: int
    # Backward only.
    d_a: int = 0
    d_b: int = 0
    d_start: int = 0


_read_job = reader(ScanJob)


@functools.cache
def scan_loop(backward: bool) -> int:
    """Return the address of the kernel that runs a job."""
    return kernel(_backward if backward else _forward, types.int64)


@inline
def _part(job: ScanJob, team: Share) -> tuple[int, int, int, int]:
    """Return the thread's first and last lane and column, each end excluded: it splits one of the two."""
    if job.lanes % team.members and job.width >= WIDTH * job.lanes:
        first, columns = columns_of(team, job.width)
        return 0, job.lanes, first, first + columns
    return (
        job.lanes * team.member // team.members,
        job.lanes * (team.member + 1) // team.members,
        0,
        job.width,
    )


def _forward(message: int) -> None:
    job = _read_job(message)
    top, bottom, left, right = _part(job, team_of(message))
    for step in range(job.steps):
        for lane in range(top, bottom):
            row = step * job.lanes + lane
            a = job.a + step * job.a_step + lane * job.a_lane
            b = job.terms + step * job.terms_step + lane * job.terms_lane
            h = job.h + row * job.width
            before = h - job.lanes * job.width if step else job.start + lane * job.width
            reset = job.resets != 0 and flag(job.resets + row)
            for i in range(left, right, WIDTH):
                n = right - i
                factor, term = splat(0.0) if reset else load(a + i, n), load(b + i, n)
                store(h + i, where_zero(factor, term, multiply_add(factor, load(before + i, n), term)), n)


def _backward(message: int) -> None:
    """Carry the gradient back in `d_start`, which begins as zeros. Zero times NaN or inf counts as zero."""
    job, zero = _read_job(message), splat(0.0)
    top, bottom, left, right = _part(job, team_of(message))
    for step in range(job.steps - 1, -1, -1):
        for lane in range(top, bottom):
            row = step * job.lanes + lane
            a = job.a + step * job.a_step + lane * job.a_lane
            dh = job.terms + step * job.terms_step + lane * job.terms_lane
            at, carried = row * job.width, job.d_start + lane * job.width
            before = job.h + at - job.lanes * job.width if step else job.start + lane * job.width
            reset = job.resets != 0 and flag(job.resets + row)
            for i in range(left, right, WIDTH):
                n = right - i
                total = load(dh + i, n) + load(carried + i, n)
                factor, h = (zero, zero) if reset else (load(a + i, n), load(before + i, n))
                store(job.d_b + at + i, total, n)
                store(carried + i, where_zero(total, zero, where_zero(factor, zero, total * factor)), n)
                if job.d_a:
                    store(job.d_a + at + i, where_zero(total, zero, where_zero(h, zero, total * h)), n)
