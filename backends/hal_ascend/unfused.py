"""The reference attention, for calls that the kernel cannot make, on as little of the cache at once as will do."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import hal
from hal.ops.arithmetic import SCORES_AT_ONCE
from hal_ascend.limits import BLOCK_SIZE

_KEYS_AT_ONCE = 2**24  # elements, unless one request has more
# The reference holds up to five float32 copies of the keys or values that it reads, and as many of its scores.
_BYTES_EACH = 5 * 4


def attention(
    attend: Callable[[Tensor, hal.KVCache, hal.Batch], Tensor],
    queries: Tensor,
    cache: hal.KVCache,
    batch: hal.Batch,
    window: int | None,
    recording: bool,
) -> Tensor:
    """`attend` for a few requests at a time. A graph serves any lengths, so only outside one do they cut the table."""
    if not recording and batch.mirror is not None:
        batch = replace(batch, block_table=batch.block_table[:, : -(-max(batch.host_lengths()) // BLOCK_SIZE)])
    if window is not None:
        batch = _window_alone(batch, window)
    count = max(1, _KEYS_AT_ONCE // (batch.block_table.shape[1] * cache.keys[0].numel()))
    tokens = (each.split(count * batch.width) for each in (queries, batch.cache_slots))
    parts = [
        attend(rows, cache, hal.Batch(batch.width, table, lengths, slots))
        for rows, slots, table, lengths in zip(
            *tokens, batch.block_table.split(count), batch.lengths.split(count), strict=True
        )
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def working_bytes(shape: tuple[int, int, int], workload: hal.Workload) -> int:
    """About the most that `attention` holds, at these heads, KV heads and head size."""
    heads, kv_heads, size = shape
    capacity = (workload.max_model_len // BLOCK_SIZE + 2) * BLOCK_SIZE
    one = capacity * kv_heads * size
    keys = min(workload.max_num_seqs * one, max(one, _KEYS_AT_ONCE))
    scores = min(max(workload.max_num_batched_tokens, workload.max_num_seqs) * heads * capacity, SCORES_AT_ONCE)
    return (keys + scores) * _BYTES_EACH


def _window_alone(batch: hal.Batch, window: int) -> hal.Batch:
    """`batch` with only the blocks that its windows reach."""
    table, reach = batch.block_table, window + batch.width - 1
    first = (batch.lengths - reach).clamp(min=0) // BLOCK_SIZE
    columns = first[:, None] + torch.arange(min(table.shape[1], -(-reach // BLOCK_SIZE) + 1), device=table.device)
    table = table.gather(1, columns.clamp(max=table.shape[1] - 1))
    return hal.Batch(batch.width, table, batch.lengths - first * BLOCK_SIZE, batch.cache_slots)
