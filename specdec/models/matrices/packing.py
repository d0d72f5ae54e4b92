"""Handing matrices to the backend: as codes where it takes them, and otherwise expanded to the model's dtype."""

import math
from collections.abc import Callable, Sequence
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

    def __init__(
        self, ops: hal.Ops, packed: Sequence[Packed], finish: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`finish` is the activation, where no layer holds it."""
        self._ops, self._finish = ops, finish
        self.layers = [each.layer for each in packed]
        self.reads = Reads(sum(each.size for each in packed))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if len(self.layers) == 1 and not self._finish:
            return self._ops.linear(x, self.layers[0], residual)
        parts = [self._ops.linear(x, layer) for layer in self.layers]
        y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        y = self._finish(y) if self._finish else y
        return y if residual is None else y + residual


def project(
    context: BuildContext,
    parts: Sequence[Matrix],
    bias: Tensor | None = None,
    norm: hal.Norm | None = None,
    gated: bool = False,
    activation: hal.Activation | None = None,
) -> Projection:
    """The outputs of `parts`, in order. Neighbours that are held alike are fused. The rest is as on `hal.Linear`."""
    plain, asked = hal.Linear(torch.empty(0), None, norm), _runs(parts)
    fuses = activation is None or context.features.offers("activation")
    whole = replace(plain, gated=gated, activation=activation) if fuses else plain
    template = whole if len(asked) == 1 else plain
    runs = _runs([run if codes_bytes(context, run, template) else replace(run, scheme=None) for run in asked])
    if len(runs) == 1 and fuses:
        return Projection(context.ops, [pack(context, runs[0], replace(whole, bias=bias))])
    biases = [None] * len(runs) if bias is None else [own.clone() for own in bias.split([run.shape[0] for run in runs])]
    packed = [pack(context, run, replace(plain, bias=own)) for run, own in zip(runs, biases, strict=True)]
    if activation:
        return Projection(context.ops, packed, partial(activation, gated=gated))
    return Projection(context.ops, packed, (lambda y: context.ops.swiglu(y)) if gated else None)


def pack(context: BuildContext, matrix: Matrix, template: hal.Linear) -> Packed:
    """`template` has all but the weight."""
    if size := codes_bytes(context, matrix, template):
        context.on_take(size)
        codes, quantization = _codes(context, context.device, matrix)
        return Packed(_packed(context, replace(template, weight=codes, quantization=quantization)), size)
    return pack_values(context, replace(template, weight=expanded(context, matrix)))


def pack_values(context: BuildContext, layer: hal.Linear) -> Packed:
    return Packed(_packed(context, layer), layer.weight.nbytes)


def pack_experts(
    context: BuildContext,
    gate_up: Matrix,
    down: Matrix,
    activation: hal.Activation | None = None,
    biases: tuple[Tensor, Tensor] | None = None,
) -> tuple[hal.Experts, int]:
    """The layer, and its bytes. It is gated if `gate_up` is twice as wide as `down`. `biases` are one for each."""
    make = partial(hal.Experts, activation=activation, gated=gate_up.shape[1] == 2 * down.shape[2])
    if activation:
        context.features.require("expert_activation")
    if biases:
        context.features.require("expert_bias")
        make = partial(make, gate_up_bias=biases[0], down_bias=biases[1])

    def as_codes(device: torch.device) -> hal.Experts:
        (first, of_first), (second, of_second) = map(partial(_codes, context, device), (gate_up, down))
        return make(first, second, gate_up_quantization=of_first, down_quantization=of_second)

    offered = gate_up.scheme and down.scheme and context.features.offers("quantized_experts")
    if size := context.ops.quantized_bytes(as_codes(_META)) if offered and _offers_codes(context) else None:
        context.on_take(size)
        layer = as_codes(context.device)
    else:
        layer = make(expanded(context, gate_up), expanded(context, down))
        size = (math.prod(gate_up.shape) + math.prod(down.shape)) * context.dtype.itemsize
    return layer if context.device == _META else context.ops.pack_experts(layer), size


def codes_bytes(context: BuildContext, matrix: Matrix, template: hal.Linear) -> int | None:
    """What the backend would hold `matrix` in as codes, or None if it would not."""
    if not (matrix.scheme and _offers_codes(context)):
        return None
    codes, quantization = _codes(context, _META, matrix)
    norm = template.norm and replace(template.norm, weight=torch.empty_like(template.norm.weight, device=_META))
    return context.ops.quantized_bytes(replace(template, weight=codes, bias=None, norm=norm, quantization=quantization))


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
