"""A vector register as a Numba type, with arithmetic, loads and stores."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .machine import I32, I64, VECTOR, WIDTH, call, instruction, pointer

Vector = Any
"""For annotations: a value of the Numba type below."""
Vectors = tuple[Vector, ...]
INTEGERS = ir.VectorType(I32, WIDTH)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


vector = _VectorType("fused_lstm_vector")


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit a vector with one value everywhere."""
    single = builder.insert_element(ir.VectorType(value.type, WIDTH)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(single, single, INTEGERS(None))


def _mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed(
        "<", INTEGERS(list(range(WIDTH))), emit_splat(builder, builder.trunc(count, I32))
    )


def emit_load(builder: ir.IRBuilder, address: ir.Value, count: ir.Value | None = None) -> ir.Value:
    """Load `count` floats, or a whole vector if that is less. The rest are zero, and are not read."""
    place = pointer(builder, address, VECTOR)
    if count is None:
        return builder.load(place, align=4)
    with builder.if_else(builder.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, part):
        with whole:
            first = builder.load(place, align=4), builder.block
        with part:
            arguments = place, I32(4), _mask(builder, count), VECTOR(None)
            second = call(builder, f"masked.load.v{WIDTH}f32.p0", VECTOR, *arguments), builder.block
    result = builder.phi(VECTOR)
    result.add_incoming(*first)
    result.add_incoming(*second)
    return result


def emit_store(
    builder: ir.IRBuilder, address: ir.Value, value: ir.Value, count: ir.Value | None = None
) -> None:
    """Store the first `count` floats of a vector, or all of it if that is less."""
    place = pointer(builder, address, VECTOR)
    if count is None:
        builder.store(value, place, align=4)
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, part):
        with whole:
            builder.store(value, place, align=4)
        with part:
            call(
                builder,
                f"masked.store.v{WIDTH}f32.p0",
                ir.VoidType(),
                value,
                place,
                I32(4),
                _mask(builder, count),
            )


def emit_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Compute a * b + c, in one instruction where there is one."""
    return call(builder, f"fmuladd.v{WIDTH}f32", VECTOR, a, b, c)


splat = instruction(vector(types.float32))(emit_splat)
load = instruction(vector(types.int64, types.int64))(emit_load)
store = instruction(types.void(types.int64, vector, types.int64))(emit_store)
multiply_add = instruction(vector(vector, vector, vector))(emit_multiply_add)


@instruction(vector(vector, vector, vector, vector))
def where_less(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value
) -> ir.Value:
    """Choose by a < b, which is false for NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(vector(vector, vector, vector))
def where_zero(builder: ir.IRBuilder, a: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """Choose by a == 0."""
    return builder.select(builder.fcmp_ordered("==", a, VECTOR(None)), then, otherwise)


@intrinsic(prefer_literal=True)
def load_each(_: Any, number: Any, address: Any, gap: Any, count: Any) -> Any:
    """Load a tuple of vectors that lie `gap` apart. Their `number` must be a constant."""
    result = types.UniTuple(vector, number.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        places = _places(builder, result.count, *values[1:3])
        return context.make_tuple(builder, result, [emit_load(builder, at, values[3]) for at in places])

    return result(number, types.int64, types.int64, types.int64), generate


@intrinsic
def store_each(_: Any, vectors: Any, address: Any, gap: Any, count: Any) -> Any:
    """Store a tuple of vectors `gap` apart."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        for i, at in enumerate(_places(builder, len(vectors), *values[1:3])):
            emit_store(builder, at, builder.extract_value(values[0], i), values[3])
        return context.get_dummy_value()

    return types.void(vectors, types.int64, types.int64, types.int64), generate


@intrinsic
def add_each(_: Any, first: Any, second: Any) -> Any:
    """Add two tuples of vectors, entry by entry."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        entries = (cgutils.unpack_tuple(builder, each) for each in values)
        return context.make_tuple(builder, first, list(map(builder.fadd, *entries)))

    return first(first, first), generate


def _places(builder: ir.IRBuilder, number: int, address: ir.Value, gap: ir.Value) -> list[ir.Value]:
    return [builder.add(address, builder.mul(gap, I64(i))) for i in range(number)]


@instruction(vector(vector))
def low_bits_as_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Shift each float's lowest bits into its exponent field."""
    return builder.bitcast(builder.shl(builder.bitcast(value, INTEGERS), INTEGERS([23] * WIDTH)), VECTOR)


def _define(operation: Callable[..., Any], emit: Callable[..., ir.Value]) -> None:
    apply = instruction(vector(vector, vector))(emit)

    @overload(operation, jit_options={"forceinline": True})
    def _(a, b):  # type: ignore[no-untyped-def]
        return (lambda a, b: apply(a, b)) if a == b == vector else None


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
