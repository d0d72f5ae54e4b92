"""Qwen3.5: gated delta nets, with gated attention in every few layers."""

from dataclasses import replace
from typing import Any

from specdec.common import checks
from specdec.models.architecture import MAX_LAYERS, Architecture
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.families.mtp import MtpLayout
from specdec.models.layers.attention import GatedAttention
from specdec.models.layers.gated_delta import DeltaShape, GatedDelta
from specdec.models.layers.layer import Layer, Mixer, Mlp
from specdec.models.layers.rotary import rotary_axes
from specdec.models.vision.tower import Vision
from specdec.models.weights import Weights

_KINDS = ("linear_attention", "full_attention")


class Qwen35(Family):
    def __init__(self, config: Any) -> None:
        text = getattr(config, "text_config", config)
        text.dtype = text.dtype or config.dtype
        bias = text.attention_bias
        arch = Architecture.read(
            text, partial_rotary=True, qkv_bias=bias, output_bias=bias, qk_norm=True, norm_offset=1.0
        )
        self.arch = replace(arch, tied=arch.tied or config.tie_word_embeddings)
        self._delta = DeltaShape.read(text)
        self._attends = [checks.choice("layer type", kind, _KINDS) == "full_attention" for kind in text.layer_types]
        if text is not config:
            axes = rotary_axes(arch, text.rope_parameters.get("mrope_section", [11, 11, 10]), interleaved=True)
            self.arch = replace(self.arch, rotary_axes=axes)
            config.vision_config.deepstack_visual_indexes = ()  # configs have the key, and this tower ignores it
            self.vision = Vision.read(config, arch, "Qwen3_5VisionModel")
        count = checks.integer("mtp_num_hidden_layers", getattr(text, "mtp_num_hidden_layers", 1) or 1, 1, MAX_LAYERS)
        self.mtp = MtpLayout(
            prefix="mtp.",
            spare=tuple(f"mtp.layers.{at}." for at in range(1, count)),
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            final_norm="mtp.norm",
            embedding="mtp.embed_tokens",
            output="mtp.lm_head",
            layer=lambda weights: attention_layer(weights, "mtp.layers.0", arch),
        )

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, Trunk(self._layer))
        weights.finish()
        return decoder

    def _layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        if self._attends[at]:
            return attention_layer(weights, prefix, arch)
        return _with_mlp(GatedDelta(weights, prefix, arch, self._delta), weights, prefix, arch)


def attention_layer(weights: Weights, prefix: str, arch: Architecture) -> Layer:
    return _with_mlp(GatedAttention(weights, prefix, arch, None), weights, prefix, arch)


def _with_mlp(mixer: Mixer, weights: Weights, prefix: str, arch: Architecture) -> Layer:
    norm = weights.norm(f"{prefix}.post_attention_layernorm", arch.hidden, arch.eps)
    return Layer(mixer, Mlp(weights, f"{prefix}.mlp", arch.hidden, arch.intermediate, norm))
