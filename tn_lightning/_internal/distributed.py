"""Where this process stands among those of a job, and exchanging objects between them."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def in_process_group() -> bool:
    """Return whether torch.distributed is in use."""
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    """Return this process's rank in its process group, or 0 without one."""
    return dist.get_rank() if in_process_group() else 0


def world_size() -> int:
    """Return the size of the process group, or 1 without one."""
    return dist.get_world_size() if in_process_group() else 1


def is_rank_zero() -> bool:
    """Return whether this process is alone or the first of its job, also before the job's group exists."""
    if in_process_group():
        return dist.get_rank() == 0
    names = ["RANK"] if "RANK" in os.environ else ["LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"]
    return all(os.environ.get(name, "0") == "0" for name in names)


def all_gather(value: T, processes: int, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return every process's value, by rank. All of them must call this together.

    Args:
        value: Anything that can be pickled.
        processes: How many take part. With 1 nothing is exchanged, even inside a larger process group.
        group: Theirs, if not the default one.
    """
    if processes == 1 or not in_process_group():  # The process that spawned a run has no group.
        return [value]
    values: list[Any] = [None] * processes
    with torch.inference_mode(False):
        dist.all_gather_object(values, value, group)
    return values
