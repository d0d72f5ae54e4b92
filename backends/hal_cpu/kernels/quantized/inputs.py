"""A product's inputs, normed and rounded once for all its tasks.

Each block of a token becomes a record of 32-bit words: its scale, the sum of each half and of both, then its values.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from hal import Norm
from hal_cpu.kernels.launch import Float32s, Floats, Kernel
from hal_cpu.kernels.norm import norm_arguments, widen
from hal_cpu.kernels.quantized.layout import BLOCK
from hal_cpu.kernels.quantized.vectors import advance, filled, load, pick, spread, store
from hal_cpu.kernels.scalars import F32, I32, call, skip

SCALE, HALF_SUMS, SUM, VALUES = 0, 1, 3, 4

_FLOATS, _WORDS = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
# Adding this leaves a small float's nearest integer in its low bits.
_ROUNDER = 1.5 * 2**23
# The least magnitude that counts as a block's largest, so that there is one to divide by.
_TINY = 2.0**-120


def record_words(width: int) -> int:
    return VALUES + BLOCK * width // 4


def prepare(x: Tensor, norm: Norm | None, dtype: torch.dtype, width: int) -> Tensor:
    """(tokens, blocks, words). Values of 1 or 2 bytes' `width` are rounded to int8, and those of 4 stay float32."""
    (tokens, inputs), blocks = x.shape, -(-x.shape[1] // BLOCK)
    out = torch.empty(tokens, blocks, record_words(width), dtype=torch.float32)
    arguments = out, x, *norm_arguments(norm, inputs), inputs, width, out.shape[2]
    _prepare(dtype, *arguments, tasks=tokens, work=16 * x.numel(), scratch=blocks * BLOCK)
    return out


@Kernel
def _prepare(
    token: int, wide: Float32s, out: Float32s, x: Floats, norm: Floats, eps: float, inputs: int, width: int, words: int
) -> bool:
    blocks = (inputs + BLOCK - 1) // BLOCK
    widen(wide, skip(x, token * inputs), inputs, norm, eps)
    for at in range(inputs, blocks * BLOCK):
        wide[at] = 0
    for block in range(blocks):
        _write_record(skip(out, (token * blocks + block) * words), skip(wide, block * BLOCK), width)
    return True


@intrinsic
def _write_record(_: Any, record: Any, block: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        record, block, width = values
        x = load(builder, _FLOATS, block)
        for each in (1, 2, 4):
            with builder.if_then(builder.icmp_signed("==", width, width.type(each))):
                scale, numbers, stored = (F32(1), x, x) if each == 4 else _emit_round(builder, x, each)
                low, high = (_emit_sum(builder, numbers, start) for start in (0, BLOCK // 2))
                for at, value in enumerate([scale, low, high, builder.fadd(low, high), stored]):
                    store(builder, value, advance(builder, record, at))

    return types.void(record, block, types.int64), emit


def _emit_round(builder: Any, x: Any, width: int) -> tuple[Any, Any, Any]:
    """The scale, and the integers as floats and as stored. A NaN's bits are the largest, so it gets in the scale."""
    sizes = builder.and_(builder.bitcast(x, _WORDS), filled(_WORDS, 2**31 - 1))
    top = builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes), F32)
    top = builder.select(builder.fcmp_ordered("<", top, F32(_TINY)), F32(_TINY), top)
    scaled = builder.fmul(x, spread(builder, builder.fdiv(F32(127), top), BLOCK))
    shifted = builder.fadd(scaled, filled(_FLOATS, _ROUNDER))
    stored = builder.trunc(builder.bitcast(shifted, _WORDS), ir.VectorType(ir.IntType(8 * width), BLOCK))
    if width == 2:  # a step's even inputs, then its odd ones, as a word of codes is split
        stored = pick(builder, stored, [step + at for step in range(0, BLOCK, 4) for at in (0, 2, 1, 3)])
    return builder.fdiv(top, F32(127)), builder.fsub(shifted, filled(_FLOATS, _ROUNDER)), stored


def _emit_sum(builder: Any, numbers: Any, start: int) -> Any:
    """Of half a block."""
    total = pick(builder, numbers, range(start, start + BLOCK // 2))
    while (half := total.type.count // 2) > 0:
        total = builder.fadd(pick(builder, total, range(half)), pick(builder, total, range(half, 2 * half)))
    return builder.extract_element(total, I32(0))
