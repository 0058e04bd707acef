"""What Python hands to the threads, and each thread's share of it."""

from typing import NamedTuple

from .machine import LINE, WIDTH, call_function, entry, inline


class Job(NamedTuple):
    """One pass over one direction of one layer, as sizes and addresses. An address of 0 means absent.

    The schedule's arrays are described in `tnl_fused_lstm.cpu.schedule`. A record is what one position keeps
    for the backward pass: its gates, the state that it started from, and the cell's notes, each in whole
    cache lines. The gates come in runs of WIDTH units, all gates of a run together; the last may be shorter.
    """

    # The kernels: the time loop, the cell's step, and those of the products.
    loop: int
    step: int
    pack: int
    multiply: int
    tile: int
    paired: int  # 1 if the tile multiplies pairs of bfloat16.
    # The sizes, and what the cell says of itself.
    inputs: int
    hidden: int
    output_stride: int
    record_size: int
    gates: int
    states: int
    sums_apart: int
    # The schedule.
    groups: int
    width: int
    steps: int
    block_count: int
    capacity: int
    lanes: int
    starts: int
    blocks: int
    rows: int
    resets: int
    # The layer.
    input: int
    weight_ih: int
    weight_hh: int
    records: int
    # The forward pass reads the initial state and writes the output and the final state. The backward pass
    # reads the gradients of those two, and writes the initial state's. A gap leads from h to a second tensor.
    output: int
    state_in: int
    gap_in: int
    state_out: int
    gap_out: int
    # Working memory: the groups', and with `paired` the threads'.
    scratch: int = 0
    spare: int = 0
    # Forward only.
    bias_ih: int = 0
    bias_hh: int = 0
    gate_order: int = 0
    keep_records: int = 0
    # Backward only.
    d_input: int = 0
    add_to_d_input: int = 0
    d_weight_ih: int = 0
    d_weight_hh: int = 0
    d_bias_ih: int = 0
    d_bias_hh: int = 0


class Share(NamedTuple):
    """One thread's part: the lanes of one group, and one of `members` parts of the columns."""

    group: int
    member: int
    members: int
    barrier: int


@inline
def share_of(job: Job, team: Share, task: int) -> Share:
    """Return a task's share. There is a task for each thread of the team, or each group if those are more."""
    group = task % job.groups
    members = max(1, (team.members - group + job.groups - 1) // job.groups)
    return Share(group, task // job.groups, members, team.barrier if team.members > job.groups else 0)


@inline
def wait(share: Share) -> None:
    """Wait for all threads, if any group has several."""
    if share.barrier:
        call_function(share.barrier)


@inline
def columns_of(share: Share, total: int) -> tuple[int, int]:
    """Return the first of the thread's columns, which starts a vector, and their number."""
    first = (total * share.member // share.members + WIDTH // 2) & -WIDTH
    stop = (total * (share.member + 1) // share.members + WIDTH // 2) & -WIDTH
    return first, max(0, (total if share.member + 1 == share.members else min(stop, total)) - first)


@inline
def start_of(job: Job, share: Share, step: int) -> int:
    """Return the number of the group's first position at a step."""
    return entry(job.starts, share.group * (job.steps + 2) + step)


@inline
def lane_of(job: Job, share: Share, rank: int) -> int:
    """Return the group's lane with this rank by length, or -1 if it has fewer."""
    return entry(job.lanes, share.group * job.width + rank)


@inline
def is_reset(job: Job, position: int) -> bool:
    """Return whether a position starts from zeros."""
    return job.resets != 0 and entry(job.resets, position) != 0


@inline
def lines(floats: int) -> int:
    """Round up to whole cache lines."""
    return (floats + LINE - 1) & -LINE


@inline
def spread(floats: int) -> int:
    """Round up to an odd number of cache lines: rows so far apart do not compete for the cache's sets."""
    return lines(floats) | LINE


@inline
def next_state(job: Job, share: Share, step: int, rank: int, records: int) -> tuple[int, int, bool]:
    """Return where a lane's state goes before a step, its gap, and whether it goes as zeros.

    That is the lane's place among the step's `records`, or the final state if the lane has ended.
    """
    position = start_of(job, share, step) + rank
    if position < start_of(job, share, step + 1):
        state = records + rank * job.record_size + lines(job.gates * job.hidden)
        return state, lines(job.hidden), is_reset(job, position)
    return job.state_out + lane_of(job, share, rank) * job.hidden, job.gap_out, False


@inline
def records_to_fetch(job: Job, share: Share, records: int, count: int) -> tuple[int, int]:
    """Return the address and size of some records to prefetch: none if other threads own parts of them."""
    return records, count * job.record_size if share.members == 1 else 0
