"""Matrix products of any size, as the time loops call them.

Their kernels are called by address. Numba would otherwise compile them again into every caller.
"""

from .job import Job, Share
from .machine import caller, inline
from .product_kernels import MULTIPLY, PACK, SPARE, Rows
from .tile import PANEL

_call_pack, _call_multiply = caller(PACK), caller(MULTIPLY)


@inline
def pack(job: Job, to: int, matrix: Rows, depth: int, columns: int) -> None:
    """Pack a right-hand matrix, into at most `depth * padded(columns)` floats.

    A backward job packs the matrix as it is. A forward job packs its transpose, and needs a table of
    `padded(columns)` rows.
    """
    _call_pack(job.pack, (job.paired, to, matrix, depth, columns))


@inline
def multiply(
    job: Job,
    team: Share,
    c: Rows,
    a: Rows,
    a_step: int,
    b: int,
    shape: tuple[int, int, int],
    add: bool,
    soon: tuple[int, int] = (0, 0),
) -> None:
    """Compute c = a @ b, or add it to c.

    `b` is packed, and neighbours in a row of `a` are `a_step` apart. `shape` is the height of `a`, the depth
    and the columns of `b`. `soon` is the address and size of memory to bring into the cache meanwhile.
    """
    spare, (height, depth, columns) = job.spare + team.member * SPARE, shape
    _call_multiply(
        job.multiply, (job.tile, job.paired, spare, c, a, a_step, b, height, depth, columns, add, soon)
    )


@inline
def multiply_once(
    job: Job, team: Share, c: Rows, a: Rows, b: Rows, to: int, shape: tuple[int, int, int], add: bool
) -> None:
    """Multiply by the transpose of a matrix that is not worth keeping, packing one panel at a time."""
    height, depth, columns = shape
    for left in range(0, columns, PANEL):
        wide = min(PANEL, columns - left)
        pack(job, to, Rows(b.base, b.stride, b.table + 2 * left), depth, wide)
        multiply(job, team, Rows(c.base + left, c.stride, c.table), a, 1, to, (height, depth, wide), add)
