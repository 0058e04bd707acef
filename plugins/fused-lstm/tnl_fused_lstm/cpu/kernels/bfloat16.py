"""The instructions of AVX-512 BF16, which multiply two pairs of bfloat16 and add both to a float32.

A pair fills the word of one float, so pairs are stored, packed and transposed as floats are.
"""

from llvmlite import ir
from numba import types

from .machine import BFLOAT16, I32, I64, VECTOR, WIDTH, call, instruction
from .vector import emit_load, vector


class _Bfloat(ir.Type):
    def __str__(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_Bfloat(), 2 * WIDTH)


def emit_pair_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Add to each float of c the inner product of a pair in a with that in b."""
    pairs = builder.bitcast(a, _PAIRS), builder.bitcast(b, _PAIRS)
    return call(builder, "x86.avx512bf16.dpbf16ps.512", VECTOR, c, *pairs)


def _emit_rounded(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: list[int]) -> ir.Value:
    if not BFLOAT16:  # Never reached there, but it is compiled.
        return first
    rounded = call(builder, "x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, second, first)
    ordered = builder.shuffle_vector(rounded, rounded, ir.VectorType(I32, 2 * WIDTH)(order))
    return builder.bitcast(ordered, VECTOR)


def emit_load_pairs(builder: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    """Load `count` floats, at most two vectors, as pairs of neighbours. The rest are zero."""
    first = emit_load(builder, address, count)
    second = emit_load(builder, builder.add(address, I64(WIDTH)), builder.sub(count, I64(WIDTH)))
    return _emit_rounded(builder, first, second, list(range(2 * WIDTH)))


load_pairs = instruction(vector(types.int64, types.int64))(emit_load_pairs)


@instruction(vector(vector, vector))
def pair_up(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Pair each float of one vector with that of another."""
    return _emit_rounded(builder, first, second, [i // 2 + i % 2 * WIDTH for i in range(2 * WIDTH)])
