"""How codes and scales lie in memory, and packing them so.

A *block* is 32 of a row's inputs, and takes as many 32-bit words as a code has bits. Word w of every block goes in
strand w, where a panel's outputs lie side by side, so a vector's lanes are outputs and no sum crosses lanes.

A block is read in eight *steps* of four inputs, one in each byte of a word. The first words hold the codes' low 4 bits
(or all 8), step after step from the bottom of each byte, and the last words hold their other bits likewise. Integer
codes are stored unsigned, with half their range added. e4m3 is read an input at a time, so in each of its steps the
panel's bytes for one input lie together.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from hal import HalError, Quantization
from hal.ops.quantized import narrowed, select
from hal_cpu.kernels.launch import Float32s, Int8s, Int32s, Kernel, expect
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.scalars import DTYPES, skip, typed_like
from hal_cpu.kernels.tile import PANEL
from hal_cpu.memory import own_pages

BLOCK, STEPS = 32, 8
# These are decoded to their values over a unit, which is quicker. Each row's factor makes up for it.
UNITS = {"e2m1": 0.5, "e4m3": 256.0}

_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Coded:
    """A packed weight, or a stack of them. Halves are gate and up, and padding has scales of zero."""

    codes: Tensor  # (bits, panels * halves * blocks, PANEL) int32
    # (panels, halves, groups, [scale ; offset if any], PANEL). Typed as the model is, but 16 bits are always float16.
    scales: Tensor
    factors: Tensor  # (panels, halves, PANEL) float32: what each row's sum is multiplied by
    kind: str
    group: int  # a multiple of half a block
    outputs: int
    inputs: int

    def select(self, index: int) -> "Coded":
        return replace(self, codes=self.codes[index], scales=self.scales[index], factors=self.factors[index])


def zero_of(kind: str) -> int:
    """What is added to a code to store it."""
    return 2 ** (Quantization.BITS[kind] - 1) if kind.startswith("int") else 0


def packed_bytes(codes: Tensor, quantization: Quantization, gated: bool) -> int | None:
    """None if the kernels cannot use such a weight."""
    if not _serves(codes, quantization):
        return None
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _parts(codes, quantization, gated))


def pack(codes: Tensor, quantization: Quantization, gated: bool) -> Coded:
    """`codes` is (rows, inputs), or a stack of those."""
    if not _serves(codes, quantization):
        raise HalError(
            f"The CPU has no kernel for {quantization.kind!r:.80} codes in groups of {quantization.group} in a "
            f"{quantization.dtype} model. Expand a layer for which quantized_bytes gives None."
        )
    *stack, rows, inputs = codes.shape
    expect("codes", codes, (*stack, rows - rows % (1 + gated), inputs))
    expect("scales", quantization.scales, (*stack, rows, -(-inputs // quantization.group)))
    expect("offsets", quantization.offsets, quantization.scales.shape)
    words, scales, factors = (own_pages(*part, codes.device) for part in _parts(codes, quantization, gated))
    packed = Coded(words, scales, factors, quantization.kind, _group(inputs, quantization), rows // (1 + gated), inputs)
    if codes.is_meta:
        return packed
    if stack:
        for at, own in enumerate(codes):
            _fill(packed.select(at), own, select(quantization, at) or quantization)
    else:
        _fill(packed, codes, quantization)
    return packed


def _serves(codes: Tensor, quantization: Quantization) -> bool:
    known = quantization.dtype in DTYPES and quantization.kind in Quantization.BITS and quantization.group > 0
    return known and _group(codes.shape[-1], quantization) % (BLOCK // 2) == 0


def _group(inputs: int, quantization: Quantization) -> int:
    """A whole row's takes in its padding."""
    return quantization.group if quantization.group < inputs else inputs + -inputs % BLOCK


