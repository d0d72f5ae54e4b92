"""Pointer and float32 primitives that Numba lacks, in portable LLVM IR that loops over them can vectorise."""

import math
import platform
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

# Numba has no 16-bit floats, so a pointer's integer type says which of the two it holds.
BFLOAT16, FLOAT16 = types.uint16, types.int16
ELEMENTS = {
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float32: types.float32,
    torch.bool: types.uint8,
    torch.int8: types.int8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}

FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# Without float16 instructions LLVM calls a library that Numba does not link.
HAS_FLOAT16 = "+f16c" in FEATURES or platform.machine().lower() in ("arm64", "aarch64")
DTYPES = (torch.bfloat16, torch.float32, torch.float16) if HAS_FLOAT16 else (torch.bfloat16, torch.float32)

LINE = 64  # bytes in a cache line

F32, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


@intrinsic
def skip(_: Any, pointer: Any, count: Any) -> Any:
    """The pointer `count` elements further on."""
    return pointer(pointer, types.int64), lambda context, builder, signature, values: builder.gep(values[0], values[1:])


@intrinsic
def typed_like(_: Any, pointer: Any, other: Any) -> Any:
    """The same address, as a pointer to the other's type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], values[1].type)

    return other(pointer, other), emit


@intrinsic
def given(_: Any, pointer: Any) -> Any:
    """Whether a pointer is not null."""
    return types.boolean(pointer), lambda context, builder, signature, values: cgutils.is_not_null(builder, values[0])


@intrinsic
def read(_: Any, pointer: Any, index: Any) -> Any:
    """An element of any float type, as float32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.load(builder.gep(values[0], values[1:]))
        if pointer.dtype == BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), F32)
        if pointer.dtype == FLOAT16:
            return builder.fpext(builder.bitcast(value, ir.HalfType()), F32)
        return value

    return types.float32(pointer, types.int64), emit


@intrinsic
def write(_: Any, pointer: Any, index: Any, number: Any) -> Any:
    """Store a float32 as the pointer's type, rounding to the nearest even."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        value = values[2]
        if pointer.dtype == BFLOAT16:
            bits = builder.bitcast(value, I32)
            half = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
            rounded = builder.select(builder.fcmp_unordered("uno", value, value), I32(-1), builder.add(bits, half))
            value = builder.trunc(builder.lshr(rounded, I32(16)), I16)
        elif pointer.dtype == FLOAT16:
            value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)
        builder.store(value, builder.gep(values[0], [values[1]]))

    return types.void(pointer, types.int64, types.float32), emit


@intrinsic
def exp(_: Any, number: Any) -> Any:
    """e**x within a few float32 roundings; 0 below -87, where denormals would slow what follows, and capped at 88."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def multiply_add(*operands: Any) -> Any:
            return call(builder, "llvm.fmuladd.f32", F32, *operands)

        tiny = builder.fcmp_ordered("<", values[0], F32(-87))
        x = builder.select(tiny, F32(0), values[0])
        x = builder.select(builder.fcmp_ordered(">", x, F32(88)), F32(88), x)
        # x = n ln 2 + rest. Adding 1.5 * 2**23 leaves n, with the exponent's bias, in the low bits.
        shift = F32(1.5 * 2**23 + 127)
        shifted = multiply_add(x, F32(1 / math.log(2)), shift)
        n, coarse = builder.fsub(shifted, shift), 355 / 512
        rest = multiply_add(n, F32(coarse - math.log(2)), multiply_add(n, F32(-coarse), x))
        series = F32(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = multiply_add(series, rest, F32(1 / math.factorial(power)))
        scale = builder.bitcast(builder.shl(builder.bitcast(shifted, I32), I32(23)), F32)
        return builder.select(tiny, F32(0), builder.fmul(series, scale))

    return types.float32(types.float32), emit


def _flip_negative(builder: Any, bits: Any) -> Any:
    return builder.xor(bits, builder.lshr(builder.ashr(bits, I32(31)), I32(1)))


@intrinsic
def rank(_: Any, number: Any) -> Any:
    """An int32 that orders as the float32 does."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _flip_negative(builder, builder.bitcast(values[0], I32))

    return types.int32(types.float32), emit


@intrinsic
def unrank(_: Any, number: Any) -> Any:
    """The float32 that has this rank."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(_flip_negative(builder, values[0]), F32)

    return types.float32(types.int32), emit
