"""The native families, by the `model_type` in a checkpoint's config."""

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
