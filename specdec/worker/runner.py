"""Queuing a plan on the device: padding to a graph, filling the buffers, and starting the results' copy back."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

import hal
from hal import GraphType
from specdec.engine.plan import Chunk, StepPlan
from specdec.state.slots import promises_of
from specdec.worker import packing
from specdec.worker.results import PassResults, QueuedStep
from specdec.worker.settings import Settings
from specdec.worker.step import Step


@dataclass
class StepCounters:
    decode_steps: int = 0
    steps_per_depth: list[int] = field(default_factory=list)
    eager_decode_steps: int = 0


class Runner:
    def __init__(self, backend: hal.Backend, registry: hal.GraphRegistry, step: Step, settings: Settings) -> None:
        self._backend, self._registry, self._settings = backend, registry, settings
        self.step, self.counters = step, StepCounters(steps_per_depth=[0] * (1 + settings.max_depth))
        self._may_narrow = step.drafter.abstains and backend.capabilities.free_reads
        shapes = {(size // (1 + depth), 1 + depth) for depth, plan in settings.plans.items() for size in plan.sizes}
        narrow = {(requests, 1) for requests, _ in shapes if self._may_narrow}
        for graph_type, run, sizes in (
            (GraphType.TARGET, step.verify, sorted(shapes | narrow)),
            (GraphType.DRAFT, step.draft, sorted(shape for shape in shapes if shape[1] > 1)),
            (GraphType.PREFILL, step.prefill, [(1, bucket) for bucket in settings.prefill_buckets]),
        ):
            registry.register(graph_type, run, sizes)
            for promise in settings.promises:
                registry.register(_variant(graph_type, promise), partial(run, promise=promise), sizes)
        self._promises: dict[int, tuple[str, ...]] = {}  # by slot

    def submit(self, plan: StepPlan) -> QueuedStep:
        """Queue everything, and wait for nothing."""
        with torch.inference_mode(False):
            captures, depth, passes = self._registry.captures, 0, []
            if plan.wiped_blocks:
                self.step.wipe(hal.Backend.upload(self._backend, plan.wiped_blocks))
            for admission in plan.admissions:
                self.step.admit(admission)
                self._promises[admission.slot] = promises_of(admission.params)
            self.step.slots.map_blocks(plan.new_blocks)
            for chunks, width in packing.in_turns(plan.catch_ups, self._settings.token_budget):
                self._write_chunks(chunks)
                self.step.catch_up(len(chunks), width)
            if plan.decode_slots:
                depth = self._decode(plan)
                passes.append(self._results(plan, plan.decode_slots, 1 + depth))
            if plan.prefills:
                passes += self._prefill(plan)
            if self.step.images:
                self.step.images.release(plan.prefills)
            return QueuedStep(passes, self._backend.fence(), depth, self._registry.captures != captures)

    def _decode(self, plan: StepPlan) -> int:
        """Returns the depth that was verified."""
        real, depth, width = len(plan.decode_slots), plan.depth, 1 + plan.depth
        padded = (self._settings.plans[depth].padded(real * width) or real * width) // width
        self._write_rows(plan.decode_slots, plan.decode_starts, padded)
        if depth:
            self._registry.run(self._type(GraphType.DRAFT, plan.decode_slots), padded, width, real)
            if self._may_narrow and not self.step.buffers.draft_lengths.view(real).any():
                depth = 0
        graphed = self._registry.run(self._type(GraphType.TARGET, plan.decode_slots), padded, 1 + depth, real)
        self.counters.decode_steps += 1
        self.counters.steps_per_depth[depth] += 1
        self.counters.eager_decode_steps += not graphed
        return depth

    def _prefill(self, plan: StepPlan) -> Iterator[PassResults]:
        buckets, budget = self._settings.prefill_buckets, self._settings.token_budget
        shared = [chunk for chunk in plan.prefills if not chunk.alone]
        passes = packing.bucketed(shared, buckets) if buckets else packing.grouped(shared, budget)
        for chunks, width in (*passes, *(([chunk], chunk.count) for chunk in plan.prefills if chunk.alone)):
            self._write_chunks(chunks)
            if self.step.images:
                self.step.images.write(chunks, width)
            slots = [chunk.slot for chunk in chunks]
            self._registry.run(self._type(GraphType.PREFILL, slots), len(chunks), width)
            yield self._results(plan, slots, 1)

    def _type(self, graph_type: GraphType, slots: Sequence[int]) -> Hashable:
        """The variant with the shortest sampler that serves all of `slots`."""
        for promise in self._settings.promises:
            if all(promise in self._promises[slot] for slot in slots):
                return _variant(graph_type, promise)
        return graph_type

    def _write_chunks(self, chunks: Sequence[Chunk]) -> None:
        starts = [chunk.start for chunk in chunks]
        self._write_rows([chunk.slot for chunk in chunks], starts, len(chunks))
        self.step.buffers.chunk_starts.write(starts, len(chunks))
        self.step.buffers.chunk_lengths.write([chunk.count for chunk in chunks], len(chunks))

    def _write_rows(self, slots: list[int], starts: list[int], padded: int) -> None:
        self.step.buffers.slots.write(slots, padded)
        if not self._backend.capabilities.overlap:
            self.step.buffers.mirror.write(starts, padded)

    def _results(self, plan: StepPlan, slots: Sequence[int], width: int) -> PassResults:
        return PassResults(self._backend, self.step.buffers, slots, width, plan.logprobs)


def _variant(graph_type: GraphType, promise: str) -> str:
    return f"{promise}_{graph_type.value}"
