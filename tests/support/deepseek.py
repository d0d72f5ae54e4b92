"""Tiny DeepSeek-V3 and GLM-4.5 checkpoints with MTP layers, and a cache-free reference for their drafts."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from tests.support import eagle, models

ROUTED = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 1e-2,
}
LATENT = {"q_lora_rank": 20, "kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10}
CONFIGS = {
    "deepseek_v3": ROUTED | LATENT | {"num_key_value_heads": 4, "head_dim": 8},
    "glm4_moe": ROUTED | {"attention_bias": True, "use_qk_norm": True},
}
HEAD = "model.layers.2."


def make_deepseek(folder, family="deepseek_v3", own=False, **config):
    """Two layers and an MTP layer, to which `own` gives an embedding and an output head."""
    models.make_model(folder, family, **(CONFIGS[family] | config | {"num_hidden_layers": 3}))
    saved = load_file(Path(folder) / "model.safetensors")
    vocabulary, hidden = saved["lm_head.weight"].shape
    spread = saved["lm_head.weight"].std()
    tensors = {name: 0.2 * torch.randn_like(x) for name, x in saved.items() if name.endswith("correction_bias")}
    tensors |= {
        f"{HEAD}{name}.weight": 1 + 0.2 * torch.randn(hidden) for name in ("enorm", "hnorm", "shared_head.norm")
    }
    tensors[f"{HEAD}eh_proj.weight"] = spread * torch.randn(hidden, 2 * hidden)
    for name in ("embed_tokens", "shared_head.head") if own else ():
        tensors[f"{HEAD}{name}.weight"] = spread * torch.randn(vocabulary, hidden)
    path = Path(folder) / "config.json"  # `edit_config` would drop a null q_lora_rank
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}))
    return eagle.edit_tensors(folder, tensors)


def as_kimi(folder):
    """A DeepSeek-V3 checkpoint, with the config that Kimi K2 is published with."""
    code = {"AutoConfig": "configuration.DeepseekV3Config", "AutoModelForCausalLM": "modeling.DeepseekV3ForCausalLM"}
    for name in ("configuration.py", "modeling.py"):
        (Path(folder) / name).write_text("raise SystemExit('The code in a checkpoint was run.')")
    return eagle.edit_config(folder, model_type="kimi_k2", auto_map=code)


def make_kimi_k25(folder):
    """As transformers saves it, tower and all. Returns its model."""
    torch.manual_seed(0)
    text = models.BASE | CONFIGS["deepseek_v3"] | {"model_type": "deepseek_v3"}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "kimi_k25", text_config=text, vision_config=tower, projection_hidden_size=16, tie_word_embeddings=False
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def draft_reference(folder):
    """For `eagle.worst_error`. transformers runs the MTP layer as the only layer of a model, with no cache."""
    target, tensors = models.oracle(folder), load_file(Path(folder) / "model.safetensors")
    own = {name.removeprefix(HEAD): tensor for name, tensor in tensors.items() if name.startswith(HEAD)}
    table = own.get("embed_tokens.weight", tensors["model.embed_tokens.weight"])
    head = own.get("shared_head.head.weight", tensors["lm_head.weight"])
    config = copy.deepcopy(target.config)
    config.num_hidden_layers = 3
    trunk = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config).model.eval()
    trunk.layers, trunk.norm.weight.data = trunk.layers[2:], own["shared_head.norm.weight"]

    def normed(x, name):
        return torch.rms_norm(x, x.shape[1:], own[f"{name}.weight"], config.rms_norm_eps)

    @torch.no_grad()
    def reference(history, drafts):
        tokens, hidden = history[1:], target.model(torch.tensor([history[:-1]])).last_hidden_state[0]
        for token in drafts:
            x = torch.cat([normed(table[tokens], "enorm"), normed(hidden, "hnorm")], 1) @ own["eh_proj.weight"].T
            state = trunk(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
            tokens, hidden = [*tokens, token], torch.cat([hidden, state])
        return hidden[-len(drafts) :] @ head.T

    return reference
