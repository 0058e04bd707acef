"""The innermost loops: a matrix product whose result fits in registers, and a square transpose."""

import functools
import itertools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .bfloat16 import emit_load_pairs, emit_pair_multiply_add
from .compiler import kernel
from .machine import I64, REGISTERS, VECTOR, WIDTH, caller, emit_prefetch, instruction, pointer
from .vector import INTEGERS, emit_load, emit_multiply_add, emit_splat, emit_store

HEIGHT = 6
"""The most rows in a tile."""
PANEL = WIDTH * REGISTERS // 8
"""The most columns in a tile. Its sums then take three quarters of the registers."""

_int, _rows = types.int64, types.UniTuple(types.int64, HEIGHT)
_ARGUMENTS = types.Tuple([_int, _int, _int, _rows, _int, _int, _rows, types.boolean, _int, _int, _int, _int])

call_tile = caller(_ARGUMENTS)
"""Call a tile's kernel by its address, with the arguments that `_emit_tiles` lists."""


@functools.cache
def tile_kernel(paired: bool) -> int:
    """Return the address of the kernel for tiles of floats, or of pairs of bfloat16."""
    return kernel(_tile_of_pairs if paired else _tile_of_floats, _ARGUMENTS)


def _tile_of_floats(arguments: tuple) -> None:
    _multiply_floats(arguments)


def _tile_of_pairs(arguments: tuple) -> None:
    _multiply_pairs(arguments)


def _emit_tiles(product: Callable[..., ir.Value], builder: ir.IRBuilder, arguments: ir.Value) -> None:
    """Compute c = a @ b, or add it to c, with code made for each size of tile.

    The arguments:
        height: The rows of a and c, from 1 to HEIGHT.
        columns: The columns of b and c, from 1 to PANEL.
        depth: The columns of a and rows of b.
        a: The address of each row.
        a_step: The distance between neighbours in a row of a.
        b: Consecutive rows, each padded to whole vectors.
        c: The address of each row.
        add: Whether to add to c.
        ahead: Where to start prefetching, for a later tile.
        ahead_step: How far to move that place with each row of b.
        soon: A second place to prefetch, for the caller.
        soon_step: How far to move that one.
    """
    height, columns, *rest = cgutils.unpack_tuple(builder, arguments)
    vectors = builder.udiv(builder.add(columns, I64(WIDTH - 1)), I64(WIDTH))
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(vectors, I64(HEIGHT + 1)), height), done)
    for rows, width in itertools.product(range(1, HEIGHT + 1), range(1, PANEL // WIDTH + 1)):
        block = builder.append_basic_block()
        switch.add_case(width * (HEIGHT + 1) + rows, block)
        builder.position_at_end(block)
        _emit_tile(product, builder, rows, width, [columns, *rest])
        builder.branch(done)
    builder.position_at_end(done)


_multiply_floats = instruction(types.void(_ARGUMENTS))(functools.partial(_emit_tiles, emit_multiply_add))
_multiply_pairs = instruction(types.void(_ARGUMENTS))(functools.partial(_emit_tiles, emit_pair_multiply_add))


def _emit_tile(
    product: Callable[..., ir.Value], builder: ir.IRBuilder, height: int, vectors: int, rest: list[ir.Value]
) -> None:
    columns, depth, a, a_step, b, c, add, ahead, ahead_step, soon, soon_step = rest
    cells = list(itertools.product(range(height), range(vectors)))
    sums = {cell: cgutils.alloca_once_value(builder, VECTOR(None)) for cell in cells}
    places = {(i, j): builder.add(builder.extract_value(c, i), I64(j * WIDTH)) for i, j in cells}
    for place in places.values():
        emit_prefetch(builder, pointer(builder, place), level=1)

    a_rows = [pointer(builder, builder.extract_value(a, i)) for i in range(height)]
    b_rows, later = (
        pointer(builder, b, VECTOR),
        [(pointer(builder, ahead), ahead_step), (pointer(builder, soon), soon_step)],
    )
    with cgutils.for_range(builder, depth) as loop:
        for place, step in later:
            emit_prefetch(builder, builder.gep(place, [builder.mul(loop.index, step)]), level=2)
        b_row = builder.gep(b_rows, [builder.mul(loop.index, I64(vectors))])
        right = [builder.load(builder.gep(b_row, [I64(j)]), align=4) for j in range(vectors)]
        for i, a_row in enumerate(a_rows):
            left = emit_splat(builder, builder.load(builder.gep(a_row, [builder.mul(loop.index, a_step)])))
            for j in range(vectors):
                builder.store(product(builder, left, right[j], builder.load(sums[i, j])), sums[i, j])

    counts = [None] * (vectors - 1) + [builder.sub(columns, I64((vectors - 1) * WIDTH))]
    with builder.if_then(add):
        for i, j in cells:
            builder.store(
                builder.fadd(emit_load(builder, places[i, j], counts[j]), builder.load(sums[i, j])),
                sums[i, j],
            )
    for i, j in cells:
        emit_store(builder, places[i, j], builder.load(sums[i, j]), counts[j])


def _emit_transpose(load: Callable[..., ir.Value], builder: ir.IRBuilder, *values: ir.Value) -> None:
    """Load `count` floats from each of the WIDTH rows `base + stride * index[i]`; write `words` columns."""
    to, to_stride, words, base, stride, index, count = values
    table = pointer(builder, index, I64)
    starts = [builder.mul(builder.load(builder.gep(table, [I64(i)])), stride) for i in range(WIDTH)]
    rows = [load(builder, builder.add(base, start), count) for start in starts]
    # Interleaving the upper half of the rows with the lower, log2(WIDTH) times over, transposes them.
    half = WIDTH // 2
    halves = [INTEGERS([start + i // 2 + i % 2 * WIDTH for i in range(WIDTH)]) for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in halves]
    for i, row in enumerate(rows):
        with builder.if_then(builder.icmp_signed(">", words, I64(i)), likely=True):
            emit_store(builder, builder.add(to, builder.mul(to_stride, I64(i))), row)


transpose_floats = instruction(types.void(*[_int] * 7))(functools.partial(_emit_transpose, emit_load))
transpose_pairs = instruction(types.void(*[_int] * 7))(functools.partial(_emit_transpose, emit_load_pairs))
