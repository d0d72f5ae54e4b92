"""Drafting from many rows of a batch at once, in plain torch: what the heads of all methods share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from specdec.train.batch import Batch
from specdec.train.shapes import Shape

Weights = Mapping[str, Tensor]
Entry = tuple[Tensor, Tensor]  # keys and values


class Chains(ABC):
    """The drafts that start at `rows`, a step at a time. Each is fed the text's own tokens.

    `weights` are named as `fc` or `lm_head`. A table that tokens look up has a row for each of the batch's tokens.
    """

    def __init__(self, shape: Shape, weights: Weights, batch: Batch, rows: Tensor) -> None:
        """`rows` ascend."""
        self._shape, self._weights, self._batch = shape, weights, batch
        self._frequencies = shape.frequencies.to(rows.device)
        self.rows, self.step = rows, 0
        # For each layer: the entries that the target's states wrote, and those of each chain's own steps.
        self._context: list[Entry] = []
        self._own: list[list[Entry]] = [[] for _ in range(shape.layers)]
        self._place_rows()

    @abstractmethod
    def logits(self) -> Tensor:
        """This step's, for each of `rows`."""

    def confidence(self) -> Tensor | None:
        """The logit of the chance that this step's draft is accepted, if the head has a guess."""
        return None

    @property
    def sources(self) -> Tensor:
        """The rows of the tokens that this step follows. The target's final states there gave `wanted`."""
        return self.rows + self.step + 1

    @property
    def wanted(self) -> Tensor:
        """The tokens that this step should draft."""
        return self._batch.tokens[self.sources + 1]

    def advance(self, right: Tensor) -> bool:
        """Go on with the chains that were `right`: no draft after a wrong one counts. Returns whether any is left."""
        kept = (right & (self._batch.ahead[self.rows] > self.step + 1)).nonzero()[:, 0]
        if not len(kept):
            return False
        self.rows, self.step = self.rows[kept], self.step + 1
        self._own = [[(keys[kept], values[kept]) for keys, values in layer] for layer in self._own]
        self._place_rows()
        self._next_step(kept)
        return True

    @abstractmethod
    def _next_step(self, kept: Tensor) -> None:
        """`kept` are the places that `rows` had in the step before."""

    def _place_rows(self) -> None:
        """Each chain's sample, and its rank among the chains of that sample."""
        self._owner, self._position = self._batch.owner[self.rows], self._batch.position[self.rows]
        member = self._owner[:, None] == torch.arange(self._batch.size, device=self.rows.device)
        self._rank = (member.cumsum(0) * member).sum(1) - 1
        self._width = int(self._rank.max()) + 1

    def _add_context(self, entry: Entry) -> None:
        """The next layer's, with a row for each of the batch's."""
        batch = self._batch
        keys, values = (self._padded(part, batch.owner, batch.position, batch.longest) for part in entry)
        self._context.append((keys, values))

    def _attention(self, layer: int, queries: Tensor) -> Tensor:
        """A chain sees the context up to its row, and then its own entries."""
        (keys, values), own, longest = self._context[layer], self._own[layer], self._batch.longest
        owner, rank, queries = self._owner, self._rank, queries * self._shape.head_size**-0.5
        scores = (self._padded(queries, owner, rank, self._width) @ keys.mT)[owner, :, rank].float()
        future = torch.arange(longest, device=owner.device) > self._position[:, None, None]
        own_scores = [(queries * key).sum(-1, keepdim=True) for key, _ in own]
        shares = torch.cat([scores.masked_fill(future, -torch.inf), *own_scores], -1).softmax(-1)
        attended = (self._padded(shares[..., :longest], owner, rank, self._width) @ values)[owner, :, rank]
        return sum((shares[..., longest + at, None] * value for at, (_, value) in enumerate(own)), attended).flatten(1)

    def _padded(self, rows: Tensor, owner: Tensor, place: Tensor, width: int) -> Tensor:
        """(rows, heads, n) -> (samples, heads, width, n)."""
        padded = rows.new_zeros(self._batch.size, width, *rows.shape[1:])
        return padded.index_put_((owner, place), rows).transpose(1, 2).contiguous()

    def _rotated(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self._frequencies
        (first, second), cos, sin = heads.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def _mlp(self, prefix: str, x: Tensor) -> Tensor:
        gated = functional.silu(self._linear(f"{prefix}gate_proj", x)) * self._linear(f"{prefix}up_proj", x)
        return self._linear(f"{prefix}down_proj", gated)

    def _heads(self, name: str, x: Tensor) -> Tensor:
        return self._linear(name, x).unflatten(1, (self._shape.heads, -1))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self._weights[name], self._weights.get(f"{name}.bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self._weights[name].float(), self._shape.eps)