def _parts(codes: Tensor, quantization: Quantization, gated: bool) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each tensor of `Coded`."""
    (*stack, rows, inputs), halves = codes.shape, 1 + gated
    panels, blocks = -(-rows // halves // PANEL), -(-inputs // BLOCK)
    groups, pair = -(-blocks * BLOCK // _group(inputs, quantization)), 1 + (quantization.offsets is not None)
    return [
        ((*stack, Quantization.BITS[quantization.kind], panels * halves * blocks, PANEL), torch.int32),
        ((*stack, panels, halves, groups, pair, PANEL), quantization.dtype),
        ((*stack, panels, halves, PANEL), torch.float32),
    ]


def _fill(packed: Coded, codes: Tensor, quantization: Quantization) -> None:
    (panels, halves, _), (bits, length, _), kind = packed.factors.shape, packed.codes.shape, packed.kind

    def by_panel(rows: Tensor) -> Tensor:
        """(rows, n) -> (panels, halves, n, PANEL)"""
        parts = rows.detach().unflatten(0, (halves, -1))
        parts = functional.pad(parts, (0, 0, 0, -packed.outputs % PANEL)) if packed.outputs % PANEL else parts
        return parts.unflatten(1, (-1, PANEL)).permute(1, 0, 3, 2)

    if quantization.dtype.itemsize == 2:
        (factors, *pair), scales = narrowed(quantization), packed.scales.view(torch.float16)
    else:
        factors, pair, scales = torch.ones(len(codes), 1), [quantization.scales, quantization.offsets], packed.scales
    for at, each in enumerate(pair):
        if each is not None:
            scales[:, :, : each.shape[1], at] = by_panel(each)
    packed.factors.copy_(by_panel(factors * UNITS.get(kind, 1))[:, :, 0])

    codes = functional.pad(codes, (0, -packed.inputs % BLOCK)) if packed.inputs % BLOCK else codes
    sizes = packed.outputs, halves, codes.shape[1] // BLOCK, length * PANEL, bits, zero_of(kind), int(kind == "e4m3")
    tensors = packed.codes, packed.factors, codes.view(torch.int8)
    _pack(torch.float32, *tensors, *sizes, tasks=panels * halves, work=codes.numel(), scratch=STEPS * PANEL)


@Kernel
def _pack(
    task: int,
    scratch: Float32s,
    words: Int32s,
    factors: Float32s,
    codes: Int8s,
    outputs: int,
    halves: int,
    blocks: int,
    strand: int,
    bits: int,
    zero: int,
    e4m3: int,
) -> bool:
    """A task is one half of a panel. `words` starts as zeros."""
    left, steps = task // halves * PANEL, typed_like(scratch, words)
    lanes, first = min(PANEL, outputs - left), skip(codes, (task % halves * outputs + left) * blocks * BLOCK)
    flip, mask = zero * _EACH_BYTE, (2**bits - 1) * _EACH_BYTE
    for at in range(STEPS * PANEL):
        steps[at] = 0
    for block in range(blocks):
        into = skip(words, (task * blocks + block) * PANEL)
        for lane in range(lanes):
            own = skip(first, (lane * blocks + block) * BLOCK)
            if not e4m3:
                for step in range(STEPS):
                    steps[step * PANEL + lane] = (typed_like(own, words)[step] ^ flip) & mask
            elif _spread_bytes(typed_like(into, codes), lane, 4 * strand, own):
                factors[task * PANEL + lane] = math.nan
        if not e4m3:
            _interleave(into, strand, steps, 0, 8 if bits == 8 else 4)
        if 4 < bits < 8:
            _interleave(skip(into, 4 * strand), strand, steps, 4, bits - 4)
    return True


@jit
def _interleave(words: Int32s, strand: int, steps: Int32s, lowest: int, width: int) -> None:
    """Store `width` bits of each code of a block, from bit `lowest` up."""
    mask = ((1 << width) - 1) * _EACH_BYTE
    for step in range(STEPS):
        into, shift = skip(words, step * width // 8 * strand), step * width % 8
        for lane in range(PANEL):
            into[lane] |= (steps[step * PANEL + lane] >> lowest & mask) << shift


@jit
def _spread_bytes(into: Int8s, lane: int, strand: int, codes: Int8s) -> bool:
    """Store a row's block of e4m3, and tell whether it has a NaN, which the product would read as a number."""
    nan = False
    for at in range(BLOCK):
        into[at // 4 * strand + at % 4 * PANEL + lane] = codes[at]
        nan |= codes[at] & 127 == 127
    return nan
