"""Jamba: Mamba layers, a few attention layers with no rotation, and routed experts in some MLPs."""

from typing import Any

from specdec.models.architecture import Architecture
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.layers.attention import Attention
from specdec.models.layers.experts import Experts, Mixture
from specdec.models.layers.layer import Layer, Mlp
from specdec.models.layers.mamba import Mamba, MambaShape
from specdec.models.weights import Weights


class Jamba(Family):
    shardable = True

    def __init__(self, config: Any) -> None:
        config.rope_parameters = None  # transformers keeps a stray key, and its Jamba never reads it
        self.arch, self._mamba = Architecture.read(config), MambaShape.read(config)
        self._attends = [kind == "attention" for kind in config.layers_block_type]
        inner, count = config.intermediate_size, config.num_experts_per_tok
        self._mixtures = [
            Mixture(experts=experts, inner=inner, count=count, router_name="router") if experts > 1 else None
            for experts in config.layers_num_experts
        ]

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, Trunk(self._layer, norm="final_layernorm"))
        weights.finish()
        return decoder

    def _layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        mixer = (
            Attention(weights, prefix, arch, None) if self._attends[at] else Mamba(weights, prefix, arch, self._mamba)
        )
        own, norm = f"{prefix}.feed_forward", weights.norm(f"{prefix}.pre_ff_layernorm", arch.hidden, arch.eps)
        if mixture := self._mixtures[at]:
            return Layer(mixer, Experts(weights, own, arch.hidden, mixture, norm))
        return Layer(mixer, Mlp(weights, own, arch.hidden, arch.intermediate, norm))
