"""Attention for an eager pass whose long chunks read a copy of their keys, one bounded segment at a time."""

import torch
from torch import Tensor

from hal import Batch, KVCache, Spans
from hal_cuda.kernels import cudnn, dense, gather, ragged
from hal_cuda.kernels.card import Card

ENABLED = True
WITH_CUDNN = False  # whether cuDNN takes the whole blocks of a chunk's past
_MOST_PAGED = 1023  # tokens of a chunk that reads its keys in place
_SEGMENT_BYTES = 2**27


def takes(card: Card, size: int, dtype: torch.dtype) -> bool:
    return ENABLED and card.hopper and dtype.itemsize == 2 and dense.takes(size)


def workspace_bytes(heads: int, size: int) -> int:
    return _SEGMENT_BYTES + (cudnn.workspace_bytes(heads, size) if WITH_CUDNN else 0)


def attention(card: Card, queries: Tensor, cache: KVCache, batch: Batch, spans: Spans, scale: float) -> Tensor:
    if spans.host is None or spans.longest <= _MOST_PAGED:
        return ragged.attention(card, queries, cache, batch, spans, scale, None)
    out = ragged.attention(card, queries, cache, batch, spans, scale, None, _MOST_PAGED)
    masses = out.new_empty(queries.shape[:2], dtype=torch.float32)
    rows = dense.Rows(queries.contiguous(), None, out.view(queries.shape), masses, scale)
    segment = max(1, _SEGMENT_BYTES // (2 * cache.keys[0, 0].numel() * queries.itemsize))
    tables = batch.block_table.contiguous()

    def copied(request: int, low: int, high: int) -> dense.Keys:
        keys, values = (gather.by_index(card, each, tables[request], low, high) for each in (cache.keys, cache.values))
        return dense.Keys(keys, values)

    def attend(request: int, chunk: dense.Chunk, start: int) -> None:
        length = chunk.past + chunk.tokens
        for low in range(start, length, segment):
            dense.attend_chunk(card, rows, copied(request, low, min(low + segment, length)), chunk, low)

    for request, (begin, count, past) in gather.long_chunks(batch, spans.host, _MOST_PAGED).items():
        while WITH_CUDNN and count >= cudnn.TOKENS and segment >= cudnn.KEYS:
            whole = past // cudnn.KEYS * cudnn.KEYS
            for low in range(0, whole, cudnn.KEYS):
                cudnn.attend_block(card, rows, copied(request, low, low + cudnn.KEYS), begin, low)
            attend(request, dense.Chunk(begin, cudnn.TOKENS, past), whole)
            begin, count, past = begin + cudnn.TOKENS, count - cudnn.TOKENS, past + cudnn.TOKENS
        if count:
            attend(request, dense.Chunk(begin, count, past), 0)
    return out
