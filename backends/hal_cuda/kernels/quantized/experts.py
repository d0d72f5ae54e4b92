"""Quantized experts. Their inputs are never rounded."""

from dataclasses import dataclass, field

from torch import Tensor

from hal import Experts
from hal_cuda.kernels import crowded_experts
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.expert_stage import Stage
from hal_cuda.kernels.experts import combined, grouped
from hal_cuda.kernels.quantized import native
from hal_cuda.kernels.quantized.layout import Matrix

SCRATCH_BYTES = 2**29  # for a prompt's expanded weights
_MOST_UNGROUPED = 4  # tokens; so few seldom choose the same expert
_MOST_UNEXPANDED = 96  # pairs an expert, on average


@dataclass(frozen=True)
class PackedExperts(Experts):
    matrices: tuple[Matrix, Matrix] = field(kw_only=True)
    count: int = field(kw_only=True)


def experts(
    card: Card, x: Tensor, layer: PackedExperts, chosen: Tensor, shares: Tensor, residual: Tensor | None
) -> Tensor:
    crowded = chosen.numel() > _MOST_UNEXPANDED * layer.count
    return combined(card, (_expanded if crowded else _few)(card, x, layer, chosen), shares, residual, crowded)


def _few(card: Card, x: Tensor, layer: PackedExperts, chosen: Tensor) -> Tensor:
    pairs, order = min(len(x), 3 * chosen.numel() // (2 * layer.count) + 1), None
    for matrix, stage in zip(layer.matrices, Stage.both(layer), strict=True):
        tile = native.choose_tile(card, matrix.layout, pairs, chosen.numel())
        if order is None and len(chosen) > _MOST_UNGROUPED:
            order = grouped(card, chosen, layer.count, tile.tokens)
        routes = native.Routes(chosen, order, stage.first)
        x = native.product(card, tile, x, matrix, stage.bias, stage.activation, routes=routes)
    return x


def _expanded(card: Card, x: Tensor, layer: PackedExperts, chosen: Tensor) -> Tensor:
    """The kernel for 16-bit weights, on as many experts at a time as the scratch holds."""
    pairs = crowded_experts.Pairs(card, chosen, layer.count)
    for matrix, stage in zip(layer.matrices, Stage.both(layer), strict=True):
        layout = matrix.layout
        rows, y = layout.outputs * (1 + layout.gated), x.new_empty(chosen.numel(), layout.outputs)
        at_once = max(1, SCRATCH_BYTES // (2 * rows * layout.inputs))
        for first in range(0, layer.count, at_once):
            weights = native.expanded(card, matrix, range(first * rows, min(first + at_once, layer.count) * rows))
            pairs.multiply(x, weights.unflatten(0, (-1, rows)), y, stage, first)
            del weights  # before the next are made
        x = y
    return x
