"""A loaded model on one device, and the executor for an engine in the same process."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import hal
from specdec.drafters.base import DrafterSpec
from specdec.engine.executor import Depth, WorkerSpec
from specdec.engine.plan import StepPlan, StepResult
from specdec.errors import SpecdecError
from specdec.models.source import ModelSource
from specdec.worker.peers import Peers
from specdec.worker.runner import Runner
from specdec.worker.settings import Settings, most_forced, spelt


@dataclass(frozen=True)
class Worker:
    settings: Settings
    source: ModelSource
    drafter_spec: DrafterSpec
    backend: hal.Backend
    registry: hal.GraphRegistry
    runner: Runner
    peers: Peers
    weight_bytes: int  # the target's, as this rank holds them
    estimated_graph_bytes: int
    graph_bytes: int | None  # None where graphs are captured on first use, or memory is unknown

    def spec(self) -> WorkerSpec:
        settings, capabilities, drafter = self.settings, self.backend.capabilities, self.runner.step.drafter
        target = self.runner.step.model.reads().weights
        mixed = sorted({(graph.width, graph.tokens) for graph in settings.prompt_graphs if graph.decodes})
        depths = {
            depth: Depth(
                weight_bytes=target + (drafter.reads(settings.height(depth)).weights if depth else 0),
                graphed_requests=max(plan.sizes, default=0) // (1 + depth),
                mixes=not mixed or any(width == 1 + depth for width, _ in mixed),
                mixed_sizes=tuple(tokens for width, tokens in mixed if width == 1 + depth),
                tree_height=settings.trees.get(depth, 0),
                reach=settings.reaches[depth],
            )
            for depth, plan in settings.plans.items()
        }
        return WorkerSpec(
            backend=self.backend.name,
            dtype=spelt(settings.dtype),
            overlap=capabilities.overlap,
            overlap_undrafted=capabilities.overlap_undrafted,
            max_model_len=settings.max_model_len,
            max_num_seqs=settings.max_num_seqs,
            token_budget=settings.token_budget,
            block_size=settings.block_size,
            num_blocks=settings.num_blocks,
            cache_groups=settings.cache_layout.groups,
            snapshots=settings.snapshots if any(each.recurrent for each in self.runner.step.caches) else None,
            oversubscribed_blocks=capabilities.oversubscribed_blocks,
            prefix_caching=settings.prefix_caching,
            drafter=self.drafter_spec.method,
            cache_needs=drafter.needs,
            expects_acceptance=not (drafter.abstains or self.source.dummy),
            depths=depths,
            first_depth=settings.first_depth,
            target_bytes=target,
            forced_depths={
                depth: Depth(weight_bytes=target, graphed_requests=most_forced(depth, settings.token_budget))
                for depth in settings.forced_plans
            },
        )

    def stats(self) -> dict[str, Any]:
        settings, step, registry, layout = self.settings, self.runner.step, self.registry, self.settings.cache_layout
        return {
            **asdict(self.runner.counters),
            "tensor_parallel_size": self.peers.group.size,
            "model_impl": self.source.model_impl,
            "weight_bytes": self.weight_bytes,
            "cache_bytes": len(layout.groups) * settings.num_blocks * settings.block_size * layout.token_bytes,
            "step_bytes": (step.model.reads() + step.drafter.reads(settings.max_height)).as_json(),
            "graph_replays": registry.replays,
            "graphs": self.runner.graph_counts(),
            "capture_sizes": list(settings.plans[min(settings.plans)].sizes),
            "static_buffer_bytes": registry.static_buffer_bytes,
            "estimated_graph_bytes": self.estimated_graph_bytes,
            "graph_bytes": self.graph_bytes,
        }


class LocalExecutor:
    """An `Executor` whose one worker is in this process."""

    def __init__(self, worker: Worker) -> None:
        self._worker: Worker | None = worker
        self.spec = worker.spec()

    @property
    def worker(self) -> Worker:
        if self._worker is None:
            raise SpecdecError("This LLM is closed.")
        return self._worker

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        return self.worker.runner.submit(plan).result

    def stats(self) -> dict[str, Any]:
        return self.worker.stats()

    def check(self) -> None:
        """It has no worker to lose."""

    def on_loss(self, callback: Callable[[], None]) -> None:
        """It has no worker to lose."""

    def close(self) -> None:
        backend, registry, peers = self.worker.backend, self.worker.registry, self.worker.peers
        self._worker = None  # with it go the weights and the cache, so that the backend can give their memory back
        try:
            backend.fence()()
        finally:
            registry.close()
            peers.close()
        backend.close()
