"""DSpark: the draft before biases each place's logits, and a confidence head rates each draft."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specdec.drafters.base import Draft, Lattice, tokens_at
from specdec.drafters.block.drafter import BlockDrafter, parents_of
from specdec.drafters.block.wiring import Markov
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.running import RunningBatch


class MarkovHead:
    """A token's row of `table` becomes a *code*, and the bias is `output` of that. Every rank holds all of it."""

    def __init__(self, weights: Weights, prefix: str, markov: Markov, tokens: int, columns: int, hidden: int) -> None:
        rank, self.kind = markov
        self.table = weights.take(f"{prefix}.markov_w1.weight", tokens, rank)
        self.output = weights.linear({f"{prefix}.markov_w2": columns}, rank)
        self.output_rows = weights.take(f"{prefix}.markov_w2.weight", columns, rank)  # a packed layer has no rows
        if self.kind != "vanilla":
            gated = self.kind == "gated"
            name, outputs, inputs = ("gate_proj", rank, rank) if gated else ("joint_proj", 3 * rank, 2 * rank)
            self._mix = _take_affine(weights, f"{prefix}.{name}", outputs, inputs + hidden)

    def codes(self, previous: Tensor, states: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """For tokens of any shape, and the backbone's `states` that broadcast to it.

        The `rnn` kind also has a memory, which starts as None. The next place's is returned.
        """
        rows = self.table[previous]
        if self.kind == "vanilla":
            return rows, None
        states = states.expand(*previous.shape, -1)
        if self.kind == "gated":
            return functional.linear(torch.cat([states, rows], -1), *self._mix).sigmoid() * rows, None
        memory = torch.zeros_like(rows) if memory is None else memory.expand_as(rows)
        keep, fresh, code = functional.linear(torch.cat([memory, rows, states], -1), *self._mix).chunk(3, -1)
        return code.tanh(), torch.lerp(fresh.tanh(), memory, keep.sigmoid())


class _Place(NamedTuple):
    """What the chain used for one draft."""

    logits: Tensor  # (requests, columns), with the bias
    code: Tensor
    memory: Tensor | None  # that the code was made with


class DSpark(BlockDrafter):
    """It has a Markov head, a confidence head or both."""

    def _take_heads(self, weights: Weights) -> None:
        wiring, arch = self._wiring, self._wiring.arch
        self._markov: MarkovHead | None = None
        if wiring.markov:
            prefix = _prefix(weights, "markov_head", "markov_w1")
            columns = self._backbone.columns
            self._markov = MarkovHead(weights, prefix, wiring.markov, arch.vocabulary, columns, arch.hidden)
        if wiring.confidence:
            inputs = arch.hidden + (wiring.markov.rank if wiring.markov and wiring.confidence_with_markov else 0)
            self._confidence = _take_affine(weights, f"{_prefix(weights, 'confidence_head', 'proj')}.proj", 1, inputs)

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        anchors, states = self._block(running, depth)
        if self._markov:
            drafts, places = self._chain(self._markov, anchors, states, running)
        else:
            drafts = self._independent(self._backbone.logits(states), running)
        draft = Draft.full(drafts)
        if not self.wants_chances:
            return draft
        if self._wiring.confidence:
            return draft._replace(chances=self._chances(anchors, drafts, states))
        return self.with_chances(draft, torch.stack([place.logits for place in places], 1), running, self._vocabulary)

    def lattice(self, running: RunningBatch, height: int, candidates: int) -> Lattice:
        """The candidates are the best under the chain's own bias: the backbone alone would miss many likely tokens."""
        if not (markov := self._markov):
            return super().lattice(running, height, candidates)
        anchors, states = self._block(running, height)
        _, places = self._chain(markov, anchors, states, running)
        logits = torch.stack([place.logits for place in places], 1)[:, :, None]
        scores, columns = self.shortlist(logits, running, candidates, self._vocabulary)
        tokens = tokens_at(columns[:, :, 0], self._vocabulary)

        # Trade the chain's bias for each parent's. Off the chain, an `rnn` head still has the chain's memory.
        chain = torch.stack([place.code for place in places], 1)[:, :, None]
        memory = None
        if markov.kind == "rnn":
            blank = torch.zeros_like(places[0].code)
            memory = torch.stack([blank if each.memory is None else each.memory for each in places], 1)[:, :, None]
        codes, _ = markov.codes(parents_of(anchors, tokens), states[:, :, None], memory)
        return Lattice(tokens, (scores + (codes - chain) @ markov.output_rows[columns[:, :, 0]].mT).log_softmax(-1))

    def reads(self, depth: int) -> Reads:
        return super().reads(depth) + (self._markov.output.reads * depth if self._markov else Reads())

    def _chain(
        self, markov: MarkovHead, anchors: Tensor, states: Tensor, running: RunningBatch
    ) -> tuple[Tensor, list[_Place]]:
        """The drafts, sampled from left to right over all columns."""
        drafts, previous, memory, places = anchors[:, :0], anchors[:, 0], None, []
        by_place = states.transpose(0, 1)
        for state, unbiased in zip(by_place, self._backbone.logits(by_place), strict=True):
            code, following = markov.codes(previous, state, memory)
            places.append(_Place(markov.output(code, unbiased), code, memory))
            drafts = self.extend(drafts, places[-1].logits, running, self._vocabulary)
            previous, memory = drafts[:, -1], following
        return drafts, places

    def _chances(self, anchors: Tensor, drafts: Tensor, states: Tensor) -> Tensor:
        """The head gives the chance of a draft once all before it are accepted."""
        if self._markov and self._wiring.confidence_with_markov:
            states = torch.cat([states, self._markov.table[torch.cat([anchors, drafts[:, :-1]], 1)]], 2)
        return functional.linear(states, *self._confidence)[:, :, 0].float().sigmoid().cumprod(1)


def _prefix(weights: Weights, head: str, part: str) -> str:
    """SpecForge's early checkpoints have the heads one level down."""
    return f"logit_head.{head}" if weights.has(f"logit_head.{head}.{part}.weight") else head


def _take_affine(weights: Weights, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    return weights.take(f"{name}.weight", outputs, inputs), weights.take(f"{name}.bias", outputs)
