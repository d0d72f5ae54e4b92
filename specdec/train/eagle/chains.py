"""An EAGLE-3 head's forward pass."""

import torch
from torch import Tensor

from specdec.train.batch import Batch
from specdec.train.chains import Chains, Entry, Weights
from specdec.train.shapes import Shape


class EagleChains(Chains):
    """A step reads the token before it, and the target's states or else the stream of the step before."""

    def __init__(self, shape: Shape, weights: Weights, batch: Batch, rows: Tensor) -> None:
        super().__init__(shape, weights, batch, rows)
        taps = batch.states[:, :-1]
        if shape.tap_norms:
            taps = torch.stack([self._norm(f"fc_norm.{at}", tap) for at, tap in enumerate(taps.unbind(1))], 1)
        x = self._inputs(weights["embed_tokens"].roll(-1, 0), self._linear("fc", taps.flatten(1)))
        self._add_context(self._entry(x, batch.position))
        self._stream = self._layer(x[rows])

    def logits(self) -> Tensor:
        return self._linear("lm_head", self._norm("norm", self._stream))

    def _next_step(self, kept: Tensor) -> None:
        x = self._inputs(self._weights["embed_tokens"][self.sources], self._stream[kept])
        self._own[0].append(self._entry(x, self._position + self.step))
        self._stream = self._layer(x)

    def _inputs(self, embedded: Tensor, stream: Tensor) -> Tensor:
        return torch.cat([self._norm("input_layernorm", embedded), self._norm("hidden_norm", stream)], 1)

    def _entry(self, x: Tensor, positions: Tensor) -> Entry:
        return self._rotated(self._heads("k_proj", x), positions), self._heads("v_proj", x)

    def _layer(self, x: Tensor) -> Tensor:
        queries = self._rotated(self._heads("q_proj", x), self._position + self.step)
        stream = x[:, self._shape.hidden :] + self._linear("o_proj", self._attention(0, queries))
        return stream + self._mlp("", self._norm("post_attention_layernorm", stream))
