"""Drafting with a head that reads the target's hidden states, and then its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import hal
from specdec.drafters.base import Draft, Drafter, Lattice, candidates_for, tokens_at
from specdec.engine.executor import CacheNeeds, CatchUp
from specdec.models.caches import Caches
from specdec.models.layers.layer import Layer
from specdec.models.layers.residual import Residual
from specdec.models.layers.rotary import Rotary
from specdec.models.layers.vocabulary import Embedding
from specdec.models.reads import Reads
from specdec.state.batch import ForwardBatch, Segment, joined
from specdec.state.images import ImageRows
from specdec.state.running import RunningBatch
from specdec.state.slots import Slots

_STREAM_COPIES = 8  # a model's, and the two inputs that a head joins
_WIDEST_BEAM = 8  # the most nodes of one level of a tree that get children


class Head(ABC):
    """The arithmetic of such a head. Its row i takes a hidden state at i and token i + 1, and predicts token i + 2."""

    layers: Sequence[Layer]
    taps: tuple[int, ...]
    embedding: Embedding  # a state is as wide as one of its rows, and of the same type
    rotary: Rotary
    sees_images = False  # it takes an image's features where others take the placeholder's embedding
    vocabulary: Tensor | None = None  # the target's id for each logit, if they are not all there

    @abstractmethod
    def merge(self, features: list[Tensor]) -> Tensor:
        """One hidden state a token, from the target's at `taps`."""

    @abstractmethod
    def enter(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """The start of the residual stream, and the first layer's input where that is another tensor."""

    @abstractmethod
    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """A state's logits, and the hidden state that stands in for the target's in the next row."""

    def reads(self, depth: int) -> Reads:
        """What one `merge` and `depth` draft steps must read. Add what is not in `layers`."""
        return sum((layer.reads for layer in self.layers), Reads()) * depth


class Chain(Drafter):
    """Cache rows written from the head's own states are guesses: `observe` rewrites them, even for accepted drafts."""

    needs = CacheNeeds(lookahead=1, catch_up=CatchUp.LAST_TOKEN)

    def __init__(self, head: Head) -> None:
        self._head = head
        self.caches, self.taps = Caches(layer.mixer for layer in head.layers), head.taps

    def bind(self, ops: hal.Ops, slots: Slots) -> None:
        super().bind(ops, slots)
        # For each slot's newest row: its state or, after a step with no drafts, the hidden state that it reads.
        self._states = self._head.embedding.zeros(len(slots.lengths))

    def reads(self, depth: int) -> Reads:
        return self._head.reads(depth)

    def activations(self) -> int:
        return _STREAM_COPIES * self._head.embedding.hidden + max(each.activations for each in self._head.layers)

    def observe(self, batch: ForwardBatch, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        states = self._advance(self._following(batch), self._head.merge(features), batch)
        self._states[batch.slots] = batch.pick(states, (kept - 1).clamp(min=0))

    def idle(self, batch: ForwardBatch, features: list[Tensor]) -> None:
        hidden = self._states[batch.slots] = self._head.merge(features)
        self._advance(self._following(batch), hidden, batch, cache_only=True)

    def catch_up(self, batch: ForwardBatch) -> None:
        batch = joined(list(map(_unwritten, batch.segments)))  # the cache has this row, perhaps in a shared block
        self._states[batch.slots] = self._advance(self._following(batch), self._states[batch.slots], batch)

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        head = self._head
        logits, hidden = head.predict(self._states[running.slots])
        drafts = self.extend(running.slots.new_empty(len(running.slots), 0), logits, running, head.vocabulary)
        steps = [logits]
        for step in range(depth - 1):
            logits, hidden = head.predict(
                self._advance(head.embedding[drafts[:, -1]], hidden, running.rectangle(step, 1))
            )
            drafts = self.extend(drafts, logits, running, head.vocabulary)
            steps += [logits] * self.wants_chances
        if self.wants_chances:
            return self.with_chances(Draft.full(drafts), torch.stack(steps, 1), running, head.vocabulary)
        return Draft.full(drafts)

    def propose_tree(self, running: RunningBatch, height: int, nodes: int) -> Draft:
        beam = min(_WIDEST_BEAM, -(-nodes // 4))
        return self.grow(self._search(running, height, candidates_for(height, nodes), beam), nodes)

    def reach(self, depth: int, tree: bool = False) -> int:
        return _WIDEST_BEAM * (depth - 1) if tree else 0

    def _search(self, running: RunningBatch, height: int, count: int, beam: int) -> Lattice:
        """A beam search. Each level keeps its `count` likeliest paths, and the head reads the first `beam` of them."""
        head, requests = self._head, len(running.slots)
        request = torch.arange(requests, device=running.slots.device)[:, None]
        logits, hidden = head.predict(self._states[running.slots])
        count, beam = min(count, logits.shape[1]), min(beam, logits.shape[1])
        itself = torch.eye(beam, dtype=torch.bool, device=request.device).expand(requests, -1, -1)
        mask, totals, levels = itself[:, :1, :0], None, []
        for level in range(height):
            logits = logits.view(requests, 1, -1, logits.shape[1])
            scores, columns = self.shortlist(logits, running, count, head.vocabulary, level)
            logprobs = scores[:, 0].log_softmax(-1)
            totals, best = (logprobs if totals is None else logprobs + totals[:, :beam, None]).flatten(1).topk(count)
            parents, tokens = best // count, tokens_at(columns.flatten(1).gather(1, best), head.vocabulary)
            levels.append((tokens, parents, logprobs.flatten(1).gather(1, best)))
            if level + 1 < height:
                rows = request, parents[:, :beam]
                mask = torch.cat([mask[rows], itself], 2)
                hidden = hidden.unflatten(0, (requests, -1))[rows].flatten(0, 1)
                embedded = head.embedding[tokens[:, :beam].flatten()]
                logits, hidden = head.predict(self._advance(embedded, hidden, running.tree(mask)))
        tokens, parents, logprobs = (torch.stack(each, 1) for each in zip(*levels, strict=True))
        is_child = parents[:, :, None] == torch.arange(count, device=request.device)[:, None]
        return Lattice(tokens, torch.where(is_child, logprobs[:, :, None], -torch.inf))

    def _following(self, batch: ForwardBatch) -> Tensor:
        embedded = self._head.embedding[self.slots.tokens_of(batch, 1)]
        return (
            batch.with_images(partial(ImageRows.embed, following=True), embedded)
            if self._head.sees_images
            else embedded
        )

    def _advance(self, embedded: Tensor, hidden: Tensor, batch: ForwardBatch, cache_only: bool = False) -> Tensor:
        """Write the cache at `batch`, and return each row's state unless `cache_only`."""
        (start, x), rotary = self._head.enter(embedded, hidden), self._head.rotary(batch)
        stream = Residual(self.ops, start)
        for layer in self._head.layers:
            run = layer.write_cache if cache_only and layer is self._head.layers[-1] else layer.__call__
            run(stream, rotary, batch, x)
            x = None
        return stream.read()


def _unwritten(segment: Segment) -> Segment:
    """The same tokens, written to scratch."""
    paged = tuple(replace(each, cache_slots=torch.zeros_like(each.cache_slots)) for each in segment.paged)
    return replace(segment, paged=paged)
