"""The native families, by the `model_type` in a checkpoint's config."""

from specdec.models.families.base import Family
from specdec.models.families.deepseek import DeepseekV3, Glm4Moe, KimiK2, KimiK25
from specdec.models.families.gemma import Gemma3, Gemma4
from specdec.models.families.gpt_oss import GptOss
from specdec.models.families.jamba import Jamba
from specdec.models.families.llama import Llama
from specdec.models.families.mixtral import Mixtral
from specdec.models.families.nemotron_h import NemotronH
from specdec.models.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from specdec.models.families.qwen3_moe import Qwen3Moe
from specdec.models.families.qwen_vl import Qwen3Vl, Qwen3VlMoe, Qwen25Vl

# model_type -> the class that `architectures` names, and its reader
FAMILIES: dict[str, tuple[str, type[Family]]] = {
    "llama": ("LlamaForCausalLM", Llama),
    "mistral": ("MistralForCausalLM", Llama),
    "mixtral": ("MixtralForCausalLM", Mixtral),
    "qwen2": ("Qwen2ForCausalLM", Llama),
    "qwen3": ("Qwen3ForCausalLM", Llama),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", Qwen25Vl),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", Qwen3Vl),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", Qwen3VlMoe),
    "qwen3_moe": ("Qwen3MoeForCausalLM", Qwen3Moe),
    "qwen3_next": ("Qwen3NextForCausalLM", Qwen3Next),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", Qwen35),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", Qwen35),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", Qwen35Moe),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", Qwen35Moe),
    "jamba": ("JambaForCausalLM", Jamba),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DeepseekV3),
    "kimi_k2": ("DeepseekV3ForCausalLM", KimiK2),
    "kimi_k25": ("KimiK25ForConditionalGeneration", KimiK25),
    "glm4_moe": ("Glm4MoeForCausalLM", Glm4Moe),
    "gemma3": ("Gemma3ForConditionalGeneration", Gemma3),
    "gemma3_text": ("Gemma3ForCausalLM", Gemma3),
    "gemma4": ("Gemma4ForConditionalGeneration", Gemma4),
    "gemma4_text": ("Gemma4ForCausalLM", Gemma4),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", Gemma4),
    "gemma4_unified_text": ("Gemma4UnifiedForCausalLM", Gemma4),
    "gpt_oss": ("GptOssForCausalLM", GptOss),
    "nemotron_h": ("NemotronHForCausalLM", NemotronH),
}
