"""The ways to multiply a step of a panel's codes by a token's inputs. All the integer ones give the same sums."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from hal import Quantization
from hal_cpu.kernels.quantized.layout import STEPS, zero_of
from hal_cpu.kernels.quantized.vectors import (
    BYTES,
    FLOATS,
    SHORTS,
    WORDS,
    by_register,
    filled,
    from_float16,
    load,
    multiply_add,
    pick,
    pinned,
    spread,
)
from hal_cpu.kernels.scalars import F32, FEATURES, I16, I32
from hal_cpu.kernels.tile import PANEL

_BITS = 16 * PANEL  # of a register
# The chip's byte instructions, by the pattern of their names in LLVM.
if "+avx512f" in FEATURES:
    _X86 = "llvm.x86.avx512.{}.512" if "+avx512bw" in FEATURES else None
    _VNNI = "+avx512vnni" in FEATURES
else:
    _X86 = "llvm.x86.avx2.{}" if "+avx2" in FEATURES else None
    _VNNI = "+avxvnni" in FEATURES

# Twice each e2m1 code's value, plus this to make it unsigned.
_E2M1_ZERO = 12
_E2M1 = [_E2M1_ZERO + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]


class Dot:
    """Emits sums of products. This one is plain LLVM for any chip: it widens codes to int16, and multiplies pairs."""

    width = 2  # bytes in an input, and so how many words of inputs a step takes
    rows = 6  # the most tokens whose sums fit in AVX2's registers beside the codes
    run = STEPS  # how many steps may be added up before `widen`

    def __init__(self, builder: Any, kind: str) -> None:
        self._builder, self._kind, self._bits = builder, kind, Quantization.BITS[kind]
        self.zero = _E2M1_ZERO if kind == "e2m1" else zero_of(kind)  # each code counts for this much too much

    def sums(self, strands: Sequence[Any], inputs: Sequence[Any], steps: range) -> list[Any]:
        """As float32, for each token. The pointers are to a block in each strand, and to each token's values for it."""
        builder, totals = self._builder, [WORDS(None)] * len(inputs)
        for start in steps[:: self.run]:
            partial: list[Any] = [None] * len(inputs)
            for step in range(start, min(start + self.run, steps.stop)):
                for part, weights in enumerate(self._weights(strands, step)):
                    for token, values in enumerate(inputs):
                        x = spread(builder, load(builder, I32, values, step * self.width + part))
                        total = self._add(partial[token], weights, x)
                        partial[token] = pinned(builder, total) if _X86 else total
            totals = [builder.add(total, self._widen(each)) for total, each in zip(totals, partial, strict=True)]
        return [builder.sitofp(total, FLOATS) for total in totals]

    def _weights(self, strands: Sequence[Any], step: int) -> list[Any]:
        """What meets each of a step's words of inputs."""
        codes = self._builder.bitcast(self._codes(strands, step), SHORTS)
        return [self._builder.and_(codes, filled(SHORTS, 255)), self._builder.lshr(codes, filled(SHORTS, 8))]

    def _add(self, total: Any, weights: Any, x: Any) -> Any:
        products = self._pairs(weights, self._builder.bitcast(x, SHORTS))
        return products if total is None else self._builder.add(total, products)

    def _widen(self, total: Any) -> Any:
        return total

    def _pairs(self, left: Any, right: Any) -> Any:
        """The products of int16s, with neighbours added."""
        builder, wide = self._builder, ir.VectorType(I32, 2 * PANEL)
        if _X86:
            return by_register(builder, _X86.format("pmaddw.d" if _BITS == 512 else "pmadd.wd"), WORDS, left, right)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        return builder.add(*(pick(builder, products, range(first, 2 * PANEL, 2)) for first in range(2)))

    def _codes(self, strands: Sequence[Any], step: int) -> Any:
        """A step's codes as unsigned bytes, each `zero` above its value."""
        if self._bits == 8:
            return load(self._builder, BYTES, strands[step])
        codes = self._field(strands, step, 4, 0)
        if self._bits > 4:
            codes = self._builder.or_(codes, self._field(strands[4:], step, self._bits - 4, 4))
        return self._look_up(codes) if self._kind == "e2m1" else codes

    def _field(self, strands: Sequence[Any], step: int, width: int, lowest: int) -> Any:
        """`width` bits of each code, moved to start at bit `lowest`."""
        builder, (word, shift) = self._builder, divmod(step * width, 8)
        move = builder.lshr if shift > lowest else builder.shl
        moved = move(load(builder, WORDS, strands[word]), filled(WORDS, abs(shift - lowest)))
        return builder.and_(builder.bitcast(moved, BYTES), filled(BYTES, 2**width - 1 << lowest))

    def _look_up(self, codes: Any) -> Any:
        builder = self._builder
        if _X86:
            return by_register(builder, _X86.format("pshuf.b"), BYTES, BYTES(_E2M1 * (PANEL // 4)), codes)
        size = index = builder.and_(codes, filled(BYTES, 7))
        for past, more in ((4, 1), (5, 1), (6, 3)):
            beyond = builder.icmp_signed(">", index, filled(BYTES, past))
            size = builder.add(size, builder.select(beyond, filled(BYTES, more), BYTES(None)))
        signed = builder.select(builder.icmp_signed(">", codes, filled(BYTES, 7)), builder.neg(size), size)
        return builder.add(signed, filled(BYTES, _E2M1_ZERO))


class _Bytes(Dot):
    """vpmaddubsw, whose sums are int16. One pair of 8-bit codes could saturate them, so it is for narrower ones."""

    width = 1

    def __init__(self, builder: Any, kind: str) -> None:
        super().__init__(builder, kind)
        largest = max(_E2M1) if kind == "e2m1" else 2**self._bits - 1
        self.run = (2**15 - 1) // (2 * 127 * largest)

    def _weights(self, strands: Sequence[Any], step: int) -> list[Any]:
        return [self._codes(strands, step)]

    def _add(self, total: Any, weights: Any, x: Any) -> Any:
        name = str(_X86).format("pmaddubs.w" if _BITS == 512 else "pmadd.ub.sw")
        products = by_register(self._builder, name, SHORTS, weights, self._builder.bitcast(x, BYTES))
        return products if total is None else self._builder.add(total, products)

    def _widen(self, total: Any) -> Any:
        return self._pairs(total, filled(SHORTS, 1))


class _Vnni(Dot):
    """vpdpbusd, which adds four products of bytes to an int32."""

    width = 1

    def _weights(self, strands: Sequence[Any], step: int) -> list[Any]:
        return [self._builder.bitcast(self._codes(strands, step), WORDS)]

    def _add(self, total: Any, weights: Any, x: Any) -> Any:
        return by_register(self._builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", WORDS, total or WORDS(None), weights, x)


class _Floats(Dot):
    """Widens codes to float32, for inputs that are not rounded."""

    width, rows = 4, 5

    def __init__(self, builder: Any, kind: str) -> None:
        super().__init__(builder, kind)
        self._zero, self.zero = self.zero, 0

    def sums(self, strands: Sequence[Any], inputs: Sequence[Any], steps: range) -> list[Any]:
        builder, totals = self._builder, [FLOATS(None)] * len(inputs)
        for at in range(4 * steps.start, 4 * steps.stop):
            weights = self._input(strands, *divmod(at, 4))
            for token, values in enumerate(inputs):
                totals[token] = multiply_add(
                    builder, weights, spread(builder, load(builder, F32, values, at)), totals[token]
                )
        return totals

    def _input(self, strands: Sequence[Any], step: int, byte: int) -> Any:
        """The weights of one input."""
        builder, halves = self._builder, ir.VectorType(I16, PANEL)
        if self._kind == "e4m3":  # moved into a float16, whose exponent has one more bit
            codes = builder.sext(load(builder, ir.VectorType(BYTES.element, PANEL), strands[step], byte), halves)
            return from_float16(
                builder, builder.and_(builder.shl(codes, filled(halves, 7)), filled(halves, ~(1 << 14)))
            )
        words = builder.lshr(builder.bitcast(self._codes(strands, step), WORDS), filled(WORDS, 8 * byte))
        return builder.sitofp(builder.sub(builder.and_(words, filled(WORDS, 255)), filled(WORDS, self._zero)), FLOATS)


def dot_for(kind: str, narrow: bool) -> type[Dot]:
    """The quickest on this chip. Only a `narrow` model, one of 16 bits, may have its inputs rounded."""
    if kind == "e4m3" or not narrow:
        return _Floats
    if _VNNI:
        return _Vnni
    return _Bytes if _X86 and kind != "int8" else Dot
