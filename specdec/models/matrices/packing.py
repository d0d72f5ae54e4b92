"""Handing matrices to the backend: as codes where it takes them, and otherwise expanded to the model's dtype."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

import hal
from specdec.models.context import BuildContext
from specdec.models.matrices.matrix import Matrix, fused
from specdec.models.reads import Reads

FEATURES = frozenset({"quantized", "quantized_experts", "quantized_rows"})
_META = torch.device("meta")


class Packed(NamedTuple):
    layer: hal.Linear
    size: int  # its weight's bytes


class Projection:
    """A `hal.Linear`, or several side by side where parts of it are quantized in different ways."""

    def __init__(self, ops: hal.Ops, packed: Sequence[Packed], gated: bool = False) -> None:
        self._ops, self._gated = ops, gated
        self.layers = [each.layer for each in packed]
        self.reads = Reads(sum(each.size for each in packed))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if len(self.layers) == 1:
            return self._ops.linear(x, self.layers[0], residual)
        y = torch.cat([self._ops.linear(x, layer) for layer in self.layers], 1)
        y = self._ops.swiglu(y) if self._gated else y
        return y if residual is None else y + residual


def project(
    context: BuildContext,
    parts: Sequence[Matrix],
    bias: Tensor | None = None,
    norm: hal.Norm | None = None,
    gated: bool = False,
) -> Projection:
    """The outputs of `parts`, in order. Neighbours that are held alike are fused."""
    asked = _runs(parts)
    template = hal.Linear(torch.empty(0), None, norm, gated and len(asked) == 1)
    runs = _runs([run if codes_bytes(context, run, template) else replace(run, scheme=None) for run in asked])
    if len(runs) == 1:
        return Projection(context.ops, [pack(context, runs[0], replace(template, bias=bias, gated=gated))])
    biases = [None] * len(runs) if bias is None else [own.clone() for own in bias.split([run.shape[0] for run in runs])]
    packed = [pack(context, run, replace(template, bias=own)) for run, own in zip(runs, biases, strict=True)]
    return Projection(context.ops, packed, gated)


def pack(context: BuildContext, matrix: Matrix, template: hal.Linear) -> Packed:
    """`template` has all but the weight."""
    if size := codes_bytes(context, matrix, template):
        context.on_take(size)
        codes, quantization = _codes(context, context.device, matrix)
        return Packed(_packed(context, replace(template, weight=codes, quantization=quantization)), size)
    return pack_values(context, replace(template, weight=expanded(context, matrix)))


def pack_values(context: BuildContext, layer: hal.Linear) -> Packed:
    return Packed(_packed(context, layer), layer.weight.nbytes)


def pack_experts(context: BuildContext, gate_up: Matrix, down: Matrix) -> tuple[hal.Experts, int]:
    """The layer, and its bytes."""

    def as_codes(device: torch.device) -> hal.Experts:
        (first, of_first), (second, of_second) = map(partial(_codes, context, device), (gate_up, down))
        return hal.Experts(first, second, gate_up_quantization=of_first, down_quantization=of_second)

    offered = gate_up.scheme and down.scheme and context.features.offers("quantized_experts")
    if size := context.ops.quantized_bytes(as_codes(_META)) if offered and _offers_codes(context) else None:
        context.on_take(size)
        layer = as_codes(context.device)
    else:
        layer = hal.Experts(expanded(context, gate_up), expanded(context, down))
        size = (math.prod(gate_up.shape) + math.prod(down.shape)) * context.dtype.itemsize
    return layer if context.device == _META else context.ops.pack_experts(layer), size


def codes_bytes(context: BuildContext, matrix: Matrix, template: hal.Linear) -> int | None:
    """What the backend would hold `matrix` in as codes, or None if it would not."""
    if not (matrix.scheme and _offers_codes(context)):
        return None
    codes, quantization = _codes(context, _META, matrix)
    norm = template.norm and replace(template.norm, weight=torch.empty_like(template.norm.weight, device=_META))
    return context.ops.quantized_bytes(hal.Linear(codes, None, norm, template.gated, quantization=quantization))


def expanded(context: BuildContext, matrix: Matrix) -> Tensor:
    context.on_expand(matrix.saving)
    return matrix.values()


def _offers_codes(context: BuildContext) -> bool:
    return context.features.offers("quantized") and context.dtype != torch.float64


def _codes(context: BuildContext, device: torch.device, matrix: Matrix) -> tuple[Tensor, hal.Quantization]:
    assert matrix.scheme
    codes = matrix.blank(device) if device == _META else matrix.read_codes()
    return codes.codes, codes.quantization(matrix.scheme, context.dtype)


def _packed(context: BuildContext, layer: hal.Linear) -> hal.Linear:
    return layer if context.device == _META else context.ops.pack(layer)


def _runs(parts: Sequence[Matrix]) -> list[Matrix]:
    return [fused(list(run)) for _, run in groupby(parts, lambda part: part.scheme)]
