"""Attention for an eager pass whose long chunks read a copy of their keys, one bounded segment at a time."""

import torch
from torch import Tensor

from hal import Batch, KVCache, Spans
from hal_cuda.kernels import dense, gather, ragged
from hal_cuda.kernels.card import Card

_MOST_PAGED = 1023  # tokens of a chunk that reads its keys in place
SEGMENT_BYTES = 2**27


def takes(card: Card, size: int, dtype: torch.dtype) -> bool:
    return card.hopper and dtype.itemsize == 2 and dense.takes(size)


def attention(card: Card, queries: Tensor, cache: KVCache, batch: Batch, spans: Spans, scale: float) -> Tensor:
    if spans.host is None or spans.longest <= _MOST_PAGED:
        return ragged.attention(card, queries, cache, batch, spans, scale, None)
    out = ragged.attention(card, queries, cache, batch, spans, scale, None, _MOST_PAGED)
    masses = out.new_empty(queries.shape[:2], dtype=torch.float32)
    rows = dense.Rows(queries.contiguous(), None, out.view(queries.shape), masses, scale)
    segment = max(1, SEGMENT_BYTES // (2 * cache.keys[0, 0].numel() * queries.itemsize))
    tables = batch.block_table.contiguous()
    for request, chunk in gather.long_chunks(batch, spans.host, _MOST_PAGED).items():
        length = chunk.past + chunk.tokens
        for low in range(0, length, segment):
            high = min(low + segment, length)
            copies = (gather.by_index(card, each, tables[request], low, high) for each in (cache.keys, cache.values))
            dense.attend_chunk(card, rows, dense.Keys(*copies), chunk, low)
    return out
