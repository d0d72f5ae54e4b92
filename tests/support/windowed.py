"""Tiny random checkpoints of gpt-oss, Gemma 3 and Gemma 4, whose layers mix windows with full attention."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import BASE

WINDOW = 6
SLIDING, FULL = "sliding_attention", "full_attention"
_COMMON = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "sliding_window": WINDOW}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "truncate": False}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
CONFIGS = {
    "gpt-oss": {
        "model_type": "gpt_oss",
        "layer_types": [SLIDING, FULL, SLIDING],
        "intermediate_size": 96,  # three groups of MXFP4, which two ranks share unevenly
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": _YARN | {"rope_theta": 150_000.0},
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 10,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        },
    },
    "gemma4": _GEMMA4 | {"attention_bias": True},
    "gemma4-moe": _GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWERS = {
    "gemma3": _TOWER | {"image_size": 28, "patch_size": 14},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16},
}


def config_of(name, **changes):
    """A config.json. `name` is a key of `CONFIGS`."""
    return json.loads(json.dumps(BASE | _COMMON | CONFIGS[name] | changes))


def make_windowed(folder, name, tower=False, **changes):
    """Every norm, bias, sink and scalar is random. With `tower`, a Gemma is saved as a vision model."""
    config = config_of(name, **changes)
    if tower:
        kind = config["model_type"].removesuffix("_text")
        config = {"model_type": kind, "text_config": config, "vision_config": _TOWERS[kind]}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    for key, tensor in model.state_dict().items():
        if key.endswith("gate_up_proj_bias"):  # large, so that both limits are reached
            tensor += 4 * torch.randn_like(tensor)
        elif tensor.ndim == 1 or key.endswith("_bias"):
            tensor += (1 if key.endswith("sinks") else 0.2) * torch.randn_like(tensor)
        if name != "gpt-oss" and key.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            tensor += 2  # louder than the embedding, or the tied head would only echo its token
    model.save_pretrained(folder)
    return folder


def oracle(folder, dtype=torch.float32):
    """Not every other attention of transformers' knows of sinks."""
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def make_mxfp4(source, folder):
    """The gpt-oss in `source` with random MXFP4 experts, and a copy that holds what transformers expands them to."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, config = (
        load_file(Path(source) / "model.safetensors"),
        json.loads((Path(source) / "config.json").read_text()),
    )
    packed, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        groups = experts, outputs, inputs // 32
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator).byte()
        scales = packed[f"{name}_scales"] = torch.randint(121, 125, groups, generator=generator).byte()
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    folders = Path(folder) / "packed", Path(folder) / "expanded"
    for own, tensors, more in zip(folders, (packed, plain), ({"quantization_config": settings}, {}), strict=True):
        own.mkdir(parents=True)
        save_file(tensors, own / "model.safetensors")
        (own / "config.json").write_text(json.dumps(config | more))
    return folders
