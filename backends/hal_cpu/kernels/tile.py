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
from hal_cpu.kernels.scalars import BFLOAT16, F32, FEATURES, FLOAT16, I32, I64, LINE, call, skip

_LANES = 16 if "+avx512f" in FEATURES else 8
PANEL = 2 * _LANES
# Two sums a row, two vectors of weights, an input and a mask fill the 16 registers of AVX2.
ROWS = 6

# A core reads several distant runs of memory at once a third faster than it reads one. So a weight is stored as
# `STRANDS` arrays, which take turns to hold `TURN` rows of a panel.
STRANDS, TURN = 4, 2

_VECTOR, _WORDS = ir.VectorType(F32, _LANES), ir.VectorType(I32, _LANES)


@jit
def multiply(
    tile: Any,
    out: Float32s,
    out_stride: int,
    x: Float32s,
    x_stride: int,
    rows: int,
    panel: Floats,
    stride: int,
    rounds: int,
    upcoming: Floats,
    add: bool,
) -> None:
    """`out[:rows, :PANEL]` becomes, or has added, `x[:rows] @ panel`. `tile` says how the panel is laid out.

    With `by_rows`, it is `rounds` rows, `stride` apart. With `by_strands`, it is `rounds` turns of each strand, and
    the strands are `stride` apart. Meanwhile as much is prefetched, evenly, from `upcoming`, which may be any address.
    """
    tiles = (rows + ROWS - 1) // ROWS
    for at in range(tiles):
        count = (rows + tiles - at - 1) // (tiles - at)
        tile(count, out, out_stride, x, x_stride, panel, stride, rounds, upcoming, at, tiles, add)
        out, x = skip(out, count * out_stride), skip(x, count * x_stride)
        rows -= count


def _tiler(strands: int, turn: int) -> Any:
    @intrinsic
    def tile(
        _: Any,
        rows: Any,
        out: Any,
        out_stride: Any,
        x: Any,
        x_stride: Any,
        panel: Any,
        stride: Any,
        rounds: Any,
        upcoming: Any,
        number: Any,
        tiles: Any,
        add: Any,
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            count, out, out_stride, *operands, add = values
            for rows in range(1, ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", count, I64(rows))):
                    for row, sums in enumerate(_emit_sums(builder, panel.dtype, rows, strands, turn, *operands)):
                        _emit_store(builder, builder.gep(out, [builder.mul(out_stride, I64(row))]), sums, add)

        size = types.int64
        return types.void(size, out, size, x, size, panel, size, size, upcoming, size, size, types.boolean), emit

    return tile


by_rows, by_strands = _tiler(1, 1), _tiler(STRANDS, TURN)


def _emit_sums(builder: Any, element: Any, rows: int, strands: int, turn: int, *operands: Any) -> list[Any]:
    """The loop over the depth. Returns each row's `PANEL` sums."""
    x, x_stride, panel, stride, rounds, upcoming, number, tiles = operands

    def step(pointer: Any, count: Any, size: Any) -> Any:
        return builder.gep(pointer, [builder.mul(*(I64(n) if isinstance(n, int) else n for n in (count, size)))])

    sums = [[cgutils.alloca_once(builder, _VECTOR) for _ in range(2)] for _ in range(rows)]
    for pair in sums:
        for total in pair:
            builder.store(_VECTOR(None), total)
    pace = builder.udiv(builder.add(tiles, I64(turn * PANEL - 1)), tiles)
    upcoming = step(upcoming, builder.mul(number, rounds), pace)
    with cgutils.for_range(builder, rounds) as loop:
        inputs, ahead = step(x, loop.index, strands * turn), step(upcoming, loop.index, pace)
        first = step(panel, loop.index, turn * PANEL if strands > 1 else stride)
        for at in range(strands * turn):
            strand, within = divmod(at, turn)
            if within * PANEL * element.bitwidth // 8 % LINE == 0:
                line = builder.bitcast(step(step(ahead, strand, stride), within, PANEL), cgutils.voidptr_t)
                call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))
            weights = _emit_widen(builder, element, step(step(first, strand, stride), within, PANEL))
            for row, pair in enumerate(sums):
                _emit_multiply_add(builder, builder.load(step(step(inputs, row, x_stride), at, 1)), weights, pair)
    order = [column // 2 + column % 2 * _LANES if element == BFLOAT16 else column for column in range(PANEL)]
    mask = ir.VectorType(I32, PANEL)(order)
    return [builder.shuffle_vector(builder.load(first), builder.load(second), mask) for first, second in sums]


def _emit_multiply_add(builder: Any, scalar: Any, weights: list[Any], totals: list[Any]) -> None:
    value = builder.insert_element(_VECTOR(None), scalar, I32(0))
    value = builder.shuffle_vector(value, value, _WORDS(None))
    for weight, total in zip(weights, totals, strict=True):
        builder.store(call(builder, f"llvm.fmuladd.v{_LANES}f32", _VECTOR, value, weight, builder.load(total)), total)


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
