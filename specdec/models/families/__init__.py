"""The supported families, by the `model_type` in a checkpoint's config."""

from typing import Any

import transformers

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import MAX_LAYERS
from specdec.models.families.base import Family
from specdec.models.families.deepseek import DeepseekV3, Glm4Moe
from specdec.models.families.jamba import Jamba
from specdec.models.families.llama import Llama
from specdec.models.families.qwen3_5 import Qwen35
from specdec.models.families.qwen3_moe import Qwen3Moe
from specdec.models.families.qwen_vl import Qwen3Vl, Qwen25Vl

# model_type -> the class that `architectures` names, and its reader
FAMILIES: dict[str, tuple[str, type[Family]]] = {
    "llama": ("LlamaForCausalLM", Llama),
    "mistral": ("MistralForCausalLM", Llama),
    "qwen2": ("Qwen2ForCausalLM", Llama),
    "qwen3": ("Qwen3ForCausalLM", Llama),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", Qwen25Vl),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", Qwen3Vl),
    "qwen3_moe": ("Qwen3MoeForCausalLM", Qwen3Moe),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", Qwen35),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", Qwen35),
    "jamba": ("JambaForCausalLM", Jamba),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DeepseekV3),
    "glm4_moe": ("Glm4MoeForCausalLM", Glm4Moe),
}


def read_family(name: str, raw: dict[str, Any]) -> Family:
    """`raw` is a config.json in any of the spellings that transformers reads. `name` is for messages."""
    kind, classes = raw.get("model_type"), raw.get("architectures")
    if not isinstance(kind, str) or kind not in FAMILIES or (classes and classes != [FAMILIES[kind][0]]):
        raise SpecdecError(
            f"{name} has an unsupported architecture: {classes or kind!r:.200} (model_type {kind!r:.60}). "
            f"Supported: {', '.join(title for title, _ in FAMILIES.values())}."
        )
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise SpecdecError(f"{name} uses unsupported quantization ({method!r:.60}). Use an unquantized checkpoint.")
    try:
        for section in (raw, raw.get("text_config") or {}):
            checks.integer("num_hidden_layers", section.get("num_hidden_layers", 1), 1, MAX_LAYERS)
        return FAMILIES[kind][1](transformers.AutoConfig.for_model(**raw))
    except Exception as error:  # transformers raises many types for a bad config
        raise SpecdecError(f"The config of {name} cannot be used: {' '.join(str(error).split())}") from error
