"""LLVM vectors with 32 bits for each output of a panel. LLVM splits them into the registers that the chip has."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from hal_cpu.kernels.scalars import F32, HAS_FLOAT16, I16, I32, I64, call
from hal_cpu.kernels.tile import PANEL

FLOATS, WORDS = ir.VectorType(F32, PANEL), ir.VectorType(I32, PANEL)
SHORTS, BYTES = ir.VectorType(I16, 2 * PANEL), ir.VectorType(ir.IntType(8), 4 * PANEL)


def filled(vector: Any, value: float) -> Any:
    return vector([value] * vector.count)


def spread(builder: Any, scalar: Any, count: int = PANEL) -> Any:
    value = builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, I32(0))
    return pick(builder, value, [0] * count)


def pick(builder: Any, value: Any, lanes: Any, second: Any = None) -> Any:
    return builder.shuffle_vector(value, second or value, ir.VectorType(I32, len(lanes))(list(lanes)))


def advance(builder: Any, pointer: Any, count: Any, size: Any = 1) -> Any:
    """The pointer `count * size` elements further on."""
    return builder.gep(pointer, [builder.mul(*(I64(n) if isinstance(n, int) else n for n in (count, size)))])


def load(builder: Any, kind: Any, pointer: Any, index: int = 0) -> Any:
    """Element `index` of an array of `kind`."""
    return builder.load(advance(builder, builder.bitcast(pointer, kind.as_pointer()), index), align=1)


def store(builder: Any, value: Any, pointer: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def multiply_add(builder: Any, *operands: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{PANEL}f32", FLOATS, *operands)


def by_register(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call an intrinsic of the chip's on each of the two registers that a panel takes."""
    register = ir.VectorType(result.element, result.count // 2)
    return _by_halves(builder, partial(call, builder, name, register), *operands)


def pinned(builder: Any, value: Any) -> Any:
    """`value`, computed in x86 registers at this point. Left to itself, LLVM would do all products first and spill."""

    def pin(half: Any) -> Any:
        return builder.asm(ir.FunctionType(half.type, [half.type]), "", "=v,0", [half], side_effect=True)

    return _by_halves(builder, pin, value)


def _by_halves(builder: Any, emit: Callable[..., Any], *operands: Any) -> Any:
    def part(value: Any, at: int) -> Any:
        half = value.type.count // 2
        return pick(builder, value, range(at * half, (at + 1) * half))

    first, second = (emit(*(part(value, at) for value in operands)) for at in range(2))
    return pick(builder, first, range(2 * first.type.count), second)


def from_float16(builder: Any, bits: Any) -> Any:
    """A vector of int16 that holds float16s, as float32."""
    halves, words, floats = (ir.VectorType(element, bits.type.count) for element in (ir.HalfType(), I32, F32))
    if HAS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, halves), floats)
    moved = builder.and_(builder.shl(builder.sext(bits, words), filled(words, 13)), filled(words, ~(7 << 28)))
    finite = builder.icmp_signed("!=", builder.and_(moved, filled(words, 31 << 23)), filled(words, 31 << 23))
    rebias = builder.select(finite, filled(floats, 2.0**112), filled(floats, float("nan")))
    return builder.fmul(builder.bitcast(moved, floats), rebias)
