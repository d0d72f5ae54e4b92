"""The models in docs/models.md, each with a tiny checkpoint. Run this module to print that page's tables."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers

from tests.support import deepseek, hybrids, models, nemotron, vision, windowed


class Native(NamedTuple):
    title: str
    makers: dict[str, Callable]  # by model_type: each saves a checkpoint in a folder
    images: bool = False  # with the first model_type
    mtp: bool = False
    recurrent: bool = False


def _each(make, *kinds):
    return {kind: partial(make, family=kind) for kind in kinds}


def _windowed(name, kind, **changes):
    """Without its tower and with."""
    make = partial(windowed.make_windowed, name=name, model_type=f"{kind}_text", **changes)
    return {kind: partial(make, tower=True), f"{kind}_text": make}


def _qwen3_5(kind):
    return _each(vision.make_vision, kind) | _each(hybrids.make_hybrid, f"{kind}_text")


NATIVE = [
    Native("Llama, Mistral, Qwen2, Qwen3", _each(models.make_model, "llama", "mistral", "qwen2", "qwen3")),
    Native("Mixtral, Qwen3-MoE", _each(hybrids.make_hybrid, "mixtral", "qwen3_moe")),
    Native(
        "Qwen2.5-VL, Qwen3-VL, Qwen3-VL-MoE", _each(vision.make_vision, "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), True
    ),
    Native("Qwen3.5", _qwen3_5("qwen3_5"), images=True, mtp=True, recurrent=True),
    Native("Qwen3.5-MoE", _qwen3_5("qwen3_5_moe"), images=True, mtp=True, recurrent=True),
    Native("Qwen3-Next", _each(hybrids.make_hybrid, "qwen3_next"), mtp=True, recurrent=True),
    Native("DeepSeek-V3 and R1, GLM-4.5", _each(deepseek.make_deepseek, "deepseek_v3", "glm4_moe"), mtp=True),
    Native("Kimi K2, K2.5", {"kimi_k2": deepseek.make_deepseek, "kimi_k25": deepseek.make_kimi_k25}, mtp=True),
    Native("gpt-oss", {"gpt_oss": partial(windowed.make_windowed, name="gpt-oss")}),
    Native("Gemma 3", _windowed("gemma3", "gemma3")),
    Native("Gemma 4", _windowed("gemma4-moe", "gemma4") | _windowed("gemma4", "gemma4_unified")),
    Native("Nemotron-H, Nemotron 3", {"nemotron_h": nemotron.make_nemotron}, mtp=True, recurrent=True),
    Native("Jamba", _each(hybrids.make_hybrid, "jamba"), recurrent=True),
]

_WINDOW = {"sliding_window": 6}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WHOLE_HEADS = {"head_dim": None, "hidden_size": 64}  # these divide the hidden size among their heads
_LATENT = deepseek.LATENT | {"num_key_value_heads": 4, "head_dim": None}
_FACTORS = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
_LONGROPE = {"hidden_size": 64, "rope_parameters": _FACTORS, "original_max_position_embeddings": 64}
_PER_LAYER = {"vocab_size_per_layer_input": models.VOCABULARY, "hidden_size_per_layer_input": 8}
_SHARED_KV = _WINDOW | _PER_LAYER | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED_KV |= {"layer_types": _MIXED["layer_types"] * 2}

# model_type -> its title, and its config's changes from `models.BASE`, where None removes a key
GENERAL = {
    "cohere2": ("Command A", _MIXED | _WHOLE_HEADS),
    "deepseek_v2": ("DeepSeek-V2", _LATENT | _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    "ernie4_5_moe": ("ERNIE 4.5", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}),
    "exaone4": ("EXAONE 4", _MIXED),
    "gemma2": ("Gemma 2", _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}),
    "gemma3n_text": ("Gemma 3n", _SHARED_KV | {"laurel_rank": 4, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]}),
    "gemma4_text": ("Gemma 4 E2B, E4B", _SHARED_KV | {"global_head_dim": 32}),
    "glm4": ("GLM-4", {}),
    "gpt2": ("GPT-2", _WHOLE_HEADS | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("GPT-NeoX, Pythia", _WHOLE_HEADS),
    "granitemoe": ("Granite MoE", {"num_local_experts": 4, "logits_scaling": 3.0, "residual_multiplier": 0.5}),
    "llama4_text": ("Llama 4", {"num_local_experts": 4, "intermediate_size_mlp": 40, "no_rope_layers": [1, 0]}),
    "mimo_v2_flash": ("MiMo-V2-Flash", _MIXED | _EXPERTS | {"n_routed_experts": 4, "head_dim": 24, "v_head_dim": 16}),
    "minimax_m2": ("MiniMax-M2", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "olmo3": ("OLMo 3", _MIXED),
    "olmoe": ("OLMoE", _WHOLE_HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 1.0}),
    "opt": ("OPT", _WHOLE_HEADS | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "phi": ("Phi-2", _WHOLE_HEADS),
    "phi3": ("Phi-3, Phi-4", _WINDOW | _LONGROPE),
    "qwen2_moe": ("Qwen2-MoE", _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24}),
    "smollm3": ("SmolLM3", {"no_rope_layers": [1, 0]}),
    "starcoder2": ("StarCoder2", _WINDOW),
}


def make_general(folder, kind, **changes):
    """Any model_type, with its config from `GENERAL` if it is there. Every norm, bias and sink is random."""
    given = models.BASE | GENERAL.get(kind, ("", {}))[1] | changes
    config = {key: value for key, value in given.items() if value is not None or key.endswith("token_id")}
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(kind, pad_token_id=None, **config)
    model = transformers.AutoModelForCausalLM.from_config(settings)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and (tensor.ndim == 1 or not tensor.any()):  # a router of zeros would only tie
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return folder


def native_table():
    lines = ["| Model | `model_type` | Images | MTP | Trees |", "|---|---|---|---|---|"]
    for row in NATIVE:
        marks = ("yes" if has else "no" for has in (row.images, row.mtp, not row.recurrent))
        lines.append(f"| {row.title} | {', '.join(f'`{kind}`' for kind in row.makers)} | {' | '.join(marks)} |")
    return "\n".join(lines)


def general_table():
    cells = [f"{title} | `{kind}`" for kind, (title, _) in GENERAL.items()]
    half = -(-len(cells) // 2)
    rows = (f"| {left} | {right} |" for left, right in zip(cells[:half], [*cells[half:], "|"], strict=False))
    return "\n".join(["| Model | `model_type` | Model | `model_type` |", "|---|---|---|---|", *rows])


if __name__ == "__main__":
    print(native_table(), general_table(), sep="\n\n")
