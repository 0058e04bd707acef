"""The target's vector registers, and the instructions that Numba has no words for."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

_features = numba.config.CPU_FEATURES
if _features is None:
    _features = binding.get_host_cpu_features().flatten()
_features = _features.split(",")

WIDTH = 16 if "+avx512f" in _features else 8 if "+avx" in _features else 4
"""Floats in a vector."""
REGISTERS = 32 if WIDTH == 16 or "+neon" in _features else 16
BFLOAT16 = WIDTH == 16 and "+avx512bf16" in _features
"""Whether the processor multiplies vectors of bfloat16."""
AMX = "+amx-bf16" in _features
"""Whether it has Intel's matrix unit for bfloat16, which oneDNN uses and these kernels do not."""
LINE = 16
"""Floats in a cache line."""

I32, I64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
VECTOR = ir.VectorType(FLOAT, WIDTH)

inline = register_jitable(forceinline=True, error_model="numpy", _nrt=False)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)`, which writes LLVM code, into a function that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            given = cgutils.unpack_tuple(builder, values[0])
            pairs = zip(given, _.args[0], signature.args, strict=True)
            result = emit(builder, *(context.cast(builder, *pair) for pair in pairs))
            return context.get_dummy_value() if signature.return_type is types.void else result

        return intrinsic(lambda _, *given: (signature.return_type(types.StarArgTuple(given)), generate))

    return define


def caller(arguments: Any) -> Any:
    """Return the instruction that calls a kernel by its address, with one tuple of this type."""

    @instruction(types.void(types.int64, arguments))
    def call_kernel(builder: ir.IRBuilder, address: ir.Value, values: ir.Value) -> None:
        kind = ir.FunctionType(ir.IntType(8).as_pointer(), [values.type])
        builder.call(builder.inttoptr(address, kind.as_pointer()), [values])

    return call_kernel


def type_of(integers: Any) -> Any:
    """Return Numba's type for a named tuple of integers."""
    return types.NamedUniTuple(types.int64, len(integers._fields), integers)


def pointer(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type = FLOAT) -> ir.Value:
    """Emit the pointer for an address."""
    return builder.inttoptr(builder.shl(address, I64(2)), kind.as_pointer())


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Emit a call of one of LLVM's own functions."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def emit_prefetch(builder: ir.IRBuilder, place: ir.Value, level: int) -> None:
    """Emit a hint to bring a line into the cache of level 1 or 2. It never faults."""
    call(
        builder,
        "prefetch.p0",
        ir.VoidType(),
        builder.bitcast(place, FLOAT.as_pointer()),
        I32(0),
        I32(4 - level),
        I32(1),
    )


@instruction(types.int64(types.int64, types.int64))
def entry(builder: ir.IRBuilder, table: ir.Value, index: ir.Value) -> ir.Value:
    """Read one entry of an int64 array."""
    return builder.load(builder.gep(pointer(builder, table, I64), [index]))


@instruction(types.boolean(types.int64))
def flag(builder: ir.IRBuilder, byte: ir.Value) -> ir.Value:
    """Read a bool, by its address in bytes."""
    kind = ir.IntType(8)
    return builder.icmp_unsigned("!=", builder.load(builder.inttoptr(byte, kind.as_pointer())), kind(0))


@instruction(types.int64(types.int64))
def call_function(builder: ir.IRBuilder, function: ir.Value) -> ir.Value:
    """Call a C function without arguments by its pointer."""
    return builder.sext(
        builder.call(builder.inttoptr(function, ir.FunctionType(I32, []).as_pointer()), []), I64
    )
