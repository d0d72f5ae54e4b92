"""Drafting with a smaller model that has the target's vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor

from specdec.drafters.base import Draft, Drafter, DrafterSpec
from specdec.drafters.choice import Choice
from specdec.engine.executor import CacheNeeds, CatchUp
from specdec.errors import SpecdecError
from specdec.models.context import BuildContext
from specdec.models.protocol import Model
from specdec.models.reads import Reads
from specdec.models.sharding import Group
from specdec.models.source import ModelSource
from specdec.state.batch import ForwardBatch
from specdec.state.running import RunningBatch

# Embeddings are padded to a multiple of at most this, so without tokenizers a larger gap is another vocabulary.
MAX_VOCABULARY_PADDING = 256


class DraftModel(Drafter):
    needs = CacheNeeds(lag=1, catch_up=CatchUp.SKIPPED_TOKENS)
    caches_drafts = True

    def __init__(self, model: Model, target_vocabulary: int) -> None:
        self._model = model
        self._target_vocabulary = target_vocabulary
        self.caches, self.eager_calls = model.caches, model.arch.eager_calls

    def observe(self, batch: ForwardBatch, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        if prompt:
            self._read(batch)

    def catch_up(self, batch: ForwardBatch) -> None:
        self._read(batch)

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        # After a fully accepted draft this model has read neither that draft's end nor the target's extra token.
        lag = self.needs.lag
        hidden = self._read(self._forward_batch(running, -lag, lag + 1))[lag :: lag + 1].contiguous()
        drafts = running.slots.new_empty(len(running.slots), 0)
        for step in range(depth):
            if step:
                hidden = self._run(drafts[:, -1], self._forward_batch(running, step, 1))
            logits = self._model.logits(hidden)[:, : self._target_vocabulary].contiguous()
            drafts = self.extend(drafts, logits, running)
        return Draft.full(drafts)

    def reads(self, depth: int) -> Reads:
        return self._model.reads() * depth

    def activations(self) -> int:
        return self._model.activations()

    def _forward_batch(self, running: RunningBatch, offset: int, width: int) -> ForwardBatch:
        return running.rectangle(offset, width)

    def _read(self, batch: ForwardBatch) -> Tensor:
        return self._run(self.slots.tokens_of(batch), batch)

    def _run(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        own = self._model.arch.vocabulary
        batch = batch.changed(shifts=None, images=None)  # the features are the target's, so it reads placeholders
        return self._model(tokens.clamp(max=own - 1) if own < self._target_vocabulary else tokens, batch)[0]


class RecurrentDraftModel(DraftModel):
    """Its own state follows committed tokens only. It drafts on a copy, in the second half of each state table."""

    needs = CacheNeeds(catch_up=CatchUp.SKIPPED_TOKENS)
    caches_drafts = False

    def __init__(self, model: Model, target_vocabulary: int) -> None:
        super().__init__(model, target_vocabulary)
        self.caches = model.caches.with_state_copies(2)

    def observe(self, batch: ForwardBatch, features: list[Tensor], kept: Tensor, prompt: bool) -> None:
        self._read(batch if prompt else batch.changed(kept=kept))

    def propose(self, running: RunningBatch, depth: int) -> Draft:
        copies = self._copies(running)
        for state in self.caches.states:
            state[copies] = state[running.slots]
        return super().propose(running, depth)

    def reads(self, depth: int) -> Reads:
        return super().reads(depth) + self._model.reads(logits=False)

    def _forward_batch(self, running: RunningBatch, offset: int, width: int) -> ForwardBatch:
        return replace(
            running.rectangle(offset, width), state_slots=self._copies(running), kept=torch.ones_like(running.slots)
        )

    def _copies(self, running: RunningBatch) -> Tensor:
        return running.slots + len(self.slots.lengths)


def drafter_spec(choice: Choice) -> DrafterSpec:
    draft, target = choice.source(choice.checkpoint), choice.target
    _check_vocabulary(draft, target)

    def build(context: BuildContext, _: Model) -> Drafter:
        model = draft.build(replace(context, group=Group()))  # every rank holds all of it
        return (RecurrentDraftModel if model.caches.recurrent else DraftModel)(model, target.arch.vocabulary)

    return DrafterSpec("draft_model", 3, build)


def _check_vocabulary(draft: ModelSource, target: ModelSource) -> None:
    if draft.checkpoint is target.checkpoint:  # whatever tokenizer the target was given
        return
    smaller, larger = sorted((draft.arch.vocabulary, target.arch.vocabulary))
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
    elif larger - smaller < min(MAX_VOCABULARY_PADDING, smaller // 2):
        return
    else:
        cause = f"it has {draft.arch.vocabulary} tokens and the target has {target.arch.vocabulary}"
    raise SpecdecError(
        f"The drafter {draft.checkpoint.name} has another vocabulary than {target.checkpoint.name}: {cause}. "
        "Use a drafter from the target's own family."
    )
