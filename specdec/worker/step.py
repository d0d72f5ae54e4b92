"""The device's side of a step: draft, verify, accept, commit. Everything here can run inside a graph."""

from dataclasses import replace

import torch
from torch import Tensor

import hal
from specdec.drafters.base import Drafter
from specdec.engine.request import Request
from specdec.models.decoder import Decoder
from specdec.models.layers.layer import is_recurrent
from specdec.state.batch import RunningBatch
from specdec.state.slots import SCRATCH, SCRATCH_LENGTH, Slots
from specdec.worker.image_feed import ImageFeed
from specdec.worker.settings import Settings


class Buffers:
    """All that passes between the host and the graphs, or from one graph to another."""

    def __init__(self, registry: hal.GraphRegistry, settings: Settings, vocabulary: int) -> None:
        most, drafts, long = settings.max_num_seqs, settings.max_depth, torch.int64
        self.slots = registry.buffer("slots", (most,), long, pad=SCRATCH)
        self.mirror = registry.buffer("host_starts", (most,), long, pad=SCRATCH_LENGTH - 1, host=True)
        self.chunk_starts = registry.buffer("chunk_starts", (most,), long, pad=SCRATCH_LENGTH - 1)
        self.chunk_lengths = registry.buffer("chunk_lengths", (most,), long, pad=1)
        self.drafts = registry.buffer("drafts", (most, drafts), long)
        self.draft_lengths = registry.buffer("draft_lengths", (most,), long)
        # Each row is: tokens committed, tokens drafted, then the sampled tokens.
        self.results = registry.buffer("results", (most, 3 + drafts), long, output=True)
        self.logits = registry.buffer("logits", (most, 1 + drafts, vocabulary), settings.dtype, output=True)


class Step:
    """Each pass takes the graph's shape and finds everything else in the buffers and the slot tables."""

    def __init__(
        self,
        backend: hal.Backend,
        model: Decoder,
        drafter: Drafter,
        slots: Slots,
        buffers: Buffers,
        images: ImageFeed | None,
    ) -> None:
        self._ops, self._mirrored = backend.ops, not backend.capabilities.overlap
        self.model, self.drafter, self.slots, self.buffers, self.images = model, drafter, slots, buffers, images
        self._states = [state for layer in (*model.layers, *drafter.layers) for state in layer.mixer.states]
        self._recurrent = is_recurrent(model.layers)

    def admit(self, slot: int, request: Request) -> None:
        self.slots.admit(slot, request)
        for state in self._states:
            state[slot].zero_()

    def draft(self, requests: int, width: int) -> None:
        drafts, lengths = self.drafter.propose(self._running(requests), width - 1)
        self.buffers.drafts.view(requests)[:, : width - 1] = self.model.group.agreed(drafts)
        self.buffers.draft_lengths.view(requests).copy_(lengths)

    def verify(self, requests: int, width: int) -> None:
        """Plain decoding is this with a width of 1."""
        running = self._running(requests)
        batch, drafts = running.forward_batch(0, width), self.buffers.drafts.view(requests)[:, : width - 1].contiguous()
        if width == 1 and self._recurrent:  # nothing can be rejected, so the state advances at once
            batch = replace(batch, kept=torch.ones_like(running.slots))
        tokens = torch.cat([self.slots.read(running.slots, running.starts[:, None]), drafts], 1)
        hidden, features = self.model(tokens, batch, self.drafter.taps)
        sampled = self._sample(hidden, running, drafts)
        drafted = self.buffers.draft_lengths.view(requests) if width > 1 else torch.zeros_like(running.slots)
        committed = self._commit(running, sampled, accept(drafts, drafted, sampled) + 1, drafted)
        batch.keep(committed)
        if width > 1:
            self.drafter.observe(batch, features, committed, prompt=False)
        else:
            self.drafter.idle(batch, features)

    def catch_up(self, requests: int, width: int) -> None:
        running = self._running(requests, self.buffers.chunk_starts.view(requests))
        self.drafter.catch_up(running, width, self.buffers.chunk_lengths.view(requests))

    def prefill(self, requests: int, width: int) -> None:
        """Read a chunk of each prompt. The chunk that ends a prompt commits its first output."""
        running = self._running(requests, self.buffers.chunk_starts.view(requests))
        counts = self.buffers.chunk_lengths.view(requests)
        batch = running.forward_batch(0, width, counts)
        if self.images:
            batch = replace(batch, images=self.images.rows(requests, width))
        hidden, features = self.model(self.slots.read(running.slots, batch.index), batch, self.drafter.taps)
        sampled = self._sample(batch.pick(hidden, counts - 1), running, counts.new_empty(requests, 0))
        ends_prompt = running.starts + counts == self.slots.lengths[running.slots]
        self._commit(running, sampled, ends_prompt.long(), torch.zeros_like(counts))
        self.drafter.observe(batch, features, counts, prompt=True)

    def _running(self, requests: int, starts: Tensor | None = None) -> RunningBatch:
        mirror = self.buffers.mirror.view(requests) if self._mirrored else None
        return self.slots.running(self.buffers.slots.view(requests), mirror, starts)

    def _sample(self, hidden: Tensor, running: RunningBatch, drafts: Tensor) -> Tensor:
        requests, width = len(drafts), drafts.shape[1] + 1
        logits = self.model.logits(hidden).view(requests, width, -1)
        self.buffers.logits.view(requests)[:, :width] = logits
        return self.model.group.agreed(self._ops.sample(logits, self.slots.sampling, running.slots, drafts))

    def _commit(self, running: RunningBatch, sampled: Tensor, counts: Tensor, drafted: Tensor) -> Tensor:
        committed = self.slots.commit(running.slots, sampled, counts)
        results = torch.cat([committed[:, None], drafted[:, None], sampled], 1)
        self.buffers.results.view(len(results))[:, : results.shape[1]] = results
        return committed


def accept(drafts: Tensor, drafted: Tensor, sampled: Tensor) -> Tensor:
    """How many leading drafts are the target's own samples."""
    if drafts.shape[1] == 0:
        return drafted
    column = torch.arange(drafts.shape[1], device=drafts.device)
    return torch.minimum(drafted, torch.where(drafts == sampled[:, :-1], drafted[:, None], column).amin(1))
