"""One attention layer's keys and values, in the paged cache."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

import hal
from specdec.models.caches import CacheSpec, LayerCache
from specdec.models.layers.rotary import Rotation
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch, Segment


class PagedCache(LayerCache):
    cache: hal.KVCache

    def allocate_pages(self, blocks: int, block_size: int) -> None:
        context = self._context
        self._use(context.ops.new_cache((blocks, block_size, *self._entry), self._cache_dtype, context.device))

    def share_pages(self, owner: LayerCache) -> None:
        self._use(owner.cache)

    def _plan_cache(self, weights: Weights, prefix: str, shape: tuple[int, int, int], window: int | None) -> None:
        """`prefix` is the attention module's, and `shape` is this rank's heads, KV heads and head size."""
        self._context, self._entry = weights.context, shape[1:]
        self._scales = _cache_scales(weights, prefix) if weights.context.fp8_cache else None
        self._cache_dtype = torch.float8_e4m3fn if self._scales else weights.context.dtype
        size = 2 * shape[1] * shape[2] * self._cache_dtype.itemsize
        self.cache_spec = CacheSpec(token_bytes=size, window=window, attention_op="attention", attention_shape=shape)
        self.cache_reads = Reads(0, Counter({window: size}))

    def _store(
        self, qkv: Tensor, rotary: Rotation, batch: ForwardBatch, norms: tuple[hal.Norm, hal.Norm] | None = None
    ) -> Tensor:
        """`Ops.rope_cache`, for every segment."""
        ops = self._context.ops

        def write(segment: Segment, rows: Tensor, cos_sin: Tensor) -> Tensor:
            paged = segment.paged[self.group]
            return ops.rope_cache(rows, cos_sin, self.cache, paged, norms, **rotary.keywords(paged))

        return batch.writer.each(write, qkv, rotary.cos_sin)

    def _use(self, cache: hal.KVCache) -> None:
        """Layers that share pages keep their own scales."""
        self.cache = replace(cache, scales=self._scales) if self._scales else cache
        self.pages = cache.keys, cache.values


def _cache_scales(weights: Weights, prefix: str) -> tuple[float, float]:
    weights.context.features.offers("fp8_cache")  # loading refuses a backend that does not
    return weights.cache_scale(f"{prefix}.k_scale"), weights.cache_scale(f"{prefix}.v_scale")
