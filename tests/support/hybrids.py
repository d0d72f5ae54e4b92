"""Tiny configs of the families with recurrent layers or routed experts, for `models.make_model`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import models
from tests.support.engine import greedy, use_script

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
SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 20,
}
MIXTURES = {
    "qwen3_5_moe_text": QWEN35 | SHARED,
    "qwen3_next": QWEN35
    | SHARED
    | {
        "mlp_only_layers": [2],
        "norm_topk_prob": False,
        "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 6},
}


def make_hybrid(folder, family, **config):
    """Its states last for dozens of tokens, so that a wrong one shows. Those of transformers' own draw do not."""
    path = models.make_model(folder, family, **((CONFIGS | MIXTURES)[family] | config)) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.randn_like(tensor) - 3)
    save_file(tensors, path, {"format": "pt"})
    return folder


def plain_then_drafted(make_llm, monkeypatch, folder, prompts):
    """Three prompts' outputs from an eager engine, then in chunks and padded graphs, with drafts right in part."""
    params = [greedy(count, logprobs=3) for count in (9, 5, 7)]
    plain = make_llm(folder, sanitize=False, graph_config={"mode": "none"}).generate(prompts, params)
    use_script(monkeypatch, plain, 2, lambda request, length: (2, (request + length) % 3))
    graphs = {"mode": "full_decode_only", "capture_sizes": [12]}
    llm = make_llm(folder, max_num_seqs=4, max_num_batched_tokens=12, max_model_len=32, graph_config=graphs)
    drafted, stats = llm.generate(prompts, params), llm.stats()
    assert stats["eager_decode_steps"] == 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    return plain + drafted


@torch.no_grad()
def assert_exact(model, outputs):
    """Greedy tokens and logprobs are those of transformers' cache-free forward."""
    for output in outputs:
        prompt, sample = output.prompt_token_ids, output.outputs[0]
        expected = model(torch.tensor([prompt + sample.token_ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        assert sample.token_ids == expected.argmax(-1).tolist()
        for row, entries in zip(expected.log_softmax(-1), sample.logprobs, strict=True):
            assert [entry.logprob for entry in entries.values()] == pytest.approx(row[list(entries)].tolist(), abs=5e-4)
