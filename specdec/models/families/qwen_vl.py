"""Qwen2.5-VL, Qwen3-VL and its MoE: a Qwen2 or Qwen3 trunk with M-RoPE, behind a vision tower."""

import re
from dataclasses import replace
from typing import Any

from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from specdec.models.architecture import Architecture
from specdec.models.decoder import Decoder, Trunk
from specdec.models.families.base import Family
from specdec.models.families.llama import TRUNK
from specdec.models.families.qwen3_moe import Mlps
from specdec.models.layers.rotary import rotary_axes
from specdec.models.vision.tower import Vision
from specdec.models.weights import Weights


class _QwenVl(Family):
    shardable = True
    _trunk = TRUNK

    def _read(self, config: Any, section: list[int], interleaved: bool, **traits: Any) -> None:
        text = config.text_config
        text.tie_word_embeddings = config.tie_word_embeddings or getattr(text, "tie_word_embeddings", False)
        text.dtype = config.dtype or text.dtype
        arch = Architecture.read(text, **traits)
        section = text.rope_parameters.get("mrope_section", section)
        self.arch = replace(arch, rotary_axes=rotary_axes(arch, section, interleaved))

    def build(self, weights: Weights) -> Decoder:
        decoder = Decoder(weights, self.arch, self._trunk)
        weights.finish()
        return decoder


class Qwen25Vl(_QwenVl):
    def __init__(self, config: Any) -> None:
        self._read(config, [16, 24, 24], interleaved=False, sliding="by_type", qkv_bias=True)
        colours = OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
        self.vision = Vision.read(config, self.arch, "Qwen2_5_VisionTransformerPretrainedModel", colours)


class Qwen3Vl(_QwenVl):
    _tower = "Qwen3VLVisionModel"

    def __init__(self, config: Any) -> None:
        bias = config.text_config.attention_bias
        self._read(config, [24, 20, 20], interleaved=True, qkv_bias=bias, output_bias=bias, qk_norm=True)
        self.vision = Vision.read(config, self.arch, self._tower)


class Qwen3VlMoe(Qwen3Vl):
    _tower = "Qwen3VLMoeVisionModel"

    def __init__(self, config: Any) -> None:
        config.text_config.tie_word_embeddings = False  # its default is true, and only the outer config's counts
        super().__init__(config)
        self._trunk = Trunk(Mlps.read(config.text_config, renormalise=True).attention_layer)

    def renamed(self, name: str) -> str:
        """ModelOpt puts an expert's number after its matrix's name."""
        return re.sub(r"(?<=\.experts\.)(\w+_proj)\.(\d+)", r"\2.\1", name)
