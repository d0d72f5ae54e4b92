"""A quantized projection: which kernels serve each number of tokens."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hal import Linear
from hal_cuda.kernels import rowwise
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.quantized import native, rounded
from hal_cuda.kernels.quantized.layout import Matrix

SCRATCH_BYTES = 2**28  # for a prompt's expanded weights
_MOST_UNEXPANDED = 128  # tokens
_MOST_NORMED = 16


@dataclass(frozen=True)
class PackedLinear(Linear):
    matrix: Matrix = field(kw_only=True)


def linear(card: Card, x: Tensor, layer: PackedLinear, residual: Tensor | None) -> Tensor:
    layout, x = layer.matrix.layout, x.contiguous()
    if len(x) <= (native.most_tokens(card, layout) if layout.rounds else _MOST_UNEXPANDED):
        return _few(card, x, layer, residual)
    if layout.rounds:
        sums, scales = rounded.product(card, *rounded.round_inputs(card, x, layout.kind, layer.norm), layer.matrix)
    else:
        sums, scales = _expanded(card, rowwise.rms_norm(card, x, layer.norm) if layer.norm else x, layer.matrix), None
    return rowwise.finish(card, sums, scales, layer, residual)


def _few(card: Card, x: Tensor, layer: PackedLinear, residual: Tensor | None) -> Tensor:
    layout, norm = layer.matrix.layout, layer.norm
    if layout.rounds and layout.kind == "int8":
        x, norm = rounded.round_in_16_bits(card, x, norm), None
    # The fused norm applies its gain before its scale, which could overflow float16.
    elif norm and not layout.rounds and (x.dtype == torch.float16 or len(x) > _MOST_NORMED):
        x, norm = rowwise.rms_norm(card, x, norm), None
    tile = native.choose_tile(card, layout, len(x))
    return native.product(card, tile, x, layer.matrix, layer.bias, layer.activation, norm=norm, residual=residual)


def _expanded(card: Card, x: Tensor, matrix: Matrix) -> Tensor:
    """cuBLAS, on as many rows at a time as the scratch holds."""
    layout = matrix.layout
    y = x.new_empty(len(x), layout.outputs * (1 + layout.gated))
    at_once = max(1, SCRATCH_BYTES // (256 * layout.inputs)) * 128
    for first in range(0, y.shape[1], at_once):
        rows = range(first, min(first + at_once, y.shape[1]))
        torch.mm(x, native.expanded(card, matrix, rows).T, out=y[:, first : rows.stop])
    return y
