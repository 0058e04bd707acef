"""The kernels that pack a matrix and multiply by it, tile by tile.

The right-hand matrix is packed first, in the order in which it is read: slab by slab of DEPTH rows, and in
each slab panel by panel of PANEL columns. The other two matrices stay where they are.

All three hold float32. For products in bfloat16, two neighbours along the depth are rounded into one word:
those of the right matrix as it is packed, those of the left one piece by piece. Slabs then count words.
"""

import functools
from typing import NamedTuple

from numba import types

from .bfloat16 import load_pairs, pair_up
from .compiler import kernel
from .job import spread
from .machine import LINE, WIDTH, entry, inline, type_of
from .tile import HEIGHT, PANEL, call_tile, transpose_floats, transpose_pairs
from .vector import load, store

DEPTH = 256
_BAND = 32 * HEIGHT  # The rows of the left matrix that stay in the second-level cache during a slab.
SPARE = spread(DEPTH) * spread(_BAND)
"""The floats that a thread needs for a piece of the left matrix in bfloat16."""


class Rows(NamedTuple):
    """A matrix whose row i starts at `base + stride * table[i]`; with `table` 0, at `base + stride * i`.

    A table is an array of int64, so its entry i has the address `table + 2 * i`.
    """

    base: int
    stride: int
    table: int


_int, _rows = types.int64, type_of(Rows)
PACK = types.Tuple([_int, _int, _rows, _int, _int])
MULTIPLY = types.Tuple(
    [_int, _int, _int, _rows, _rows, _int, _int, _int, _int, _int, types.boolean, types.UniTuple(_int, 2)]
)


@functools.cache
def pack_kernel(transposed: bool) -> int:
    """Return the address of the kernel that packs a matrix, or its transpose."""
    return kernel(_pack_transposed if transposed else _pack, PACK)


@functools.cache
def multiply_kernel() -> int:
    """Return the address of the kernel that multiplies by a packed matrix."""
    return kernel(_multiply, MULTIPLY)


@inline
def row(rows: Rows, i: int) -> int:
    """Return the address of a row."""
    return rows.base + rows.stride * (entry(rows.table, i) if rows.table else i)


@inline
def padded(columns: int) -> int:
    """Round up to whole vectors."""
    return (columns + WIDTH - 1) & -WIDTH


@inline
def _slabs(paired: int, depth: int) -> tuple[int, int]:
    """Return the depth in words, and its even share between as few slabs as possible."""
    words = (depth + paired) >> paired
    slabs = max(1, (words + DEPTH - 1) // DEPTH)
    return words, max(WIDTH, padded((words + slabs - 1) // slabs))


def _pack(arguments: tuple) -> None:
    paired, to, matrix, depth, columns = arguments
    words, slab = _slabs(paired, depth)
    for top in range(0, words, slab):
        deep = min(slab, words - top)
        for k in range(deep):
            i = (top + k) << paired
            first, second = row(matrix, i), row(matrix, min(i + 1, depth - 1))
            for left in range(0, columns, PANEL):
                wide = min(PANEL, padded(columns - left))
                for j in range(left, left + wide, WIDTH):
                    values = load(first + j, columns - j)
                    if paired:
                        values = pair_up(values, load(second + j, columns - j if i + 1 < depth else 0))
                    store(to + left * deep + k * wide + j - left, values, WIDTH)
        to += deep * padded(columns)


def _pack_transposed(arguments: tuple) -> None:
    paired, to, matrix, depth, columns = arguments
    words, slab = _slabs(paired, depth)
    for j in range(0, columns, WIDTH):
        left = j - j % PANEL
        wide, table = min(PANEL, padded(columns - left)), matrix.table + 2 * j
        for top in range(0, words, slab):
            deep = min(slab, words - top)
            panel = to + top * padded(columns) + left * deep + j - left
            for k in range(0, deep, WIDTH):
                i = (top + k) << paired
                square = panel + k * wide, wide, deep - k, matrix.base + i, matrix.stride, table, depth - i
                if paired:
                    transpose_pairs(*square)
                else:
                    transpose_floats(*square)


def _multiply(arguments: tuple) -> None:
    tile_kernel, paired, spare, c, a, a_step, b, height, depth, columns, add, (soon, size) = arguments
    words, slab = _slabs(paired, depth)
    bands = (height + _BAND - 1) // _BAND
    # The turns of the tiles' loops share the work of prefetching for the caller.
    turns = words * ((height + HEIGHT - 1) // HEIGHT) * ((columns + PANEL - 1) // PANEL)
    soon_step = min(LINE, (size + turns - 1) // turns) if size and turns else 0
    soon = soon if size else b
    for band in range(bands):
        first, stop = height * band // bands, height * (band + 1) // bands
        tiles = (stop - first + HEIGHT - 1) // HEIGHT
        short, taller = (stop - first) // tiles, (stop - first) % tiles
        # While one panel is in use, its tiles share the work of prefetching the next.
        ahead_step = min(LINE, (PANEL + tiles - 1) // tiles)
        panel = b
        for top in range(0, words, slab):
            deep, skipped = min(slab, words - top), top << paired
            piece, step = Rows(a.base + skipped * a_step, a.stride, a.table), a_step
            if paired:
                piece, step = _round(spare, piece, step, first, stop, min(2 * deep, depth - skipped))
            for left in range(0, columns, PANEL):
                wide = min(PANEL, columns - left)
                following, i, adds = panel + deep * padded(wide), first, add or top > 0
                for tile in range(tiles):
                    rows, ahead = short + (tile < taller), following + tile * deep * ahead_step
                    a_rows, c_rows = _addresses(piece, i, rows, 0), _addresses(c, i, rows, left)
                    operands = rows, wide, deep, a_rows, step, panel, c_rows, adds
                    call_tile(tile_kernel, (*operands, ahead, ahead_step, soon, soon_step))
                    i, soon = i + rows, soon + deep * soon_step
                panel = following


@inline
def _round(to: int, a: Rows, a_step: int, first: int, stop: int, depth: int) -> tuple[Rows, int]:
    """Write some rows of a left matrix as pairs, and return that matrix and its step.

    Either its rows or its columns are contiguous, and they stay so.
    """
    if a_step == 1:
        stride = spread((depth + 1) // 2)
        for i in range(first, stop):
            source, target = row(a, i), to + (i - first) * stride
            for k in range(0, depth, 2 * WIDTH):
                store(target + k // 2, load_pairs(source + k, depth - k), WIDTH)
        return Rows(to - first * stride, stride, 0), 1
    step = spread(stop - first)
    for k in range(0, depth, 2):
        for i in range(first, stop, WIDTH):
            source = a.base + k * a_step + i
            values = pair_up(load(source, stop - i), load(source + a_step, stop - i if k + 1 < depth else 0))
            store(to + k // 2 * step + i - first, values, WIDTH)
    return Rows(to - first, 1, 0), step


@inline
def _addresses(matrix: Rows, first: int, count: int, offset: int) -> tuple[int, ...]:
    """Return HEIGHT addresses of rows, repeating the last if there are fewer."""
    rows, last = Rows(matrix.base + offset, matrix.stride, matrix.table), first + count - 1
    return (
        row(rows, first),
        row(rows, min(first + 1, last)),
        row(rows, min(first + 2, last)),
        row(rows, min(first + 3, last)),
        row(rows, min(first + 4, last)),
        row(rows, last),
    )
