"""The reference for ragged passes: spread the tokens over a rectangle, run the rectangle's op, and gather its rows.

Where the host knows that the rectangle would be mostly padding, each request gets a call of its own instead.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from hal.ops.types import Batch, Spans


def attend(op: Callable[..., Tensor], batch: Batch, spans: Spans, *per_token: Tensor, axis: int = 0) -> Tensor:
    """`op(*per_token, batch)`. Each request's tokens end its row of the rectangle, so that its length holds."""
    rectangle = replace(batch, spans=None)

    def alone(request: slice, rows: slice, *parts: Tensor) -> Tensor:
        mirror = None if batch.mirror is None else batch.mirror[request]
        tables = batch.block_table[request], batch.lengths[request], batch.cache_slots[rows]
        return op(*parts, Batch(rows.stop - rows.start, *tables, mirror, batch.mirror_offset))

    if offsets := _uneven(spans):
        return _one_by_one(alone, offsets, per_token, axis)
    return _through(lambda *rows: op(*rows, rectangle), spans, spans.offsets[1:] - spans.longest, per_token, axis)


def recur(op: Callable[..., Tensor], spans: Spans, slots: Tensor, kept: Tensor | None, *per_token: Tensor) -> Tensor:
    """`op(*per_token, slots=, kept=)`. Each request's tokens begin its row of the rectangle; the rest are not kept."""

    def alone(request: slice, rows: slice, *parts: Tensor) -> Tensor:
        return op(*parts, slots=slots[request], kept=None if kept is None else kept[request])

    if offsets := _uneven(spans):
        return _one_by_one(alone, offsets, per_token, 0)
    return _through(lambda *rows: op(*rows, slots=slots, kept=kept), spans, spans.offsets[:-1], per_token, 0)


def _uneven(spans: Spans) -> tuple[int, ...] | None:
    """The host's offsets, if they would fill less than half of the rectangle."""
    offsets = spans.host
    return offsets if offsets and 0 < 2 * (offsets[-1] - offsets[0]) < (len(offsets) - 1) * spans.longest else None


def _one_by_one(
    op: Callable[..., Tensor], offsets: tuple[int, ...], per_token: tuple[Tensor, ...], axis: int
) -> Tensor:
    results = [
        op(slice(at, at + 1), slice(start, end), *(x.narrow(axis, start, end - start) for x in per_token))
        for at, (start, end) in enumerate(pairwise(offsets))
        if end > start
    ]
    outside = offsets[0], per_token[0].shape[axis] - offsets[-1]
    return torch.nn.functional.pad(torch.cat(results, axis), (0, 0) * (results[0].ndim - axis - 1) + outside)


def _through(
    op: Callable[..., Tensor], spans: Spans, firsts: Tensor, per_token: tuple[Tensor, ...], axis: int
) -> Tensor:
    """`firsts` is the token that each row of the rectangle starts at. Cells outside a span repeat its edge."""
    offsets, width, tokens = spans.offsets.long(), spans.longest, per_token[0].shape[axis]
    cells = firsts[:, None] + torch.arange(width, device=offsets.device)
    cells = torch.minimum(torch.maximum(cells, offsets[:-1, None]), offsets[1:, None] - 1).clamp(min=0)
    result = op(*(x.index_select(axis, cells.flatten()) for x in per_token))
    token = torch.arange(tokens, device=offsets.device)
    request = (token[:, None] >= offsets[1:-1]).sum(1)
    owned = (token >= offsets[0]) & (token < offsets[-1])
    rows = result.index_select(axis, torch.where(owned, request * width + token - firsts[request], 0))
    return torch.where(owned.view(-1, *[1] * (rows.ndim - axis - 1)), rows, 0)
