"""Run a job on torch's own threads.

A second pool would compete with torch's, whose threads keep spinning after each operator. So a job is started
through the OpenMP library that torch is linked with, as a compiler starts a parallel region.
"""

import array
import ctypes
import functools
from typing import Any

import torch
from llvmlite import ir
from numba import types

from .job import Share
from .machine import I64, call_function, entry, inline, instruction, pointer, type_of

_NO_TEAM = [0, 0, 0]
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64)


@functools.cache
def openmp() -> tuple[Any, list[int]] | None:
    """Find the function that starts a region, and the three that its threads call; None if torch has none."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    start = library.GOMP_parallel
    start.argtypes, start.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    inside = library.GOMP_barrier, library.omp_get_thread_num, library.omp_get_num_threads
    return start, [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in inside]


def launch(job: tuple[int, ...], threads: int) -> None:
    """Run a job to its end, without the interpreter's lock.

    The job's first field is the address of a kernel. Each thread calls that with the address of a message,
    from which it reads the job and its own place in the team.
    """
    team = openmp() if threads > 1 else None
    message = array.array("q", (*(team[1] if team else _NO_TEAM), *job))
    if team:
        team[0](job[0], message.buffer_info()[0], threads, 0)
    else:
        _Kernel(job[0])(message.buffer_info()[0])


def reader(job: Any) -> Any:
    """Return the instruction that reads a job of this class from a message."""

    @instruction(type_of(job)(types.int64))
    def read(builder: ir.IRBuilder, message: ir.Value) -> ir.Value:
        address = builder.add(builder.lshr(message, I64(2)), I64(2 * len(_NO_TEAM)))
        return builder.load(pointer(builder, address, ir.ArrayType(I64, len(job._fields))))

    return read


@inline
def team_of(message: int) -> Share:
    """Return the thread as a member of all threads, which may be fewer than were asked for."""
    barrier = entry(message // 4, 0)
    if not barrier:
        return Share(0, 0, 1, 0)
    return Share(0, call_function(entry(message // 4, 1)), call_function(entry(message // 4, 2)), barrier)
