"""A head in the speculators format."""

from pathlib import Path
from typing import Any

import torch

from specdec.models.source import ModelSource
from specdec.train.chains import Weights
from specdec.train.folder import CONFIG, WEIGHTS, Folder
from specdec.train.student import Student


def export(folder: Folder, student: Student, weights: Weights, target: ModelSource) -> None:
    """`weights` are the student's `whole_weights`, in the type to store."""
    tensors = {stored: weight for name, weight in weights.items() if (stored := student.stored_name(name))}
    ids = student.fixed["vocabulary"].cpu()
    if len(ids) < target.arch.vocabulary:
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(target.arch.vocabulary), ids)
    folder.write_tensors(WEIGHTS, tensors)
    folder.write_json(CONFIG, _config(student, target, weights["fc"].dtype))


def _config(student: Student, target: ModelSource, dtype: torch.dtype) -> dict[str, Any]:
    checkpoint, shape = target.checkpoint, student.shape
    name = checkpoint.name if checkpoint.commit else str(Path(checkpoint.name).expanduser().resolve())
    layer = {
        "num_hidden_layers": shape.layers,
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
    }
    return {
        "speculators_model_type": student.method,
        "speculators_config": {
            "algorithm": student.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": shape.drafts}],
            "verifier": {
                "name_or_path": name,
                "architectures": checkpoint.config.get("architectures") or [],
            },
        },
        "dtype": str(dtype).removeprefix("torch."),
        "draft_vocab_size": shape.draft_vocabulary,
        "tie_word_embeddings": False,
    } | student.config(layer)
