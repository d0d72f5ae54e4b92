"""The two tables with a row for each token. Ranks split both by rows."""

import torch
from torch import Tensor

import hal
from specdec.models.matrices import packing
from specdec.models.weights import Weights


class Embedding:
    """A table of this rank's rows or, if they are quantized, a packed layer that a tied head can use too."""

    weight: Tensor

    def __init__(self, weights: Weights, name: str, tokens: int, hidden: int) -> None:
        """`name` is the module's, without `.weight`."""
        self._context = context = weights.context
        self.tokens, self.hidden, self._share = tokens, hidden, context.group.channels(tokens)
        matrix, bare = weights.matrix(f"{name}.weight", self._share, hidden, rounded=False), hal.Linear(torch.empty(0))
        self._packed = None
        if packing.codes_bytes(context, matrix, bare) and context.features.offers("quantized_rows"):
            self._packed = packing.pack(context, matrix, bare)
        else:
            self.weight = packing.expanded(context, matrix)

    def __getitem__(self, tokens: Tensor) -> Tensor:
        return self._context.group.rows(self._look_up, self._share, tokens)

    def zeros(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.hidden, dtype=self._context.dtype, device=self._context.device)

    def transposed(self) -> packing.Projection:
        """From a hidden state to its product with each row. Call it once the layers are built."""
        context, features = self._context, self._context.features
        packed = self._packed or packing.pack_values(context, hal.Linear(self.weight))
        # Packing may copy the table, which would be much of a small quantized model's memory.
        if "quantized" in features.optional and features.offers("quantized_rows") and not self._packed:
            self._packed = packed
            del self.weight
        return packing.Projection(context.ops, [packed])

    def _look_up(self, index: Tensor) -> Tensor:
        if self._packed:
            return self._context.ops.quantized_rows(index.contiguous(), self._packed.layer)
        return self.weight[index]


class OutputHead:
    def __init__(self, weights: Weights, source: str | Embedding, tokens: int, hidden: int) -> None:
        """`source` is the module's name, or the embedding that it is tied to."""
        self._group, self._tokens = weights.context.group, tokens
        if isinstance(source, Embedding):
            self._projection = source.transposed()
        else:
            self._projection = weights.linear({source: self._group.channels(tokens)}, hidden, rounded=False)
        self.reads = self._projection.reads

    def __call__(self, hidden: Tensor) -> Tensor:
        """Logits over all tokens, on every rank."""
        return self._group.gathered(self._projection(hidden), self._tokens)
