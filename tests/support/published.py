"""Tiny DeepSeek-V3 and Qwen3.5 checkpoints with MTP heads, at their published head sizes and a real vocabulary."""

import torch
from safetensors.torch import load_file

from tests.support import deepseek, eagle, hybrids, models
from tests.support.mtp import MtpHead

VOCABULARY = 151_936
LEADERS = [7, 70_001, VOCABULARY - 1]  # the likeliest tokens by far, so that a random head is often right
SHAPE = {"initializer_range": 0.1, "max_position_embeddings": 256}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "head_dim": 64}
# Rounding would otherwise swap an expert now and then, and move a logit by any amount.
EVERY_EXPERT = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
QWEN35 = {
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}


def make_deepseek(folder, vocabulary=VOCABULARY, heads=4):
    """Returns the reference for its draft logits."""
    counts = {"num_attention_heads": heads, "num_key_value_heads": heads}
    deepseek.make_deepseek(folder, vocab_size=vocabulary, **SHAPE | LATENT | EVERY_EXPERT | counts)
    return deepseek.draft_reference(_with_leaders(folder))


def make_qwen35(folder, vocabulary=VOCABULARY):
    """Returns the reference for its draft logits."""
    hybrids.make_hybrid(folder, "qwen3_5_text", vocab_size=vocabulary, **SHAPE | QWEN35)
    target, head = models.oracle(_with_leaders(folder)), MtpHead(folder)
    head.save_in(folder)
    return head.of_text(target)


def _with_leaders(folder):
    weight = load_file(folder / "model.safetensors")["lm_head.weight"]
    leaders = [token % len(weight) for token in LEADERS]
    scaled = weight / 20
    scaled[leaders] = 3 * (weight[leaders] - weight[leaders].mean(0))  # They sum to zero, so one is positive.
    return eagle.edit_tensors(folder, {"lm_head.weight": scaled.to(torch.float32)})
