"""Qwen3.5, dense or routed, and Qwen3-Next: gated delta nets, with gated attention in every few layers."""

from dataclasses import replace
from typing import Any

from specdec.common import checks
from specdec.models.architecture import MAX_LAYERS, Architecture
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.families.mtp import MtpLayout
from specdec.models.families.qwen3_moe import Mlps, read_mixture
from specdec.models.layers.gated_delta import DeltaShape, GatedDelta
from specdec.models.layers.gating import FusedGateAttention
from specdec.models.layers.layer import Layer
from specdec.models.layers.rotary import rotary_axes
from specdec.models.vision.tower import Vision
from specdec.models.weights import Weights

_KINDS = ("linear_attention", "full_attention")


class Qwen35(Family):
    shardable = True
    _tower = "Qwen3_5VisionModel"
    _interleaved = False  # see `DeltaShape`

    def __init__(self, config: Any) -> None:
        text = getattr(config, "text_config", config)
        text.dtype = text.dtype or config.dtype
        bias, self._mlps = text.attention_bias, self._read_mlps(text)
        arch = Architecture.read(
            text, partial_rotary=True, qkv_bias=bias, output_bias=bias, qk_norm=True, norm_offset=1.0
        )
        self.arch = replace(arch, tied=arch.tied or config.tie_word_embeddings)
        self._delta = DeltaShape.read(text, self._interleaved)
        self._attends = [checks.choice("layer type", kind, _KINDS) == "full_attention" for kind in text.layer_types]
        if text is not config:
            axes = rotary_axes(arch, text.rope_parameters.get("mrope_section", [11, 11, 10]), interleaved=True)
            self.arch = replace(self.arch, rotary_axes=axes)
            config.vision_config.deepstack_visual_indexes = ()  # configs have the key, and this tower ignores it
            self.vision = Vision.read(config, arch, self._tower)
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
            layer=self._mtp_layer,
        )

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, Trunk(self._layer))
        weights.finish()
        return decoder

    def _read_mlps(self, text: Any) -> Mlps:
        return Mlps()

    def _layer(self, weights: Weights, prefix: str, arch: Architecture, at: int) -> Layer:
        mixer = (
            FusedGateAttention(weights, prefix, arch, None)
            if self._attends[at]
            else GatedDelta(weights, prefix, arch, self._delta)
        )
        return Layer(mixer, self._mlps.take(weights, prefix, arch, at in self._mlps.routed))

    def _mtp_layer(self, weights: Weights) -> Layer:
        """Where only some of the trunk's layers are routed, the tensors say whether this one is."""
        own, mlps = "mtp.layers.0", self._mlps
        routed = bool(mlps.routed) and not weights.has(f"{own}.mlp.down_proj.weight")
        return Layer(FusedGateAttention(weights, own, self.arch, None), mlps.take(weights, own, self.arch, routed))


class Qwen35Moe(Qwen35):
    _tower = "Qwen3_5MoeVisionModel"

    def _read_mlps(self, text: Any) -> Mlps:
        mixture = read_mixture(text, renormalise=True, shared=True)
        # No layer has this width. It is what a token uses, and a head that is trained for the model goes by it.
        text.intermediate_size = mixture.count * mixture.inner + mixture.shared_inner
        return Mlps(mixture, range(text.num_hidden_layers))


class Qwen3Next(Qwen35):
    _interleaved = True

    def _read_mlps(self, text: Any) -> Mlps:
        return Mlps.read(text, text.norm_topk_prob, shared=True)
