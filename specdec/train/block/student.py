"""A block drafter's parameters, and how speculators spells them."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.train.block.chains import BlockChains
from specdec.train.block.initial import solve_head
from specdec.train.block.markov import solve_markov
from specdec.train.chains import Weights
from specdec.train.regression import on_raw_taps, unit
from specdec.train.shapes import Shape, block_shape
from specdec.train.student import Batches, Student, TargetTables

_READERS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")  # of the stream
_WRITERS = ("o_proj", "down_proj", "o_proj.bias")
_STREAM_NORMS = ("hidden_norm", "input_layernorm", "post_attention_layernorm")


class DFlash(Student):
    """The stream starts as the target's raw embedding, so it is trained along that embedding's principal `axes`, where
    whitening is a scale for each channel: `read` on the way out of the stream, and `write` on the way in. The stream's
    norms have one gain for all channels, which lets `whole_weights` turn it back.
    """

    method = "dflash"
    chains = BlockChains

    @staticmethod
    def shape_for(target: Architecture, tokens: int) -> Shape:
        return block_shape(target, tokens, markov=False)

    @classmethod
    def initial(cls, shape: Shape, tables: TargetTables, counts: Tensor, batches: Batches) -> Self:
        return cls(shape, tables, *solve_head(shape, tables, counts, batches()))

    def weights(self, tokens: Tensor, outputs: Tensor) -> Weights:
        embedded = self.tables.embedding[torch.cat([tokens, self.fixed["mask"]])].float() @ self.fixed["axes"]
        weights = self._backbone() | {"embed_tokens": embedded[:-1], "mask": embedded[-1]}
        return weights | {"lm_head": self.output_rows[outputs], "norm": self.parameters["norm"] * self.fixed["read"]}

    def whole_weights(self) -> Weights:
        gains, axes = self.parameters["norm"] * self.fixed["read"], self.fixed["axes"]
        weights = self._backbone() | {"lm_head": self.output_rows * gains, "norm": torch.ones_like(gains)}
        for name, weight in weights.items():
            if name.endswith(_READERS):
                weights[name] = weight @ axes.T
            elif name.endswith((*_WRITERS, "fc")):
                weights[name] = axes @ weight
        return weights | {"embed_tokens": self.tables.embedding, "mask": self.tables.embedding[self.fixed["mask"]][0]}

    def stored_name(self, name: str) -> str | None:
        if name in ("embed_tokens", "mask"):  # every reader takes the target's
            return None
        return name if name.endswith(".bias") else f"{name}.weight"

    def config(self, layer: dict[str, Any]) -> dict[str, Any]:
        # In this format only a sliding layer is causal within the block. A window this long hides nothing.
        causal = {
            "layer_types": ["sliding_attention"] * self.shape.layers,
            "use_sliding_window": True,
            "sliding_window": min(layer["max_position_embeddings"] + self.shape.drafts, 2**31 - 1),
        }
        return {
            "architectures": ["DFlashDraftModel"],
            "aux_hidden_state_layer_ids": list(self.shape.taps),
            "block_size": self.shape.drafts,
            "mask_token_id": int(self.fixed["mask"]),
            "sample_from_anchor": True,
            "sliding_window_non_causal": False,
            "transformer_layer_config": {"model_type": "qwen3", "attention_bias": True} | layer | causal,
        }

    def _backbone(self) -> dict[str, Tensor]:
        """`fc` and the layers, along `axes`."""
        read, write, weights = self.fixed["read"], self.fixed["write"], {}
        for name, parameter in self.parameters.items():
            if name.endswith(_READERS):
                weights[name] = parameter * read
            elif name.endswith(_WRITERS):
                weights[name] = parameter * (write[:, None] if parameter.ndim == 2 else write)
            elif name.endswith(_STREAM_NORMS):
                weights[name] = parameter.repeat(self.shape.hidden)
            elif name.startswith("layers."):
                weights[name] = parameter
        return weights | {"fc": on_raw_taps(self.parameters["fc"] * write[:, None], self.fixed["taps"])}


class DSpark(DFlash):
    """Adds a bias from the previous token, and a confidence.

    Minutes of text hold most tokens a few times or never. So the bias's two tables are linear maps of the embedding and
    the output rows, `markov_in` and `markov_out`, and `markov_table` corrects the first for tokens that it can draft.
    """

    method = "dspark"

    @staticmethod
    def shape_for(target: Architecture, tokens: int) -> Shape:
        return block_shape(target, tokens, markov=True)

    @classmethod
    def initial(cls, shape: Shape, tables: TargetTables, counts: Tensor, batches: Batches) -> Self:
        plain = DFlash.initial(shape, tables, counts, batches)
        return cls(shape, tables, plain.parameters | solve_markov(plain, batches()), plain.fixed)

    def weights(self, tokens: Tensor, outputs: Tensor) -> Weights:
        return {**super().weights(tokens, outputs), **self._heads(tokens, self.output_rows[outputs], None)}

    def whole_weights(self) -> Weights:
        tokens = torch.arange(len(self.tables.embedding), device=self.output_rows.device)
        return {**super().whole_weights(), **self._heads(tokens, self.output_rows, self.fixed["axes"])}

    def config(self, layer: dict[str, Any]) -> dict[str, Any]:
        return super().config(layer) | {
            "architectures": ["DSparkDraftModel"],
            "markov_rank": self.shape.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }

    def _heads(self, tokens: Tensor, rows: Tensor, axes: Tensor | None) -> dict[str, Tensor]:
        """With `axes`, for a stream that has been turned back."""
        own, fixed = self.parameters, self.fixed
        coding = fixed["axes"] @ (own["markov_in"] * fixed["read"]).T
        codes = torch.cat([unit(self.tables.embedding[part], self.shape) @ coding for part in tokens.split(2**14)])
        places = self._places[tokens]
        corrections = own["markov_table"][places.clamp(min=0)] * (places >= 0)[:, None]
        of_stream, of_previous = own["confidence"].split([self.shape.hidden, self.shape.markov_rank], 1)
        if axes is not None:
            of_stream = (of_stream * own["norm"] * fixed["read"]) @ axes.T
        return {
            "markov_head.markov_w1": codes + corrections,
            "markov_head.markov_w2": rows @ own["markov_out"],
            "confidence_head.proj": torch.cat([of_stream, of_previous], 1),
            "confidence_head.proj.bias": own["confidence.bias"],
        }

    @cached_property
    def _places(self) -> Tensor:
        """Each target token's place in the draft vocabulary, or -1."""
        ids = self.fixed["vocabulary"]
        places = torch.full((len(self.tables.embedding),), -1, device=ids.device)
        return places.index_put_((ids,), torch.arange(len(ids), device=ids.device))
