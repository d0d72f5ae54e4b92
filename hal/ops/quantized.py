"""The arithmetic of quantized weights, for the reference ops and for any backend's `pack`."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from hal.ops.types import Experts, Linear, Quantization

Q = TypeVar("Q", Quantization, Quantization | None)

E4M3_MAX = 448.0
_NARROW_TOP = 256  # a row's largest narrow scale, which leaves float16 room for far smaller ones


def expand(codes: Tensor, quantization: Quantization | None, dtype: torch.dtype | None = None) -> Tensor:
    """A weight that is not quantized is returned as it is."""
    return quantization.expand(codes, dtype) if quantization else codes


def select(quantization: Q, index: int | slice | Tensor) -> Q:
    """That of `codes[index]`: some rows of a matrix, or some of the experts."""
    if quantization is None:
        return None
    offsets = None if quantization.offsets is None else quantization.offsets[index]
    return replace(quantization, scales=quantization.scales[index], offsets=offsets)


def narrowed(quantization: Quantization) -> tuple[Tensor, Tensor, Tensor | None]:
    """A float32 factor for each row, (..., outputs, 1), and the scales and offsets over it, in float16.

    That halves their size, and moves a weight less than rounding it to bfloat16 would.
    """
    scales, offsets = quantization.scales, quantization.offsets
    top = scales.abs().amax(-1, keepdim=True)
    if offsets is not None:
        top = torch.maximum(top, offsets.abs().amax(-1, keepdim=True) / 128)
    # A power of two, so that scales which were stored in 16 bits stay exact.
    factors = torch.where(top > 0, torch.exp2(torch.log2(top / _NARROW_TOP).ceil()), 1)
    return factors, (scales / factors).half(), None if offsets is None else (offsets / factors).half()


def matrices(layer: Linear | Experts) -> list[tuple[Tensor, Quantization]]:
    """The codes of each quantized weight in `layer`, and how to read them."""
    if isinstance(layer, Linear):
        pairs = [(layer.weight, layer.quantization)]
    else:
        pairs = [(layer.gate_up, layer.gate_up_quantization), (layer.down, layer.down_quantization)]
    return [(codes, quantization) for codes, quantization in pairs if quantization]


def packed_bytes(layer: Linear | Experts, bits: dict[str, int], scale_bytes: int) -> int:
    """Of the quantized weights, at these `bits` for each kind of code."""
    return sum(
        codes.numel() * bits[each.kind] // 8 + each.scales.numel() * scale_bytes * (1 + (each.offsets is not None))
        for codes, each in matrices(layer)
    )
