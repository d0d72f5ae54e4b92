"""Sizing the KV cache from what the weights, the tables, a pass and the graphs leave."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

import torch

import hal
from specdec.config import EngineConfig
from specdec.drafters.base import Drafter
from specdec.errors import SpecdecError
from specdec.models.protocol import Model
from specdec.state.slots import Slots
from specdec.worker.masks import MASKING_BYTES
from specdec.worker.results import SCORED_ROWS, SCORING_BYTES
from specdec.worker.settings import Settings, shortened

log = logging.getLogger(__name__)

_SHORTEST_CONTEXT = 256  # a default context is cut to fit memory, but not below this
_BYTES_PER_GRAPH = 2**21
_FEWEST_SNAPSHOTS = 16  # of recurrent state, if memory allows
_SNAPSHOT_SHARE = 1 / 8  # the most that they take of the memory that is free for the cache


class MemoryBudget:
    """Working memory comes from shapes, not from a trial run: it is never negative and costs no start-up time."""

    def __init__(
        self,
        config: EngineConfig,
        memory: Callable[[], hal.Memory | None],
        settings: Settings,
        model: Model,
        drafter: Drafter,
        weight_bytes: int,
        image_bytes: int = 0,
    ) -> None:
        """Refuses at once if even the least cache would not fit."""
        self._config, self._memory, self._settings = config, memory, settings
        self._before = memory()
        layout, caches, vocabulary = settings.cache_layout, (model.caches, drafter.caches), model.arch.vocabulary
        self.weights, self._groups = weight_bytes, len(layout.groups)
        self._block = max(1, layout.token_bytes) * settings.block_size
        self.request_state = sum(each.state_bytes for each in caches)
        self._state = (settings.max_num_seqs + 1) * self.request_state
        self._snapshot = sum(each.snapshot_bytes for each in caches) if settings.prefix_caching else 0

        item = settings.dtype.itemsize
        # A drafter reads after the target, beside the taps and their concatenation.
        values = max(model.activations(), drafter.activations()) + (1 + 2 * len(drafter.taps)) * model.arch.hidden

        def working(tokens: int, rows: int) -> int:
            """Of a pass that gives `rows` of logits. The allocator may keep the layers' memory beside the sampler's."""
            logits = rows * (vocabulary * (item + settings.sampler_bytes) + model.caches.pending_bytes)
            return tokens * values * settings.activation_bytes + logits + settings.workspace_bytes

        # A block drafter runs its whole block at any depth.
        graphs = 2 * [
            (size // (1 + depth) * (1 + max(depth, settings.reaches[depth])), size)
            for depth, plan in settings.plans.items()
            for size in plan.sizes
        ]
        graphs += [(graph.tokens, graph.decodes * graph.width + graph.chunks) for graph in settings.prompt_graphs]
        self.graphs = max((working(*graph) for graph in graphs), default=0)
        self.graphs += len(graphs) * (1 + len(settings.promises)) * _BYTES_PER_GRAPH
        rows, blocks = _most_rows(settings), min(filter(None, settings.reaches.values()), default=0)
        self.working = (
            Slots.bytes_needed(settings.max_num_seqs, settings.capacity, vocabulary, self._groups)
            + settings.result_rows * (1 + settings.max_height) * vocabulary * item
            + working(max(settings.pass_tokens, settings.max_num_seqs * blocks), rows)
            + min(rows, SCORED_ROWS) * vocabulary * SCORING_BYTES
            + rows * vocabulary * (item + MASKING_BYTES)
            + self.graphs
            + image_bytes
        )
        self._sizes(self._before.free if self._before else 0)

    def fit(self, least: Callable[[int], int]) -> Settings:
        """Once the weights are loaded: the settings with the cache's size, and a context that it can hold.

        `least` turns this rank's count into the one that all ranks use.
        """
        settings, before, now = self._settings, self._before, self._memory()
        if before and now and (risen := now.free - before.free) > 0:
            log.info("Free memory rose by %s while loading; going by the first reading.", size_text(risen))
        blocks, snapshots = self._sizes(min(before.free, now.free + self.weights) if before and now else 0)
        blocks, snapshots = least(blocks), least(snapshots) if self._snapshot else 0
        if (tokens := self._context(blocks)) < settings.max_model_len:
            log.warning("max_model_len is %d, not %d: the KV cache holds no more.", tokens, settings.max_model_len)
            settings = shortened(settings, tokens)
        if self._snapshot and not snapshots:
            log.warning("No prefix will be shared: there is no memory left for a copy of the recurrent state.")
        return replace(settings, num_blocks=blocks, snapshots=snapshots)

    def cache_bytes(self, blocks: int) -> int:
        """With this many for each cache group, and the recurrent state."""
        return (blocks * self._groups + self._settings.spare_blocks) * self._block + self._state

    def _sizes(self, free: int) -> tuple[int, int]:
        """Blocks for each cache group, and snapshots. `free` counts the weights' own memory as free."""
        config, settings, weights = self._config, self._settings, self.weights
        per_request = self.blocks_for(settings.max_model_len)
        least = per_request if config.max_model_len else min(per_request, self.blocks_for(_SHORTEST_CONTEXT))
        if config.num_blocks and (held := self._context(config.num_blocks)) < (config.max_model_len or 2):
            raise SpecdecError(
                f"num_blocks {config.num_blocks} holds {held} tokens, but one request of max_model_len "
                f"{settings.max_model_len} needs {per_request} blocks. Raise one or lower the other."
            )
        wanted = config.num_blocks or settings.max_num_seqs * -(-settings.max_model_len // settings.block_size)
        least = config.num_blocks or least
        snapshots = max(_FEWEST_SNAPSHOTS, settings.max_num_seqs) if self._snapshot else 0
        if self._before is None:
            return wanted, snapshots
        available, block = min(free, int(self._before.total * config.memory_utilization)), self._groups * self._block
        cache = self.cache_bytes(least)
        if (spare := available - weights - self.working - cache) < 0:
            raise SpecdecError(
                f"Too little memory: {size_text(weights + cache + self.working)} needed (weights {size_text(weights)}, "
                f"cache {size_text(cache)}, working memory and graphs {size_text(self.working)}) and "
                f"{size_text(available)} available at memory_utilization {config.memory_utilization:g}. Lower "
                "max_model_len, max_num_seqs, max_num_batched_tokens or num_blocks, use a 16-bit dtype or "
                "quantization, or raise memory_utilization."
            )
        snapshots = min(snapshots, int(spare * _SNAPSHOT_SHARE) // max(1, self._snapshot))
        return min(wanted, least + (spare - snapshots * self._snapshot) // block), snapshots

    def blocks_for(self, tokens: int) -> int:
        return self._settings.cache_layout.blocks_for(tokens, self._settings.block_size, self._settings.max_reach)

    def _context(self, blocks: int) -> int:
        """The longest, up to `max_model_len`, that `blocks` hold."""
        return bisect_right(range(1, self._settings.max_model_len + 1), blocks, key=self.blocks_for)


def _most_rows(settings: Settings) -> int:
    """Of logits, in an eager pass. Where the shallowest has a graph, a deeper draft is chosen only with one."""
    rows, first = 0, min(settings.plans)
    covered = settings.plans[first].padded(settings.max_num_seqs * (1 + first))
    for depth, plan in settings.plans.items():
        deep = depth > first and covered
        decodes = max(plan.sizes, default=0) // (1 + depth) if deep else settings.max_num_seqs
        rows = max(rows, decodes * depth + settings.max_num_seqs)
    return min(rows, settings.token_budget)


def is_out_of_memory(error: Exception) -> bool:
    """torch's host allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def size_text(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} bytes"
