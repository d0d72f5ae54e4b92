"""Sizing the KV cache from what the weights, the tables, a pass and the graphs leave."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import hal
from specdec.config import EngineConfig
from specdec.engine.settings import Settings, shortened
from specdec.errors import SpecdecError
from specdec.models.decoder import Layer
from specdec.state.slots import Slots

log = logging.getLogger(__name__)

_SHORTEST_CONTEXT = 256  # a default context is cut to fit memory, but not below this
_BYTES_PER_GRAPH = 2**21
_SAMPLER_BYTES = 32  # for each logit


class MemoryBudget:
    """Working memory comes from shapes, not from a trial run: it is never negative and costs no start-up time."""

    def __init__(
        self, config: EngineConfig, backend: hal.Backend, settings: Settings, layers: Sequence[Layer], parameters: int
    ) -> None:
        """`layers` are the target's, then the drafter's. Refuses at once if even the least cache would not fit."""
        self._config, self._backend, self._settings = config, backend, settings
        self._before = backend.memory()
        item, shape = settings.dtype.itemsize, layers[0].shape
        self.weights = parameters * item
        self._block = sum(2 * x.shape.kv_heads * x.shape.head_size for x in layers) * settings.block_size * item

        def working(tokens: int, rows: int) -> int:
            channels = 12 * shape.hidden + 4 * shape.intermediate + 4 * shape.heads * shape.head_size
            return tokens * channels * max(item, 4) + rows * shape.vocabulary * _SAMPLER_BYTES

        rows = settings.max_num_seqs * (1 + settings.draft_tokens)
        graphed = max(settings.plan.sizes, default=0)
        count = 3 * len(settings.plan.sizes) + len(settings.prefill_buckets)
        self.graphs = working(max((graphed, *settings.prefill_buckets)), graphed) + count * _BYTES_PER_GRAPH
        tables = Slots.bytes_needed(settings.max_num_seqs, settings.capacity, shape.vocabulary)
        self._fixed = tables + rows * shape.vocabulary * item + working(settings.token_budget, rows) + self.graphs
        self._blocks(self.weights)

    def fit(self) -> Settings:
        """Once the weights are loaded: the settings with the cache's size, and a context that it can hold."""
        settings, before, now = self._settings, self._before, self._backend.memory()
        taken = before.free - now.free if before and now else self.weights
        if taken < 0:
            log.info("Free memory rose by %s while loading; going by the weights' own size.", size_text(-taken))
        blocks = self._blocks(max(taken, self.weights))
        if (tokens := blocks * settings.block_size) < settings.max_model_len:
            log.warning("max_model_len is %d, not %d: the KV cache holds no more.", tokens, settings.max_model_len)
            settings = shortened(settings, tokens)
        return replace(settings, num_blocks=blocks)

    def _blocks(self, weights: int) -> int:
        config, settings = self._config, self._settings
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
        available = min(self._before.free, int(self._before.total * config.memory_utilization))
        fitting = (available - weights - self._fixed) // self._block - settings.spare_blocks
        if fitting < least:
            cache = (least + settings.spare_blocks) * self._block
            raise SpecdecError(
                f"Too little memory: {size_text(weights + cache + self._fixed)} needed (weights {size_text(weights)}, "
                f"KV cache {size_text(cache)}, working memory and graphs {size_text(self._fixed)}) and "
                f"{size_text(available)} available at memory_utilization {config.memory_utilization:g}. Lower "
                "max_model_len, max_num_seqs or num_blocks, use a 16-bit dtype, or raise memory_utilization."
            )
        return min(wanted, fitting)


def size_text(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} bytes"
