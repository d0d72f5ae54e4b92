"""An EAGLE-3 head in plain torch, run over whole texts for several draft steps at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from specdec.models.architecture import Architecture
from specdec.train.samples import Sample

_MOST_HEADS = 16


@dataclass(frozen=True)
class HeadShape:
    hidden: int
    taps: tuple[int, ...]
    heads: int
    intermediate: int
    draft_vocabulary: int
    eps: float
    # Wide heads and a huge base leave many channels that hardly turn, so tokens can be matched at any distance.
    head_size: int = 128
    rope_theta: float = 1e10

    @classmethod
    def for_target(cls, target: Architecture) -> "HeadShape":
        layers, hidden = target.num_layers, target.hidden
        most = min(_MOST_HEADS, max(2, hidden // cls.head_size))
        return cls(
            hidden=hidden,
            taps=tuple(sorted({min(2, layers - 1), layers // 2, layers - 1})),
            heads=max(heads for heads in range(1, most + 1) if hidden % heads == 0),  # transformers insists
            intermediate=-(-hidden // 96) * 128,
            draft_vocabulary=min(target.vocabulary, max(4096, target.vocabulary // 3), 32000),
            eps=target.eps,
        )

    @property
    def frequencies(self) -> Tensor:
        return 1 / self.rope_theta ** (torch.arange(0, self.head_size, 2) / self.head_size)


class Batch:
    """Samples end to end on the device. Row i has the target's states after token i, and drafts from token i + 2."""

    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        lengths = torch.tensor([len(sample) for sample in samples])
        owner = torch.repeat_interleave(lengths)
        position = torch.cat([torch.arange(len(sample)) for sample in samples])
        self.size, self.longest = len(samples), int(lengths.max())
        self.tokens = torch.cat([sample.tokens for sample in samples]).to(device)
        self.states = torch.cat([sample.states for sample in samples]).to(device).float()
        self.owner, self.position = owner.to(device), position.to(device)
        self.ahead = (lengths[owner] - position - 2).to(device)  # how many tokens there are to draft
        # The first token is left out because its states are outliers in most models.
        first = torch.tensor([max(1, sample.boilerplate - 1) for sample in samples])[owner].to(device)
        self.lessons = ((self.position >= first) & (self.ahead > 0)).nonzero()[:, 0]


class Chains:
    """The drafts that start at `rows` of a batch, a step at a time. Each is fed the text's own tokens."""

    def __init__(
        self, shape: HeadShape, weights: Mapping[str, Tensor], embedding: Tensor, batch: Batch, rows: Tensor
    ) -> None:
        """`weights` are named as `fc`, `q_proj`, `hidden_norm` and so on. `rows` ascend."""
        self._shape, self._weights, self._embedding, self._batch = shape, weights, embedding, batch
        self._frequencies = shape.frequencies.to(rows.device)
        self.rows, self.step = rows, 0
        x = self._inputs(batch.tokens.roll(-1), self._linear("fc", batch.states[:, :-1].flatten(1)))
        self._history = [
            self._padded(part, batch.owner, batch.position, batch.longest) for part in self._entry(x, batch.position)
        ]
        self._own: list[list[Tensor]] = []  # the key and value of each later step
        self._stream = self._layer(x[rows])

    @property
    def output(self) -> Tensor:
        """What the head's `lm_head` takes, for each of `rows`."""
        return self._norm("norm", self._stream)

    @property
    def wanted(self) -> Tensor:
        """The tokens that this step should draft."""
        return self._batch.tokens[self.rows + self.step + 2]

    @property
    def teacher(self) -> Tensor:
        """The target's final states that gave `wanted`."""
        return self._batch.states[self.rows + self.step + 1, -1]

    def advance(self, right: Tensor) -> bool:
        """Go on with the chains that were `right`: no draft after a wrong one counts. Returns whether any is left."""
        kept = (right & (self._batch.ahead[self.rows] > self.step + 1)).nonzero()[:, 0]
        if not len(kept):
            return False
        self.rows, self.step = self.rows[kept], self.step + 1
        x = self._inputs(self._batch.tokens[self.rows + self.step + 1], self._stream[kept])
        self._own = [[part[kept] for part in entry] for entry in self._own]
        self._own.append(self._entry(x, self._batch.position[self.rows] + self.step))
        self._stream = self._layer(x)
        return True

    def _inputs(self, tokens: Tensor, stream: Tensor) -> Tensor:
        embedded = self._norm("input_layernorm", self._embedding[tokens].float())
        return torch.cat([embedded, self._norm("hidden_norm", stream)], 1)

    def _entry(self, x: Tensor, positions: Tensor) -> list[Tensor]:
        return [self._rotated(self._heads("k_proj", x), positions), self._heads("v_proj", x)]

    def _layer(self, x: Tensor) -> Tensor:
        stream = x[:, self._shape.hidden :] + self._linear("o_proj", self._attention(x).flatten(1))
        x = self._norm("post_attention_layernorm", stream)
        gated = functional.silu(self._linear("gate_proj", x)) * self._linear("up_proj", x)
        return stream + self._linear("down_proj", gated)

    def _attention(self, x: Tensor) -> Tensor:
        """A chain sees the entries up to its row, which the target's states wrote, and then its own."""
        (keys, values), batch = self._history, self._batch
        owner, position = batch.owner[self.rows], batch.position[self.rows]
        queries = self._rotated(self._heads("q_proj", x), position + self.step) * self._shape.head_size**-0.5
        member = owner[:, None] == torch.arange(batch.size, device=owner.device)
        rank = member.cumsum(0)[member] - 1
        width = int(rank.max()) + 1
        scores = (self._padded(queries, owner, rank, width) @ keys.mT)[owner, :, rank]
        future = torch.arange(batch.longest, device=owner.device) > position[:, None, None]
        own_scores = [(queries * key).sum(-1, keepdim=True) for key, _ in self._own]
        shares = torch.cat([scores.masked_fill(future, -torch.inf), *own_scores], -1).softmax(-1)
        attended = (self._padded(shares[..., : batch.longest], owner, rank, width) @ values)[owner, :, rank]
        return sum((shares[..., batch.longest + at, None] * value for at, (_, value) in enumerate(self._own)), attended)

    def _padded(self, rows: Tensor, owner: Tensor, place: Tensor, width: int) -> Tensor:
        """(rows, heads, n) -> (samples, heads, width, n)."""
        padded = rows.new_zeros(self._batch.size, width, *rows.shape[1:])
        return padded.index_put_((owner, place), rows).transpose(1, 2)

    def _rotated(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self._frequencies
        (first, second), cos, sin = heads.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def _heads(self, name: str, x: Tensor) -> Tensor:
        return self._linear(name, x).unflatten(1, (self._shape.heads, -1))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self._weights[name])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._weights[name], self._shape.eps)
