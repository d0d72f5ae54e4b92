"""The device's side of a step: draft, verify, accept, commit. Everything here can run inside a graph."""

from dataclasses import replace

import torch
from torch import Tensor

import hal
from specdec.drafters.base import Drafter
from specdec.engine.plan import Admission
from specdec.models.protocol import Model
from specdec.state.batch import RunningBatch
from specdec.state.slots import Slots
from specdec.worker.buffers import Buffers, Results
from specdec.worker.image_feed import ImageFeed


class Step:
    """Each pass takes the graph's shape and finds everything else in the buffers and the slot tables.

    A pass with a `promise` to the sampler serves only the batches that keep it, so it is a graph of its own.
    """

    def __init__(
        self,
        backend: hal.Backend,
        ops: hal.Ops,
        model: Model,
        drafter: Drafter,
        slots: Slots,
        buffers: Buffers,
        images: ImageFeed | None,
    ) -> None:
        self._ops, self._mirrored = ops, not backend.capabilities.overlap
        self.model, self.drafter, self.slots, self.buffers, self.images = model, drafter, slots, buffers, images

    def admit(self, admission: Admission) -> None:
        self.slots.admit(admission)
        self.model.caches.reset(admission.slot)
        self.drafter.admit(admission.slot)

    def wipe(self, blocks: Tensor) -> None:
        for caches in (self.model.caches, self.drafter.caches):
            caches.wipe(blocks)

    def draft(self, requests: int, width: int, promise: str | None = None) -> None:
        draft = self.drafter.propose(self._running(requests, promise=promise), width - 1)
        self.buffers.drafts.view(requests)[:, : width - 1] = self.model.group.agreed(draft.tokens)
        self.buffers.draft_lengths.view(requests).copy_(draft.lengths)

    def verify(self, requests: int, width: int, promise: str | None = None) -> None:
        """Plain decoding is this with a width of 1."""
        running = self._running(requests, promise=promise)
        batch, drafts = running.forward_batch(0, width), self.buffers.drafts.view(requests)[:, : width - 1].contiguous()
        if width == 1 and self.model.caches.recurrent:  # nothing can be rejected, so the state advances at once
            batch = replace(batch, kept=torch.ones_like(running.slots))
        tokens = torch.cat([self.slots.read(running.slots, running.starts[:, None]), drafts], 1)
        hidden, features = self.model(tokens, batch, self.drafter.taps)
        logits, sampled = self._sample(hidden, running, drafts)
        drafted = self.buffers.draft_lengths.view(requests) if width > 1 else torch.zeros_like(running.slots)
        committed = self.slots.commit(running.slots, sampled, accept(drafts, drafted, sampled) + 1)
        Results(self.buffers.results.view(requests), width).write(committed, drafted, sampled, logits)
        batch.keep(committed)
        if width > 1:
            self.drafter.observe(batch, features, committed, prompt=False)
        else:
            self.drafter.idle(batch, features)

    def catch_up(self, requests: int, width: int) -> None:
        running = self._running(requests, self.buffers.chunk_starts.view(requests))
        self.drafter.catch_up(running, width, self.buffers.chunk_lengths.view(requests))

    def prefill(self, requests: int, width: int, promise: str | None = None) -> None:
        """Read a chunk of each prompt. The chunk that ends a prompt commits its first output."""
        running = self._running(requests, self.buffers.chunk_starts.view(requests), promise)
        counts = self.buffers.chunk_lengths.view(requests)
        batch = running.forward_batch(0, width, counts)
        if self.images:
            batch = replace(batch, images=self.images.rows(requests, width))
        hidden, features = self.model(self.slots.read(running.slots, batch.index), batch, self.drafter.taps)
        logits, sampled = self._sample(batch.pick(hidden, counts - 1), running, counts.new_empty(requests, 0))
        ends_prompt = running.starts + counts == self.slots.lengths[running.slots]
        committed = self.slots.commit(running.slots, sampled, ends_prompt.long())
        Results(self.buffers.results.view(requests), 1).write(committed, torch.zeros_like(counts), sampled, logits)
        self.drafter.observe(batch, features, counts, prompt=True)

    def _running(self, requests: int, starts: Tensor | None = None, promise: str | None = None) -> RunningBatch:
        mirror = self.buffers.mirror.view(requests) if self._mirrored else None
        return self.slots.running(self.buffers.slots.view(requests), mirror, starts, promise)

    def _sample(self, hidden: Tensor, running: RunningBatch, drafts: Tensor) -> tuple[Tensor, Tensor]:
        requests, width = len(drafts), drafts.shape[1] + 1
        logits = self.model.logits(hidden).view(requests, width, -1)
        self.buffers.logits.view(requests)[:, :width] = logits
        return logits, self.model.group.agreed(self.slots.sample(self._ops, logits, running, drafts))


def accept(drafts: Tensor, drafted: Tensor, sampled: Tensor) -> Tensor:
    """How many leading drafts are the target's own samples."""
    if drafts.shape[1] == 0:
        return drafted
    column = torch.arange(drafts.shape[1], device=drafts.device)
    return torch.minimum(drafted, torch.where(drafts == sampled[:, :-1], drafted[:, None], column).amin(1))
