"""Drafting with a smaller model that has the target's vocabulary."""

import torch
from torch import Tensor

from specdec.drafters.base import Blueprint, Drafter
from specdec.errors import SpecdecError
from specdec.models.decoder import Decoder
from specdec.models.reads import Reads
from specdec.models.source import ModelSource
from specdec.state.rows import Rows, Span

# Embeddings are padded to a multiple of at most this, so without tokenizers a larger gap is another vocabulary.
MOST_PADDING = 256


class DraftModel(Drafter):
    lag = 1

    def __init__(self, model: Decoder, target_vocabulary: int) -> None:
        self._model = model
        self._target_vocabulary = target_vocabulary
        self.layers = model.layers

    def observe(self, span: Span, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        if prompt:
            self._run(self.slots.read(span.slots, span.index), span)

    def propose(self, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
        # After a fully accepted draft this model has read neither that draft's end nor the target's extra token.
        span = rows.span(-1, 2)
        hidden = self._run(self.slots.read(span.slots, span.index), span)[1::2].contiguous()
        drafts = rows.slots.new_empty(len(rows.slots), 0)
        for step in range(count):
            if step:
                hidden = self._run(drafts[:, -1:], rows.span(step, 1))
            logits = self._model.logits(hidden)[:, : self._target_vocabulary].contiguous()
            drafts = self.extend(drafts, logits, rows)
        return drafts, torch.full_like(rows.slots, count)

    def reads(self, count: int) -> Reads:
        return self._model.reads() * count

    def _run(self, tokens: Tensor, span: Span) -> Tensor:
        own = self._model.shape.vocabulary
        return self._model(tokens.clamp(max=own - 1) if own < self._target_vocabulary else tokens, span)[0]


def blueprint(draft: ModelSource, target: ModelSource) -> Blueprint:
    _check_vocabulary(draft, target)
    return Blueprint("draft_model", 3, lambda site, model: DraftModel(draft.build(site), model.shape.vocabulary))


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
