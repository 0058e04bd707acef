"""Where the backward pass keeps its working arrays, within one buffer."""

from typing import NamedTuple

from .job import Job, lines, spread
from .machine import inline


class Scratch(NamedTuple):
    """The addresses of a group's working arrays.

    The gradients of the two sums are one array unless the cell keeps them apart, and so are the biases'.
    """

    weight_ih: int
    weight_hh: int
    d_input_sums: int
    d_h_sums: int
    input: int
    h: int
    d_states: int
    d_weight_ih: int
    d_weight_hh: int
    d_bias_ih: int
    d_bias_hh: int
    end: int


@inline
def _lay_out(job: Job, start: int, first: bool) -> Scratch:
    """Lay a group's working arrays out from `start`. The first group sums straight into the results."""
    sums = job.gates * job.hidden
    weight_hh = start + sums * lines(job.inputs)
    d_input_sums = weight_hh + sums * lines(job.hidden)
    d_h_sums = d_input_sums + job.sums_apart * job.capacity * spread(sums)
    input = d_h_sums + job.capacity * spread(sums)
    h = input + job.capacity * lines(job.inputs)
    d_states = h + job.capacity * lines(job.hidden)
    d_weight_ih = d_states + job.width * job.states * lines(job.hidden)
    d_weight_hh = d_weight_ih + (0 if first else lines(sums * job.inputs))
    d_bias_ih = d_weight_hh + (0 if first else lines(sums * job.hidden))
    d_bias_hh = d_bias_ih + job.sums_apart * lines(sums)
    return Scratch(
        start,
        weight_hh,
        d_input_sums,
        d_h_sums,
        input,
        h,
        d_states,
        d_weight_ih,
        d_weight_hh,
        d_bias_ih,
        d_bias_hh,
        d_bias_hh + lines(sums),
    )


@inline
def group_offset(job: Job, group: int) -> int:
    """Count the floats of scratch that the groups before this one take."""
    return _lay_out(job, 0, True).end + (group - 1) * _lay_out(job, 0, False).end if group else 0


@inline
def scratch_of(job: Job, group: int) -> Scratch:
    """Return the addresses of a group's working arrays."""
    return _lay_out(job, job.scratch + group_offset(job, group), group == 0)
