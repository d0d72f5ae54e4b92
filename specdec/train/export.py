"""A head in the speculators format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.models.source import ModelSource
from specdec.train.distil import DRAFT_STEPS
from specdec.train.folder import CONFIG, WEIGHTS, Folder
from specdec.train.head import HeadShape

_PREFIXES = {
    **dict.fromkeys(("embed_tokens", "fc", "norm", "lm_head"), ""),
    **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), "layers.0."),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "layers.0.self_attn."),
    **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "layers.0.mlp."),
}


def export(folder: Folder, shape: HeadShape, weights: Mapping[str, Tensor], ids: Tensor, target: ModelSource) -> None:
    """`ids` are the target's tokens for the rows of `lm_head`."""
    tensors = {f"{_PREFIXES[name]}{name}.weight": weight for name, weight in weights.items()}
    if len(ids) < target.arch.vocabulary:
        tensors["d2t"] = ids.cpu() - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(target.arch.vocabulary), ids.cpu())
    folder.write_tensors(WEIGHTS, tensors)
    folder.write_json(CONFIG, _config(shape, target, weights["fc"].dtype))


def _config(shape: HeadShape, target: ModelSource, dtype: torch.dtype) -> dict[str, Any]:
    checkpoint = target.checkpoint
    name = checkpoint.name if checkpoint.commit else str(Path(checkpoint.name).expanduser().resolve())
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DRAFT_STEPS}],
            "verifier": {
                "name_or_path": name,
                "architectures": checkpoint.config.get("architectures") or [],
            },
        },
        "dtype": str(dtype).removeprefix("torch."),
        "draft_vocab_size": shape.draft_vocabulary,
        "eagle_aux_hidden_state_layer_ids": list(shape.taps),
        "norm_before_residual": True,
        "tie_word_embeddings": False,
        "transformer_layer_config": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": shape.hidden,
            "intermediate_size": shape.intermediate,
            "hidden_act": "silu",
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.heads,
            "head_dim": shape.head_size,
            "rms_norm_eps": shape.eps,
            "vocab_size": target.arch.vocabulary,
            "max_position_embeddings": target.arch.max_positions,
            "rope_theta": shape.rope_theta,  # for transformers 4
            "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
            "tie_word_embeddings": False,
        },
    }
