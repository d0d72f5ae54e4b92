"""The engine's loop: schedule, launch, collect."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from specdec.engine.blocks import BlockPool
from specdec.engine.depth import DepthChooser
from specdec.engine.request import Request
from specdec.engine.scheduler import Policy, Scheduler, Work
from specdec.engine.stats import Counters
from specdec.errors import SpecdecError
from specdec.outputs import Logprob
from specdec.worker.loading import Loaded, unload
from specdec.worker.runner import Launch, Scores


class Engine:
    """Any thread may call it. After an error or an interrupt it drops all requests and is ready for new ones."""

    _in_flight: Launch | None
    _live: set[Request]

    def __init__(self, loaded: Loaded) -> None:
        self._loaded: Loaded | None = loaded
        self.settings, drafter, count = loaded.settings, loaded.runner.step.drafter, loaded.settings.max_depth
        self._policy = Policy(
            max_num_seqs=self.settings.max_num_seqs,
            token_budget=self.settings.token_budget,
            block_size=self.settings.block_size,
            prefix_caching=self.settings.prefix_caching,
            lag=drafter.lag,
            peek=drafter.peek,
            misses=drafter.misses,
        )
        target = loaded.runner.step.model.reads().weights
        floors = {depth: target + (drafter.reads(depth).weights if depth else 0) for depth in self.settings.plans}
        self._chooser, self._last_done = DepthChooser(floors, self.settings.first_depth), 0.0
        self._counters = Counters(
            drafted_per_position=[0] * count, accepted_per_position=[0] * count, steps_per_depth=[0] * (1 + count)
        )
        self._watch_acceptance = count > 0 and not drafter.abstains and not loaded.source.dummy
        self._lock, self._busy = threading.RLock(), False
        self._unwanted: list[Request] = []
        self._start_afresh()

    @property
    def loaded(self) -> Loaded:
        if self._loaded is None:
            raise SpecdecError("This LLM is closed.")
        return self._loaded

    def add(self, requests: Iterable[Request]) -> None:
        with self._whole():
            for request in requests:
                self._live.add(request)
                self.scheduler.add(request)
                self._counters.prompt_tokens += request.prompt_length

    def abort(self, requests: Iterable[Request]) -> None:
        """Free what these requests hold, at once. Finished ones are left as they are.

        The collector may close an abandoned stream in the middle of a step. That abort waits for the step's end.
        """
        if unfinished := [request for request in requests if request in self._live]:
            with self._lock:
                self._unwanted += unfinished
                if self._loaded and not self._busy:
                    with self._whole():
                        self._drop_unwanted()

    def step(self) -> None:
        """Run one step. Where the device allows, it is only queued, and the step before it is the one read."""
        with self._whole() as loaded, torch.inference_mode(False):
            # With nothing running, the step only reads prompts, and the batch that it starts is the one to plan for.
            running = len(self.scheduler.running) or min(len(self.scheduler.waiting), self.settings.max_num_seqs) or 1
            behind = self.scheduler.behind
            ahead = self.scheduler.ahead if behind else 0
            depth = self._chooser.choose(running, self.settings.depths(running), behind, ahead)
            schedule = self.scheduler.schedule(depth)
            self._counters.preemptions += schedule.preemptions
            self._counters.prefix_cache_hit_tokens += schedule.cached_tokens
            launch = loaded.team.launch(loaded.runner, schedule) if schedule.decodes or schedule.prefills else None
            if launch and schedule.decodes:
                self._counters.decode_steps += 1
                self._counters.eager_decode_steps += not launch.passes[0].graphed
                self._counters.steps_per_depth[launch.passes[0].depth or 0] += 1
            if loaded.backend.capabilities.overlap:
                launch, self._in_flight = self._in_flight, launch
            if launch:
                self._collect(launch)

    def stats(self) -> dict[str, Any]:
        with self._lock:
            loaded, settings = self.loaded, self.settings
            reads = loaded.runner.step.model.reads() + loaded.runner.step.drafter.reads(settings.max_depth)
            return {
                "backend": loaded.backend.name,
                "dtype": str(settings.dtype).removeprefix("torch."),
                "tensor_parallel_size": loaded.team.group.size,
                "drafter": loaded.method,
                "num_speculative_tokens": "auto" if len(settings.plans) > 1 else settings.max_depth,
                "max_model_len": settings.max_model_len,
                "max_num_seqs": settings.max_num_seqs,
                **asdict(self._counters),
                "step_bytes": reads.in_bytes(settings.dtype.itemsize),
                "graph_replays": loaded.registry.replays,
                "graphs": {kind: count for kind, count in loaded.registry.counts().items() if count},
                "capture_sizes": list(settings.plans[min(settings.plans)].sizes),
                "static_buffer_bytes": loaded.registry.static_buffer_bytes,
                "estimated_graph_bytes": loaded.estimated_graph_bytes,
                "graph_bytes": loaded.graph_bytes,
                "num_blocks": settings.num_blocks,
                "free_blocks": self.scheduler.pool.free,
            }

    def close(self) -> None:
        with self._lock:
            if self._loaded is None:
                return
            self._drop_all()
            backend, registry, team = self._loaded.backend, self._loaded.registry, self._loaded.team
            self._loaded = None
            unload(backend, registry, team)

    def _collect(self, launch: Launch) -> None:
        launch.wait()
        # A step that was queued behind another began when that one ended.
        began, self._last_done = max(launch.began, self._last_done), time.perf_counter()
        for queued in launch.passes:
            rows = queued.results.tolist()
            if queued.depth is not None and len(self.settings.plans) > 1:
                accepted, seconds = [row[0] - 1 for row in rows if row[0]], self._last_done - began
                self._chooser.observe(
                    queued.depth, len(rows), accepted, seconds if launch.typical else None, launch.caught_up
                )
            for at, (work, row) in enumerate(zip(queued.works, rows, strict=True)):
                if work.request.placement is work.placement:  # else it ended or was preempted meanwhile
                    self._deliver(work, queued.depth is not None, row, queued.scores, at)
        if self._watch_acceptance:
            self._watch_acceptance = not self._counters.warn_of_low_acceptance(self.loaded.method)

    def _deliver(self, work: Work, decoded: bool, row: list[int], scores: Scores | None, at: int) -> None:
        request, (committed, drafted, *sampled) = work.request, row
        if decoded and not committed:  # It would never finish, and the loop would never end.
            raise RuntimeError(f"Backend {self.loaded.backend.name!r} is faulty: a decode step committed no token.")
        before = len(request.tokens)
        for column, token in enumerate(sampled[:committed]):
            if scores and request.params.logprobs is not None:
                request.logprobs.append(self._logprobs(scores, scores.rows[at], column, request.params.logprobs))
            request.append(token)
            if request.finish_reason:  # only the host sees stop strings
                break
        added = len(request.tokens) - before
        self._counters.generated_tokens += added
        if decoded:
            drafted = min(drafted, request.limit - before - 1)  # drafts past the limit never had a chance
            request.drafted += drafted
            request.accepted += added - 1
            request.decode_steps += 1
            self._counters.count_draft(drafted, added - 1)
        self.scheduler.complete(work, decoded)
        if added:
            request.on_update(request)
        if request.finish_reason:
            self._live.discard(request)

    def _logprobs(self, scores: Scores, row: int, column: int, alternatives: int) -> dict[int, Logprob]:
        tokens, values = (table[row, column, : 1 + alternatives].tolist() for table in (scores.tokens, scores.values))
        ranks, tokenizer = [int(scores.ranks[row, column]), *range(1, len(tokens))], self.loaded.source.tokenizer
        return {
            token: Logprob(value, rank, tokenizer.spell(token) if tokenizer else "")
            for token, value, rank in zip(tokens, values, ranks, strict=True)
        }

    @contextmanager
    def _whole(self) -> Iterator[Loaded]:
        """An interrupt can land anywhere, so no bookkeeping is trusted after one, the prefix cache included."""
        with self._lock:
            loaded = self.loaded
            try:
                self._busy = True
                yield loaded
                self._drop_unwanted()
            except BaseException:
                self._drop_all()
                raise
            finally:
                self._busy = False

    def _drop_unwanted(self) -> None:
        while self._unwanted:
            if (request := self._unwanted.pop()) in self._live:
                self.scheduler.remove(request)
                self._drop(request)

    def _drop_all(self) -> None:
        dropped = self._live
        self._start_afresh()
        for request in dropped:
            self._drop(request)

    def _drop(self, request: Request) -> None:
        self._live.discard(request)
        request.placement = None
        request.finish("abort")
        request.on_update(request)

    def _start_afresh(self) -> None:
        pool = BlockPool(self.settings.num_blocks, self.loaded.backend.capabilities.oversubscribed_blocks)
        self.scheduler = Scheduler(self._policy, pool)
        self._in_flight, self._live = None, set()
