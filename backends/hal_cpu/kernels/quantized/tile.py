"""A few tokens times a panel of codes, compiled once for each scheme that a model uses.

Each sum runs over the blocks in order, so a token's result does not depend on the tokens beside it.
"""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hal import Quantization
from hal_cpu.kernels.native import native
from hal_cpu.kernels.quantized import inputs
from hal_cpu.kernels.quantized.dots import Dot, dot_for
from hal_cpu.kernels.quantized.layout import BLOCK, STEPS
from hal_cpu.kernels.quantized.vectors import FLOATS, advance, filled, from_float16, load, multiply_add, spread, store
from hal_cpu.kernels.scalars import F32, I16, I32, I64, LINE, call
from hal_cpu.kernels.tile import PANEL

_SCALES_LEAD = 512  # bytes


class Scheme(NamedTuple):
    kind: str
    spans: int  # the parts of a block that may have scales of their own: 1 or 2
    offsets: bool
    narrow: bool  # the model has 16 bits

    @property
    def dot(self) -> type[Dot]:
        return dot_for(self.kind, self.narrow)


class _Operands(NamedTuple):
    out: Any  # float32 (rows, PANEL)
    out_stride: Any
    records: Any  # the first token's, from `inputs.prepare`
    blocks: Any
    codes: Any  # the panel's, in the first strand
    strand: Any
    scales: Any  # the panel's
    inverse: Any  # see `inverse_group`
    lead: Any  # prefetching starts this many words into the panel,
    pace: Any  # and moves on by this many for each block


def inverse_group(scheme: Scheme, group: int) -> int:
    """A span's number times this, over 2**32, is the number of its group."""
    return -(-(2**32) * BLOCK // (group * scheme.spans))


@cache
def tile_for(scheme: Scheme) -> Any:
    """A C function of the number of rows, up to `Dot.rows`, and the `_Operands`."""
    kind, spans, offsets, narrow = scheme

    def tile(rows, out, out_stride, records, blocks, codes, strand, scales, inverse, lead, pace):  # type: ignore[no-untyped-def]
        operands = out, out_stride, records, blocks, codes, strand, scales, inverse, lead, pace
        _tile(kind, spans, offsets, narrow, rows, operands)
        return 1

    tile.__name__ = "_".join(["tile", *map(str, scheme)])
    size, floats, words = types.int64, types.CPointer(types.float32), types.CPointer(types.int32)
    return native(tile, size(size, floats, size, floats, size, words, size, types.voidptr, size, size, size))


@intrinsic(prefer_literal=True)
def _tile(_: Any, kind: Any, spans: Any, offsets: Any, narrow: Any, rows: Any, operands: Any) -> Any:
    scheme = Scheme(*(each.literal_value for each in (kind, spans, offsets, narrow)))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given = _Operands(*cgutils.unpack_tuple(builder, values[5]))
        for count in range(1, scheme.dot.rows + 1):
            with builder.if_then(builder.icmp_signed("==", values[4], I64(count))):
                _emit_rows(builder, scheme, count, given)

    return types.void(kind, spans, offsets, narrow, rows, operands), emit


def _emit_rows(builder: Any, scheme: Scheme, rows: int, given: _Operands) -> None:
    dot, steps = scheme.dot(builder, scheme.kind), STEPS // scheme.spans
    words = inputs.record_words(dot.width)
    totals = [cgutils.alloca_once(builder, FLOATS) for _ in range(rows)]
    for total in totals:
        builder.store(FLOATS(None), total)
    firsts = [advance(builder, given.records, given.blocks, row * words) for row in range(rows)]
    starts = [advance(builder, given.codes, given.strand, at) for at in range(Quantization.BITS[scheme.kind])]

    with cgutils.for_range(builder, given.blocks) as loop:
        records = [advance(builder, first, loop.index, words) for first in firsts]
        strands = [advance(builder, start, loop.index, PANEL) for start in starts]
        ahead = builder.add(given.lead, builder.mul(loop.index, given.pace))
        for start in starts:
            _emit_prefetch(builder, advance(builder, start, ahead), range(0, 4 * PANEL, LINE))
        values = [advance(builder, record, inputs.VALUES) for record in records]
        for span in range(scheme.spans):
            sums = dot.sums(strands, values, range(span * steps, (span + 1) * steps))
            number = builder.add(builder.mul(loop.index, I64(scheme.spans)), I64(span))
            scale, offset = _emit_scales(builder, scheme, given, number, dot.zero)
            for record, each, total in zip(records, sums, totals, strict=True):
                term = builder.fmul(each, scale)
                if offset is not None:
                    at = inputs.SUM if scheme.spans == 1 else inputs.HALF_SUMS + span
                    term = multiply_add(builder, offset, spread(builder, load(builder, F32, record, at)), term)
                size = spread(builder, load(builder, F32, record, inputs.SCALE))
                builder.store(multiply_add(builder, term, size, builder.load(total)), total)

    for row, total in enumerate(totals):
        store(builder, builder.load(total), advance(builder, given.out, given.out_stride, row))


def _emit_scales(builder: Any, scheme: Scheme, given: _Operands, span: Any, zero: int) -> tuple[Any, Any]:
    """A span's scales, and what the sum of its inputs is multiplied by, if anything."""
    size = PANEL * (2 if scheme.narrow else 4) * (1 + scheme.offsets)
    address = advance(builder, given.scales, builder.lshr(builder.mul(span, given.inverse), I64(32)), size)
    _emit_prefetch(builder, address, range(_SCALES_LEAD, _SCALES_LEAD + size, LINE))

    def read(at: int) -> Any:
        if scheme.narrow:
            return from_float16(builder, load(builder, ir.VectorType(I16, PANEL), address, at))
        return load(builder, FLOATS, address, at)

    scale, offset = read(0), read(1) if scheme.offsets else None
    if zero:
        offset = multiply_add(builder, scale, filled(FLOATS, -zero), offset or filled(FLOATS, -0.0))
    return scale, offset


def _emit_prefetch(builder: Any, pointer: Any, distances: range) -> None:
    for distance in distances:
        line = advance(builder, builder.bitcast(pointer, cgutils.voidptr_t), distance)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))
