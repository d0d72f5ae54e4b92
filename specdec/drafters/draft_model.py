"""Drafting with a smaller model that has the target's vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor

from specdec.drafters.base import Blueprint, Drafter
from specdec.errors import SpecdecError
from specdec.models.decoder import Decoder
from specdec.models.layers.layer import is_recurrent
from specdec.models.reads import Reads
from specdec.models.sharding import Group
from specdec.models.source import ModelSource
from specdec.models.weights import Site
from specdec.state.batch import Rows, Span

# Embeddings are padded to a multiple of at most this, so without tokenizers a larger gap is another vocabulary.
MOST_PADDING = 256


class DraftModel(Drafter):
    lag = 1
    misses = None

    def __init__(self, model: Decoder, target_vocabulary: int) -> None:
        self._model = model
        self._target_vocabulary = target_vocabulary
        self.layers = model.layers

    def observe(self, span: Span, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        if prompt:
            self._read(span)

    def catch_up(self, rows: Rows, width: int, counts: Tensor) -> None:
        self._read(rows.span(0, width, counts))

    def propose(self, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
        # After a fully accepted draft this model has read neither that draft's end nor the target's extra token.
        hidden = self._read(self._span(rows, -self.lag, self.lag + 1))[self.lag :: self.lag + 1].contiguous()
        drafts = rows.slots.new_empty(len(rows.slots), 0)
        for step in range(count):
            if step:
                hidden = self._run(drafts[:, -1:], self._span(rows, step, 1))
            logits = self._model.logits(hidden)[:, : self._target_vocabulary].contiguous()
            drafts = self.extend(drafts, logits, rows)
        return drafts, torch.full_like(rows.slots, count)

    def reads(self, count: int) -> Reads:
        return self._model.reads() * count

    def _span(self, rows: Rows, offset: int, width: int) -> Span:
        return rows.span(offset, width)

    def _read(self, span: Span) -> Tensor:
        return self._run(self.slots.read(span.slots, span.index), span)

    def _run(self, tokens: Tensor, span: Span) -> Tensor:
        own = self._model.shape.vocabulary
        span = replace(span, shifts=None, images=None)  # the features are the target's, so it reads placeholders
        return self._model(tokens.clamp(max=own - 1) if own < self._target_vocabulary else tokens, span)[0]


class RecurrentDraftModel(DraftModel):
    """Its own state follows committed tokens only. It drafts on a copy, in the second half of each state table."""

    lag = 0
    state_copies = 2

    def observe(self, span: Span, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        self._read(replace(span, kept=kept))

    def propose(self, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
        copies = self._copies(rows)
        for state in (state for layer in self.layers for state in layer.mixer.states):
            state[copies] = state[rows.slots]
        return super().propose(rows, count)

    def reads(self, count: int) -> Reads:
        return super().reads(count) + sum((layer.reads for layer in self.layers), Reads())

    def _span(self, rows: Rows, offset: int, width: int) -> Span:
        return replace(rows.span(offset, width), state_slots=self._copies(rows), kept=torch.ones_like(rows.slots))

    def _copies(self, rows: Rows) -> Tensor:
        return rows.slots + len(self.slots.lengths)


def blueprint(draft: ModelSource, target: ModelSource) -> Blueprint:
    _check_vocabulary(draft, target)

    def build(site: Site, _: Decoder) -> Drafter:
        model = draft.build(replace(site, group=Group()))  # every rank holds all of it
        return (RecurrentDraftModel if is_recurrent(model.layers) else DraftModel)(model, target.shape.vocabulary)

    return Blueprint("draft_model", 3, build)


def _check_vocabulary(draft: ModelSource, target: ModelSource) -> None:
    smaller, larger = sorted((draft.shape.vocabulary, target.shape.vocabulary))
    if draft.tokenizer and target.tokenizer:
        ours, theirs = draft.tokenizer.tokens_by_id(), target.tokenizer.tokens_by_id()
        # Models of one family rename their reserved special tokens, which costs next to no acceptance.
        special = draft.tokenizer.added_ids() & target.tokenizer.added_ids()
        differing = [at for at in ours.keys() & theirs.keys() if ours[at] != theirs[at] and at not in special]
        alone = (ours.keys() ^ theirs.keys()) - draft.tokenizer.added_ids() - target.tokenizer.added_ids()
        if not differing and not alone:
            return
        at = min(differing or alone)
        cause = f"token {at} is {ours.get(at)!r} there and {theirs.get(at)!r} in the target"
    elif larger - smaller < min(MOST_PADDING, smaller // 2):
        return
    else:
        cause = f"it has {draft.shape.vocabulary} tokens and the target has {target.shape.vocabulary}"
    raise SpecdecError(
        f"The drafter {draft.checkpoint.name} has another vocabulary than {target.checkpoint.name}: {cause}. "
        "Use a drafter from the target's own family."
    )
