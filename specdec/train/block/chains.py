"""A block drafter's forward pass.

The engine runs a block's rows together. Ours are causal, so training can run them in turn instead, and spends nothing
on the rows after a wrong draft.
"""

import torch
from torch import Tensor

from specdec.train.batch import Batch
from specdec.train.chains import Chains, Entry, Weights
from specdec.train.shapes import Shape


class BlockChains(Chains):
    """A block's first row holds the target's last token, and the others the mask. Each drafts the token after it."""

    def __init__(self, shape: Shape, weights: Weights, batch: Batch, rows: Tensor) -> None:
        super().__init__(shape, weights, batch, rows)
        context = self._norm("hidden_norm", self._linear("fc", batch.states[:, :-1].flatten(1)))
        for layer in range(shape.layers):
            self._add_context(self._entry(f"layers.{layer}.self_attn.", context, batch.position))
        self._output = self._layers(weights["embed_tokens"][self.sources])

    def logits(self) -> Tensor:
        logits = self._linear("lm_head", self._output)
        return logits + self._linear("markov_head.markov_w2", self._previous) if self._shape.markov_rank else logits

    def confidence(self) -> Tensor | None:
        if not self._shape.markov_rank:
            return None
        return self._linear("confidence_head.proj", torch.cat([self._output, self._previous], 1))[:, 0]

    @property
    def _previous(self) -> Tensor:
        return self._weights["markov_head.markov_w1"][self.sources].float()

    def _next_step(self, kept: Tensor) -> None:
        self._output = self._layers(self._weights["mask"][None])  # one row stands for all, until attention

    def _layers(self, embedded: Tensor) -> Tensor:
        stream, positions = embedded.float(), self._position + self.step + 1
        for layer in range(self._shape.layers):
            name, attention = f"layers.{layer}.", f"layers.{layer}.self_attn."
            x = self._norm(f"{name}input_layernorm", stream)
            self._own[layer].append(self._entry(attention, x, positions))
            queries = self._rotated(self._norm(f"{attention}q_norm", self._heads(f"{attention}q_proj", x)), positions)
            stream = stream + self._linear(f"{attention}o_proj", self._attention(layer, queries))
            stream = stream + self._mlp(f"{name}mlp.", self._norm(f"{name}post_attention_layernorm", stream))
        return self._norm("norm", stream)

    def _entry(self, attention: str, x: Tensor, positions: Tensor) -> Entry:
        keys = self._rotated(self._norm(f"{attention}k_norm", self._heads(f"{attention}k_proj", x)), positions)
        return keys, self._heads(f"{attention}v_proj", x).expand_as(keys)
