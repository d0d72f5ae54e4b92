"""The register-blocked product under `linear` and `attention`: a few float32 rows times a panel of columns.

Each sum runs over the depth in order, so a row's result does not depend on the rows beside it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hal_cpu.kernels.launch import Float32s, Floats
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.scalars import BFLOAT16, F32, FEATURES, FLOAT16, I32, I64, call, skip

_LANES = 16 if "+avx512f" in FEATURES else 8
PANEL = 2 * _LANES
# Two sums a row, two vectors of weights, an input and a mask fill the 16 registers of AVX2.
ROWS = 6

_VECTOR, _WORDS = ir.VectorType(F32, _LANES), ir.VectorType(I32, _LANES)


@jit
def multiply(
    out: Float32s,
    out_stride: int,
    x: Float32s,
    x_stride: int,
    rows: int,
    panel: Floats,
    panel_stride: int,
    depth: int,
    upcoming: Floats,
    add: bool,
) -> None:
    """`out[:rows, :PANEL]` becomes, or has added, `x[:rows, :depth] @ panel[:depth, :PANEL]`.

    Meanwhile `depth * PANEL` elements from `upcoming` on are prefetched, evenly. That may be any address.
    """
    tiles = (rows + ROWS - 1) // ROWS
    pace = (PANEL + tiles - 1) // tiles
    for tile in range(tiles):
        count = (rows + tiles - tile - 1) // (tiles - tile)
        _tile(count, out, out_stride, x, x_stride, panel, panel_stride, depth, upcoming, pace, add)
        out, x, upcoming = skip(out, count * out_stride), skip(x, count * x_stride), skip(upcoming, depth * pace)
        rows -= count


@intrinsic
def _tile(
    _: Any,
    rows: Any,
    out: Any,
    out_stride: Any,
    x: Any,
    x_stride: Any,
    panel: Any,
    panel_stride: Any,
    depth: Any,
    upcoming: Any,
    pace: Any,
    add: Any,
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        count, out, out_stride, *operands, add = values
        for rows in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", count, I64(rows))):
                for row, sums in enumerate(_emit_sums(builder, panel.dtype, rows, *operands)):
                    _emit_store(builder, builder.gep(out, [builder.mul(out_stride, I64(row))]), sums, add)

    size = types.int64
    return types.void(size, out, size, x, size, panel, size, size, upcoming, size, types.boolean), emit


def _emit_sums(builder: Any, element: Any, rows: int, *operands: Any) -> list[Any]:
    """The loop over the depth. Returns each row's `PANEL` sums."""
    x, x_stride, panel, panel_stride, depth, upcoming, pace = operands
    sums = [[cgutils.alloca_once(builder, _VECTOR) for _ in range(2)] for _ in range(rows)]
    for pair in sums:
        for total in pair:
            builder.store(_VECTOR(None), total)
    inputs = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        ahead = builder.bitcast(builder.gep(upcoming, [builder.mul(loop.index, pace)]), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))
        weights = _emit_widen(builder, element, builder.gep(panel, [builder.mul(loop.index, panel_stride)]))
        for row, pair in zip(inputs, sums, strict=True):
            value = builder.insert_element(_VECTOR(None), builder.load(builder.gep(row, [loop.index])), I32(0))
            value = builder.shuffle_vector(value, value, _WORDS(None))
            for weight, total in zip(weights, pair, strict=True):
                added = call(builder, f"llvm.fmuladd.v{_LANES}f32", _VECTOR, value, weight, builder.load(total))
                builder.store(added, total)
    order = [column // 2 + column % 2 * _LANES if element == BFLOAT16 else column for column in range(PANEL)]
    mask = ir.VectorType(I32, PANEL)(order)
    return [builder.shuffle_vector(builder.load(first), builder.load(second), mask) for first, second in sums]


def _emit_widen(builder: Any, element: Any, address: Any) -> list[Any]:
    """`PANEL` elements as two float32 vectors: the halves, or for bfloat16 the even and the odd columns."""

    def load(vector: Any, index: int) -> Any:
        return builder.load(builder.gep(builder.bitcast(address, vector.as_pointer()), [I32(index)]), align=2)

    if element == BFLOAT16:
        pairs = load(_WORDS, 0)
        even, odd = builder.shl(pairs, _WORDS([16] * _LANES)), builder.and_(pairs, _WORDS([-(2**16)] * _LANES))
        return [builder.bitcast(even, _VECTOR), builder.bitcast(odd, _VECTOR)]
    if element == FLOAT16:
        return [builder.fpext(load(ir.VectorType(ir.HalfType(), _LANES), half), _VECTOR) for half in range(2)]
    return [load(_VECTOR, half) for half in range(2)]


def _emit_store(builder: Any, address: Any, sums: Any, add: Any) -> None:
    address = builder.bitcast(address, sums.type.as_pointer())
    builder.store(builder.select(add, builder.fadd(builder.load(address, align=4), sums), sums), address, align=4)
