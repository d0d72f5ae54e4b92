"""Llama, and the families that differ from it only in biases, norms and windows: Mistral, Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any

from specdec.models.architecture import Architecture
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.layers.attention import dense_layer
from specdec.models.weights import Weights

TRUNK = Trunk(lambda weights, prefix, arch, at: dense_layer(weights, prefix, arch, arch.windows[at]))


class Llama(Family):
    shardable = True

    def __init__(self, config: Any) -> None:
        kind = config.model_type
        bias = kind in ("llama", "qwen3") and config.attention_bias
        self.arch = Architecture.read(
            config,
            sliding="none" if kind == "llama" else "by_type",
            qkv_bias=bias or kind == "qwen2",
            output_bias=bias,
            mlp_bias=kind == "llama" and config.mlp_bias,
            qk_norm=kind == "qwen3",
        )

    def build(self, weights: Weights) -> Decoder:
        # Qwen converted to Llama's layout has no output bias, though `attention_bias` calls for one.
        output_bias = self.arch.output_bias and weights.has("model.layers.0.self_attn.o_proj.bias", dummy=True)
        decoder = Decoder(weights, replace(self.arch, output_bias=output_bias), TRUNK)
        weights.finish()
        return decoder
