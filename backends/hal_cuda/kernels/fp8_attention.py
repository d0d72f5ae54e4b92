"""Attention over an FP8 cache for many decoding requests, where Triton's kernel is bound by widening the entries."""

from pathlib import Path

import torch
from torch import Tensor

from hal import Batch, KVCache
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.nvrtc import Source, aligned
from hal_cuda.kernels.softmax import Softmax

_SOURCE = Source.of(Path(__file__).with_suffix(".cu"))
_SIZE, _MOST_ROWS, _WARPS = 128, 8, 4
_FEWEST_BLOCKS = 2  # for each processor, since a request's keys are not split among blocks


def takes(card: Card, queries: Tensor, cache: KVCache, batch: Batch, softmax: Softmax) -> bool:
    _, block_size, kv_heads, size = cache.keys.shape
    if softmax.sinks is not None or softmax.softcap is not None:
        return False
    pages = cache.scales and size == _SIZE and block_size % 16 == 0
    pages = pages and cache.keys.is_contiguous() and cache.values.is_contiguous()
    rows = queries.itemsize == 2 and not batch.spans and batch.width * queries.shape[1] <= _MOST_ROWS * kv_heads
    return bool(pages and rows) and len(batch.lengths) * kv_heads >= _FEWEST_BLOCKS * card.processors


def attention(card: Card, queries: Tensor, cache: KVCache, batch: Batch, softmax: Softmax) -> Tensor:
    (_, block_size, kv_heads, _), (requests, blocks) = cache.keys.shape, batch.block_table.shape
    out = queries.new_empty(len(queries), queries.shape[1] * _SIZE)
    card.launch_native(
        _SOURCE,
        (kv_heads, requests),
        *(aligned(queries), cache.keys, cache.values, batch.block_table.contiguous(), batch.lengths.contiguous()),
        *(out, blocks, *softmax.arguments(cache)[:2]),
        BFLOAT16=False,
        BFLOAT16_QUERIES=queries.dtype == torch.bfloat16,
        BLOCK_SIZE=block_size,
        KV_HEADS=kv_heads,
        GROUP=queries.shape[1] // kv_heads,
        WIDTH=batch.width,
        WARPS=_WARPS,
    )
    return out
