"""Qwen3 with routed experts in place of some MLPs, or of all. Later families choose their MLPs in the same way."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from specdec.common import checks
from specdec.models.architecture import MAX_LAYERS, Architecture
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.layers.attention import Attention
from specdec.models.layers.experts import Experts, Mixture
from specdec.models.layers.layer import Layer, Mlp
from specdec.models.weights import Weights


def read_mixture(config: Any, renormalise: bool, shared: bool = False) -> Mixture:
    """If `shared`, there is a gated expert that every token uses."""
    key = "shared_expert_intermediate_size"
    return Mixture(
        experts=config.num_experts,
        inner=config.moe_intermediate_size,
        count=config.num_experts_per_tok,
        renormalise=renormalise,
        shared_inner=checks.integer(key, getattr(config, key), 1, 2**24) if shared else 0,
        shared_gate=shared,
    )


@dataclass(frozen=True)
class Mlps:
    """A trunk's MLPs: a `mixture` in the layers that are `routed`, and dense in the rest."""

    mixture: Mixture | None = None
    routed: Collection[int] = ()

    @classmethod
    def read(cls, config: Any, renormalise: bool, shared: bool = False) -> "Mlps":
        mixture = read_mixture(config, renormalise, shared)
        step = checks.integer("decoder_sparse_step", config.decoder_sparse_step, 1, MAX_LAYERS)
        return cls(mixture, set(range(step - 1, config.num_hidden_layers, step)).difference(config.mlp_only_layers))

    def take(self, weights: Weights, prefix: str, arch: Architecture, routed: bool) -> Experts | Mlp:
        """That of the layer at `prefix`."""
        own, norm = f"{prefix}.mlp", weights.norm(f"{prefix}.post_attention_layernorm", arch.hidden, arch.eps)
        if routed and self.mixture:
            return Experts(weights, own, arch.hidden, self.mixture, norm)
        return Mlp(weights, own, arch.hidden, arch.intermediate, norm)

    def attention_layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        mixer = Attention(weights, prefix, arch, arch.windows[at])
        return Layer(mixer, self.take(weights, prefix, arch, at in self.routed))


class Qwen3Moe(Family):
    shardable = True

    def __init__(self, config: Any) -> None:
        bias = config.attention_bias
        self.arch = Architecture.read(config, "all", qkv_bias=bias, output_bias=bias, qk_norm=True)
        self._mlps = Mlps.read(config, config.norm_topk_prob)

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, Trunk(self._mlps.attention_layer))
        weights.finish()
        return decoder
