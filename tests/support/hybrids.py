"""Tiny configs of the families with recurrent layers or routed experts, for `models.make_model`."""

import torch
from safetensors.torch import load_file, save_file

from tests.support import models

JAMBA = {
    "num_hidden_layers": 3,
    "attn_layer_period": 3,
    "attn_layer_offset": 1,
    "expert_layer_period": 3,
    "expert_layer_offset": 2,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "mamba_d_state": 4,
    "mamba_dt_rank": 6,
    "pad_token_id": None,
}
QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
CONFIGS = {"jamba": JAMBA, "qwen3_5_text": QWEN35, "qwen3_moe": QWEN3_MOE}


def make_hybrid(folder, family, **config):
    """Its states last for dozens of tokens, so that a wrong one shows. Those of transformers' own draw do not."""
    path = models.make_model(folder, family, **(CONFIGS[family] | config)) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.randn_like(tensor) - 3)
    save_file(tensors, path, {"format": "pt"})
    return folder
