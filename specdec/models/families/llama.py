"""Llama, and the families that differ from it only in biases, norms and windows: Mistral, Qwen2 and Qwen3."""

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
            all_sliding=kind == "mistral",
            qkv_bias=bias or kind == "qwen2",
            output_bias=bias,
            mlp_bias=kind == "llama" and config.mlp_bias,
            qk_norm=kind == "qwen3",
        )

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, TRUNK)
        weights.finish()
        return decoder
