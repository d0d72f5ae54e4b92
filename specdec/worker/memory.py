"""Sizing the KV cache from what the weights, the tables, a pass and the graphs leave."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

import hal
from specdec.config import EngineConfig
from specdec.drafters.base import Drafter
from specdec.errors import SpecdecError
from specdec.models.protocol import Model
from specdec.state.slots import Slots
from specdec.worker.settings import Settings, shortened

log = logging.getLogger(__name__)

_SHORTEST_CONTEXT = 256  # a default context is cut to fit memory, but not below this
_BYTES_PER_GRAPH = 2**21
_SAMPLER_BYTES = 32  # for each logit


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
        vocabulary, self.weights = model.arch.vocabulary, weight_bytes
        self._block = max(1, model.caches.token_bytes + drafter.caches.token_bytes) * settings.block_size
        self._state = (settings.max_num_seqs + 1) * (model.caches.state_bytes + drafter.caches.state_bytes)

        def working(tokens: int, rows: int) -> int:
            return tokens * model.activation_bytes() + rows * vocabulary * _SAMPLER_BYTES + settings.workspace_bytes

        rows = settings.max_num_seqs * (1 + settings.max_depth)
        sizes = [size for plan in settings.plans.values() for size in plan.sizes]
        graphed, count = max(sizes, default=0), 2 * len(sizes) + len(settings.prefill_buckets)
        self.graphs = working(max((graphed, *settings.prefill_buckets)), graphed) if count else 0
        self.graphs += graphed * model.caches.pending_bytes + count * (1 + len(settings.promises)) * _BYTES_PER_GRAPH
        tables = Slots.bytes_needed(settings.max_num_seqs, settings.capacity, vocabulary)
        self._fixed = (
            tables
            + rows * vocabulary * settings.dtype.itemsize
            + working(settings.token_budget, min(rows, settings.token_budget))
            + self.graphs
            + image_bytes
        )
        self._blocks(self._before.free if self._before else 0)

    def fit(self, least: Callable[[int], int]) -> Settings:
        """Once the weights are loaded: the settings with the cache's size, and a context that it can hold.

        `least` turns this rank's count of blocks into the one that all ranks use.
        """
        settings, before, now = self._settings, self._before, self._memory()
        if before and now and (risen := now.free - before.free) > 0:
            log.info("Free memory rose by %s while loading; going by the first reading.", size_text(risen))
        blocks = least(self._blocks(min(before.free, now.free + self.weights) if before and now else 0))
        if (tokens := blocks * settings.block_size) < settings.max_model_len:
            log.warning("max_model_len is %d, not %d: the KV cache holds no more.", tokens, settings.max_model_len)
            settings = shortened(settings, tokens)
        return replace(settings, num_blocks=blocks)

    def _blocks(self, free: int) -> int:
        """`free` counts the weights' own memory as free."""
        config, settings, weights = self._config, self._settings, self.weights
        per_request = -(-settings.max_model_len // settings.block_size)
        least = per_request if config.max_model_len else min(per_request, -(-_SHORTEST_CONTEXT // settings.block_size))
        if config.num_blocks and (held := config.num_blocks * settings.block_size) < (config.max_model_len or 2):
            raise SpecdecError(
                f"num_blocks {config.num_blocks} holds {held} tokens, but one request of max_model_len "
                f"{settings.max_model_len} needs {per_request} blocks. Raise one or lower the other."
            )
        wanted, least = config.num_blocks or settings.max_num_seqs * per_request, config.num_blocks or least
        if self._before is None:
            return wanted
        available = min(free, int(self._before.total * config.memory_utilization))
        fitting = (available - weights - self._fixed - self._state) // self._block - settings.spare_blocks
        if fitting < least:
            cache = (least + settings.spare_blocks) * self._block + self._state
            raise SpecdecError(
                f"Too little memory: {size_text(weights + cache + self._fixed)} needed (weights {size_text(weights)}, "
                f"cache {size_text(cache)}, working memory and graphs {size_text(self._fixed)}) and "
                f"{size_text(available)} available at memory_utilization {config.memory_utilization:g}. Lower "
                "max_model_len, max_num_seqs, max_num_batched_tokens or num_blocks, use a 16-bit dtype, or raise "
                "memory_utilization."
            )
        return min(wanted, fitting)


def is_out_of_memory(error: Exception) -> bool:
    """torch's host allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def size_text(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} bytes"
