"""The two tables with a row for each token. Ranks split both by rows."""

from torch import Tensor

import hal
from specdec.models.reads import Reads
from specdec.models.weights import Weights


class Embedding:
    def __init__(self, weights: Weights, name: str, tokens: int, hidden: int) -> None:
        """`name` is the module's, without `.weight`."""
        self._group, self.tokens = weights.context.group, tokens
        self._share = self._group.channels(tokens)
        self.weight = weights.take(f"{name}.weight", self._share, hidden)  # this rank's rows

    def __getitem__(self, tokens: Tensor) -> Tensor:
        return self._group.rows(self.weight, self._share, tokens)


class OutputHead:
    def __init__(self, weights: Weights, source: str | Embedding, tokens: int, hidden: int) -> None:
        """`source` is the module's name, or the embedding that it is tied to."""
        self._ops, self._group, self._tokens = weights.context.ops, weights.context.group, tokens
        share = self._group.channels(tokens)
        if isinstance(source, Embedding):
            self._layer = self._ops.pack(hal.Linear(source.weight))
        else:
            self._layer = weights.linear({source: share}, hidden)
        self.reads = Reads(len(share) * hidden)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Logits over all tokens, on every rank."""
        return self._group.gathered(self._ops.linear(hidden, self._layer), self._tokens)
