"""Choose how threads share a layer.

They form groups. Groups run their own lanes without waiting for each other, but each needs all of the
weights. The members of a group split its weights, and meet after every step.
"""

import functools
import math

import torch

from .kernels.launch import openmp

_CACHE = 1_100_000  # Bytes of recurrent weights that a core reads again quickly.


def lacks_threads() -> str | None:
    """Return why the kernels cannot use the threads that torch is set to, or None if they can."""
    if openmp() is None and torch.get_num_threads() > 1:
        return "this build of torch has no OpenMP threads to share; it needs torch.set_num_threads(1)"
    return None


@functools.lru_cache(1024)
def share_out(
    threads: int, steps: int, lanes: int, positions: int, inputs: int, hidden: int, gates: float = 4
) -> tuple[int, int]:
    """Return the numbers of threads and of groups that should be fastest, with at most `threads`.

    A gate in bfloat16 counts as a half.
    """

    def nanoseconds(groups: int, members: int) -> float:
        """Estimate one thread's time, forward and backward. The constants are fitted on AMD Zen 5."""
        weights, recurrent = (gates * hidden * depth / members for depth in (inputs + hidden, hidden))
        own = max(steps, positions * math.ceil(lanes / groups) / lanes)
        arithmetic = own * (0.027 * weights + 1.5 * hidden / members)
        packing = weights * (0.5 if groups == 1 else 0.8 if 4 * recurrent <= _CACHE else 2.0)
        reading = 0.04 if 4 * recurrent <= _CACHE else 0.14
        waiting_for_weights = recurrent * max(0, steps * reading - 0.018 * own)
        meeting = 1500 * steps + 4 * own * hidden if members > 1 else 0
        return arithmetic + packing + waiting_for_weights + meeting + (10_000 if groups * members > 1 else 0)

    teams = [
        (groups, members)
        for groups in range(1, min(threads, lanes) + 1)
        for members in sorted({1, max(1, threads // groups // 2), threads // groups})
    ]
    groups, members = min(teams, key=lambda team: nanoseconds(*team))
    return groups * members, groups
