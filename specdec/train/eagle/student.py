"""An EAGLE-3 head's parameters, and how speculators spells them."""

from typing import Any, Self

import torch
from torch import Tensor

from specdec.train.chains import Weights
from specdec.train.eagle.chains import EagleChains
from specdec.train.eagle.initial import solve_head
from specdec.train.regression import on_raw_taps
from specdec.train.shapes import Shape, eagle_shape
from specdec.train.student import Batches, Student, TargetTables

_PREFIXES = {
    **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), "layers.0."),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "layers.0.self_attn."),
    **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "layers.0.mlp."),
}


class Eagle3(Student):
    """`fixed` also has `embedding` (hidden, hidden), which whitens a normed embedding from the right."""

    method = "eagle3"
    chains = EagleChains
    shape_for = staticmethod(eagle_shape)

    @classmethod
    def initial(cls, shape: Shape, tables: TargetTables, counts: Tensor, batches: Batches) -> Self:
        return cls(shape, tables, *solve_head(shape, tables, counts, batches()))

    def weights(self, tokens: Tensor, outputs: Tensor) -> Weights:
        return self._layer() | {"embed_tokens": self.tables.embedding[tokens], "lm_head": self.output_rows[outputs]}

    def whole_weights(self) -> Weights:
        return self._layer() | {"embed_tokens": self.tables.embedding, "lm_head": self.output_rows}

    def stored_name(self, name: str) -> str:
        """The embedding is the target's, but speculators leaves it random if the file lacks it."""
        return f"{_PREFIXES.get(name, '')}{name}.weight"

    def config(self, layer: dict[str, Any]) -> dict[str, Any]:
        return {
            "architectures": ["Eagle3DraftModel"],
            "eagle_aux_hidden_state_layer_ids": list(self.shape.taps),
            "fc_norm": self.shape.tap_norms,
            "norm_before_residual": True,
            "transformer_layer_config": {"model_type": "llama"} | layer,
        }

    def _layer(self) -> dict[str, Tensor]:
        weights = self.parameters | {"fc": on_raw_taps(self.parameters["fc"], self.fixed["taps"])}
        for name in ("q_proj", "k_proj", "v_proj"):
            embedded, stream = weights[name].chunk(2, 1)
            weights[name] = torch.cat([(embedded @ self.fixed["embedding"].T).float(), stream], 1)
        plain = ["input_layernorm", *(f"fc_norm.{at}" for at in range(len(self.shape.taps)) if self.shape.tap_norms)]
        return weights | {name: torch.ones_like(weights["norm"]) for name in plain}
