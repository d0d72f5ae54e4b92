"""Quantized weights in the order in which a warp hands them to the tensor cores. `codes.cuh` reads it.

A row is cut into *steps* of 128 channels. Four lanes share a step, and take *runs* of consecutive channels in turn. A
run is short enough that no product of 16 channels mixes two groups.

8-bit codes lie row by row, and with runs of 16 that is their plain order, which other kernels can read too. Narrower
ones lie in tiles of 16 rows by one step: their low nibbles, and for 5 and 6 bits a second tensor with two more bits.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from hal import Quantization
from hal.ops.quantized import narrowed, select
from hal_cuda.kernels.card import Card

STEP = 128
STORED_BITS = {"int4": 4, "e2m1": 4, "int5": 6, "int6": 6, "int8": 8, "e4m3": 8}
_FAMILIES = {"e4m3": 1, "e2m1": 2}  # integers are 0
_CODES_AT_ONCE = 2**27  # which bounds the memory that packing takes


@dataclass(frozen=True)
class Layout:
    kind: str
    dtype: torch.dtype
    inputs: int
    outputs: int  # of each half, if `gated`
    gated: bool
    groups: int  # in a step, or 0 where a row's factor is its only scale
    offsets: bool
    rounds: bool  # whether the layer's inputs are rounded to 8 bits

    @classmethod
    def of(cls, card: Card, codes: Tensor, quantization: Quantization, gated: bool) -> "Layout | None":
        """None if the kernels cannot serve this weight."""
        (*experts, rows, inputs), group, offsets = codes.shape, quantization.group, quantization.offsets is not None
        whole, kind, dtype, outputs = group == inputs, quantization.kind, quantization.dtype, rows // (1 + gated)
        if dtype.itemsize != 2 or inputs % 8 or not (whole or group in (16, 32, 64) or group % STEP == 0):
            return None
        groups = int(offsets) if whole else max(1, STEP // group)
        # Rounding pays only where prompts can use the 8-bit tensor cores. Experts' prompts are expanded instead.
        plain = not (experts or offsets or groups > 1 or inputs % STEP or outputs % (32 if gated else 64))
        rounds = quantization.activations and plain and (kind == "int8" or (card.fp8 and dtype == torch.bfloat16))
        return cls(kind, dtype, inputs, outputs, gated, groups, offsets, rounds)

    @property
    def bits(self) -> int:
        return STORED_BITS[self.kind]

    @property
    def steps(self) -> int:
        return -(-self.inputs // STEP)

    @property
    def padded(self) -> int:
        """`outputs`, up to whole blocks."""
        return self.outputs + -self.outputs % (32 if self.gated else 64)

    @property
    def run(self) -> int:
        return 4 if self.groups == 8 else 16 if self.bits == 8 and self.groups <= 2 else 8

    @property
    def matrix_bytes(self) -> int:
        step = STEP * self.bits // 8 + 2 * self.groups * (1 + self.offsets)
        return (1 + self.gated) * self.padded * (self.steps * step + 4)

    @cached_property
    def constants(self) -> dict[str, int]:
        names = "inputs", "outputs", "padded", "gated", "groups", "offsets", "bits", "run"
        sizes = {name.upper(): getattr(self, name) for name in names}
        return sizes | {"FAMILY": _FAMILIES.get(self.kind, 0), "BFLOAT16": self.dtype == torch.bfloat16}


@dataclass(frozen=True)
class Matrix:
    """A weight, or those of all experts one after another. Each tensor starts with a dimension of tiles."""

    layout: Layout
    codes: Tensor
    highs: Tensor | None
    scales: Tensor | None  # (tiles, steps, 8, groups, [scale ; offset], [row r ; row r + 8]) float16
    factors: Tensor  # (tiles, 16) float32: a row's scales and offsets are times this
    one: Tensor  # 1.0, which `torch._scaled_mm` wants on the device

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
        return self.codes, self.highs, self.scales, self.factors


def pack(layout: Layout, codes: Tensor, quantization: Quantization) -> Matrix:
    codes, quantization = _padded(layout, codes), _padded_scales(layout, quantization)
    tiles, at_once = len(codes) // 16, max(1, _CODES_AT_ONCE // (16 * layout.inputs))
    packed: list[Tensor | None] = []
    for first in range(0, tiles, at_once):
        rows = slice(16 * first, 16 * (first + at_once))
        scales, factors = _packed_scales(layout, select(quantization, rows))
        if layout.kind == "e4m3":  # The kernels would read a damaged checkpoint's NaN as a number.
            factors = factors.masked_fill((codes[rows] & 127 == 127).any(1).view(-1, 16), torch.nan)
        parts = *_packed_codes(layout, codes[rows]), scales, factors
        packed = packed or [None if part is None else part.new_empty(tiles, *part.shape[1:]) for part in parts]
        for whole, part in zip(packed, parts, strict=True):
            if whole is not None and part is not None:
                whole[first : first + at_once] = part
    # `one` is made last, since a product reads its weights before it waits for the kernel just ahead of it.
    return Matrix(layout, *packed, one=quantization.scales.new_ones(()))  # type: ignore[arg-type, misc]


def _padded(layout: Layout, rows: Tensor) -> Tensor:
    halves = rows.reshape(-1, layout.outputs, rows.shape[-1])
    missing = layout.padded - layout.outputs
    return (functional.pad(halves, (0, 0, 0, missing)) if missing else halves).flatten(0, 1)


def _padded_scales(layout: Layout, quantization: Quantization) -> Quantization:
    offsets = None if quantization.offsets is None else _padded(layout, quantization.offsets)
    return replace(quantization, scales=_padded(layout, quantization.scales), offsets=offsets)


def _packed_codes(layout: Layout, codes: Tensor) -> tuple[Tensor, Tensor | None]:
    codes = functional.pad(codes, (0, -layout.inputs % STEP))
    runs = codes.view(-1, 16, layout.steps, 32 // layout.run, 4, layout.run)
    lanes = runs.transpose(3, 4).flatten(4)  # (tiles, rows, steps, lanes, 32 channels)
    if layout.bits == 8:  # A lane makes two loads.
        return lanes.unflatten(4, (2, 16)).transpose(3, 4).flatten(2), None
    if layout.kind == "e2m1":
        return _e2m1_words(lanes.transpose(1, 2)), None
    unsigned = lanes.transpose(1, 2).view(torch.uint8) + 2 ** (layout.bits - 1)
    return _in_words(unsigned & 15, 4), _in_words(unsigned >> 4, 2) if layout.bits == 6 else None


def _in_words(fields: Tensor, bits: int) -> Tensor:
    """The two channels of a pair lie 16 bits apart in their word, so that one mask takes both."""
    by_byte = fields.unflatten(-1, (-1, 16 // bits, 2)).mT.unflatten(-1, (2, 8 // bits))
    packed = by_byte[..., 0]
    for at in range(1, 8 // bits):
        packed = packed | by_byte[..., at] << at * bits
    return packed.flatten(4)


def _e2m1_words(codes: Tensor) -> Tensor:
    """Like `_in_words`, but signs lie apart from magnitudes, so that half of the pairs are bfloat16 after one mask."""
    pairs = codes.unflatten(-1, (-1, 4, 2)).unbind(-2)
    halves = pairs[0].new_zeros(pairs[0].shape, dtype=torch.int16)
    for pair, magnitude, sign in zip(pairs, (6, 3, 0, 9), (15, 12, 13, 14), strict=True):
        halves |= (pair & 7).short() << magnitude | (pair >> 3 & 1).short() << sign
    return halves.flatten(4).view(torch.uint8)


def _packed_scales(layout: Layout, quantization: Quantization) -> tuple[Tensor | None, Tensor]:
    if not layout.groups:
        return None, quantization.scales.reshape(-1, 16)
    factors, *given = narrowed(quantization)
    starts = torch.arange(0, layout.steps * STEP, STEP // layout.groups, device=factors.device)
    groups = starts.clamp(max=layout.inputs - 1) // quantization.group
    both = torch.stack([each[:, groups] for each in given if each is not None], -1)
    return both.view(-1, 2, 8, layout.steps, layout.groups, both.shape[-1]).permute(0, 3, 2, 4, 5, 1), factors.view(
        -1, 16
    )
