"""gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hal
from specdec.common import checks
from specdec.models.architecture import Architecture, layer_types
from specdec.models.checkpoint.formats.mxfp4 import STACKS
from specdec.models.checkpoint.tensors import Stored
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.layers.attention import SinkAttention
from specdec.models.layers.experts import Mixture, take_router
from specdec.models.layers.layer import Layer
from specdec.models.layers.residual import Sublayer
from specdec.models.matrices.packing import pack_experts
from specdec.models.reads import Reads
from specdec.models.weights import Weights

_SLOPE, _LIMIT = 1.702, 7.0  # older versions of transformers have no keys for them


class GptOss(Family):
    shardable = True

    def __init__(self, config: Any) -> None:
        layer_types(config)
        bias = config.attention_bias
        self.arch = Architecture.read(config, "by_type", qkv_bias=bias, output_bias=bias)
        # A softmax over the chosen experts is the softmax over all, renormalised.
        self._mixture = Mixture(
            experts=config.num_local_experts,
            inner=config.intermediate_size,
            count=config.num_experts_per_tok,
            renormalise=True,
        )
        slope, limit = (
            checks.number(key, getattr(config, key, usual), 0, 1e6, above=True)
            for key, usual in (("swiglu_alpha", _SLOPE), ("swiglu_limit", _LIMIT))
        )
        self._activation = hal.Activation("silu", slope=slope, limit=limit, shift=1.0)

    def converted(self, stored: Mapping[str, Stored]) -> Mapping[str, Stored]:
        """Experts that are not quantized are stored as (experts, inputs, outputs)."""
        turned = (name for name, each in stored.items() if name.endswith(STACKS) and len(each.shape) == 3)
        return {**stored, **{name: stored[name].transposed() for name in turned if not stored[name].codes}}

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, Trunk(self._layer))
        weights.finish()
        return decoder

    def _layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        mixer = SinkAttention(weights, prefix, arch, arch.windows[at])
        norm = weights.norm(f"{prefix}.post_attention_layernorm", arch.hidden, arch.eps)
        return Layer(mixer, BiasedExperts(weights, f"{prefix}.mlp", arch.hidden, self._mixture, norm, self._activation))


class BiasedExperts(Sublayer):
    """The router and both of an expert's matrices have biases. On disk, gate and up rows alternate."""

    def __init__(
        self, weights: Weights, prefix: str, hidden: int, mixture: Mixture, norm: hal.Norm, activation: hal.Activation
    ) -> None:
        context, experts = weights.context, mixture.experts
        self._ops, self._group = context.ops, context.group
        self._place_norm(context, norm)
        self.input_norm = norm  # on any backend, since the router and the experts read the same input
        context.features.require("router_bias")
        router = take_router(weights, f"{prefix}.router", hidden, mixture)
        self._router = replace(router, logit_bias=weights.take_wide(f"{prefix}.router.bias", experts))

        first, second = f"{prefix}.experts.gate_up_proj", f"{prefix}.experts.down_proj"
        own = weights.inner_share(second, mixture.inner)
        gate_up = weights.matrix(first, experts, own * 2, hidden).reordered(_gates_first)
        down = weights.matrix(second, experts, hidden, own)
        down_bias = weights.take(f"{second}_bias", experts, hidden)
        if self._group.once(down_bias) is None:
            down_bias = torch.zeros_like(down_bias)
        biases = _gates_first(weights.take(f"{first}_bias", experts, own * 2)), down_bias
        self._routed, size = pack_experts(context, gate_up, down, activation, biases)
        self.reads = Reads(router.weight.nbytes + size * mixture.count // experts)  # one token's share
        self.activations = mixture.count * (3 * len(own) + 2 * hidden) + 4 * experts

    def __call__(self, normed: Tensor, residual: Tensor | None) -> Tensor:
        chosen, shares = self._ops.route(normed, self._router)
        return self._group.summed(self._ops.experts, normed, self._routed, chosen, shares, onto=residual)


def _gates_first(stack: Tensor) -> Tensor:
    """(experts, alternating rows, ...) -> (experts, [gate ; up], ...)."""
    return stack.unflatten(1, (-1, 2)).transpose(1, 2).contiguous().flatten(1, 2)
