"""Queuing a schedule on the device: padding to a graph, filling the buffers, and starting the results' copy back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import hal
from hal import GraphType
from hal.backend import upload
from specdec.engine.scheduler import Schedule, Work
from specdec.worker import packing
from specdec.worker.settings import Settings
from specdec.worker.step import Step


@dataclass(frozen=True)
class Scores:
    """Log-probabilities for the rows that asked: the sampled token first, then the likeliest."""

    rows: dict[int, int]  # place in the pass -> place here
    tokens: Tensor  # (rows, width, 1 + alternatives)
    values: Tensor
    ranks: Tensor  # (rows, width), of the sampled token


@dataclass(frozen=True)
class Queued:
    """One target pass. Its tensors are on the host, and valid once the step's fence has been waited for."""

    works: Sequence[Work]
    depth: int | None  # drafts verified for each request; None for a pass over prompts
    graphed: bool
    results: Tensor  # as in `Buffers.results`
    scores: Scores | None


@dataclass(frozen=True)
class Launch:
    passes: list[Queued]
    wait: Callable[[], None]
    began: float  # by `time.perf_counter`
    typical: bool  # it only decoded, so its time says what such a step costs
    caught_up: int  # tokens that the drafter caught up on first


class Runner:
    def __init__(self, backend: hal.Backend, registry: hal.GraphRegistry, step: Step, settings: Settings) -> None:
        self._backend, self._registry, self._settings = backend, registry, settings
        self.step = step
        self._may_narrow = step.drafter.abstains and backend.capabilities.free_reads
        shapes = {(size // (1 + depth), 1 + depth) for depth, plan in settings.plans.items() for size in plan.sizes}
        narrow = {(requests, 1) for requests, _ in shapes if self._may_narrow}
        registry.register(GraphType.TARGET, step.verify, sorted(shapes | narrow))
        registry.register(GraphType.DRAFT, step.draft, sorted(shape for shape in shapes if shape[1] > 1))
        registry.register(GraphType.PREFILL, step.prefill, [(1, bucket) for bucket in settings.prefill_buckets])

    def launch(self, schedule: Schedule) -> Launch:
        """Queue everything, and wait for nothing."""
        began, captures, budget = time.perf_counter(), self._registry.captures, self._settings.token_budget
        for slot, request in schedule.admitted:
            self.step.admit(slot, request)
        self.step.slots.map_blocks(schedule.new_blocks)
        for works, width in packing.in_turns(schedule.catch_ups, budget):
            self._write_chunks(works)
            self.step.catch_up(len(works), width)
        passes = [self._decode(schedule.decodes, schedule.depth)] if schedule.decodes else []
        buckets = self._settings.prefill_buckets
        for works, width in (
            packing.bucketed(schedule.prefills, buckets) if buckets else packing.grouped(schedule.prefills, budget)
        ):
            self._write_chunks(works)
            if self.step.images:
                self.step.images.write(works, width)
            passes.append(self._fetch(works, None, self._registry.run(GraphType.PREFILL, len(works), width)))
        if self.step.images:
            self.step.images.release(schedule.prefills)
        typical = not schedule.prefills and self._registry.captures == captures
        return Launch(passes, self._backend.fence(), began, typical, sum(work.count for work in schedule.catch_ups))

    def _decode(self, works: Sequence[Work], depth: int) -> Queued:
        real, width = len(works), 1 + depth
        padded = (self._settings.plans[depth].padded(real * width) or real * width) // width
        self._write_rows(works, padded)
        if depth:
            self._registry.run(GraphType.DRAFT, padded, width, real)
            if self._may_narrow and not self.step.buffers.draft_lengths.view(real).any():
                depth = 0
        return self._fetch(works, depth, self._registry.run(GraphType.TARGET, padded, 1 + depth, real))

    def _write_chunks(self, works: Sequence[Work]) -> None:
        self._write_rows(works, len(works))
        self.step.buffers.chunk_starts.write([work.start for work in works], len(works))
        self.step.buffers.chunk_lengths.write([work.count for work in works], len(works))

    def _write_rows(self, works: Sequence[Work], padded: int) -> None:
        self.step.buffers.slots.write([work.placement.slot for work in works], padded)
        if not self._backend.capabilities.overlap:
            self.step.buffers.mirror.write([work.start for work in works], padded)

    def _fetch(self, works: Sequence[Work], depth: int | None, graphed: bool) -> Queued:
        results = self._to_host(self.step.buffers.results.view(len(works)))
        return Queued(works, depth, graphed, results, self._scores(works, 1 + (depth or 0)))

    def _scores(self, works: Sequence[Work], width: int) -> Scores | None:
        """Outside the graphs, so that only the requests that ask pay for it."""
        asked = {at: count for at, work in enumerate(works) if (count := work.request.params.logprobs) is not None}
        if not asked:
            return None
        rows, buffers = upload(self._backend, list(asked)), self.step.buffers
        logits = buffers.logits.tensor[rows, :width]
        logprobs = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
        sampled = buffers.results.tensor[rows, 2 : 2 + width, None]
        tokens = torch.cat([sampled, logprobs.topk(min(max(asked.values()), logits.shape[-1])).indices], -1)
        values = logprobs.gather(-1, tokens)
        ranks = (logprobs > values[..., :1]).sum(-1) + 1
        return Scores({at: place for place, at in enumerate(asked)}, *map(self._to_host, (tokens, values, ranks)))

    def _to_host(self, tensor: Tensor) -> Tensor:
        return self._backend.pin(torch.empty(tensor.shape, dtype=tensor.dtype)).copy_(tensor, non_blocking=True)
