"""Qwen3 with routed experts in place of some MLPs, or of all."""

from typing import Any

from specdec.common import checks
from specdec.models.architecture import MAX_LAYERS, Architecture
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.layers.attention import Attention, dense_layer
from specdec.models.layers.experts import Experts, Mixture
from specdec.models.layers.layer import Layer
from specdec.models.weights import Weights


class Qwen3Moe(Family):
    shardable = True

    def __init__(self, config: Any) -> None:
        bias = config.attention_bias
        self.arch = Architecture.read(config, "all", qkv_bias=bias, output_bias=bias, qk_norm=True)
        self._mixture = Mixture(
            experts=config.num_experts,
            inner=config.moe_intermediate_size,
            count=config.num_experts_per_tok,
            renormalise=config.norm_topk_prob,
        )
        step = checks.integer("decoder_sparse_step", config.decoder_sparse_step, 1, MAX_LAYERS)
        self._routed = set(range(step - 1, config.num_hidden_layers, step)).difference(config.mlp_only_layers)

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, Trunk(self._layer))
        weights.finish()
        return decoder

    def _layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        if at not in self._routed:
            return dense_layer(weights, prefix, arch, arch.windows[at])
        mixer = Attention(weights, prefix, arch, arch.windows[at])
        norm = weights.norm(f"{prefix}.post_attention_layernorm", arch.hidden, arch.eps)
        return Layer(mixer, Experts(weights, f"{prefix}.mlp", arch.hidden, self._mixture, norm))
