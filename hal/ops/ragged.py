"""The reference for ragged passes: spread the tokens over a rectangle, run the rectangle's op, and gather its rows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hal.ops.types import Batch, Spans


def attend(op: Callable[..., Tensor], batch: Batch, spans: Spans, *per_token: Tensor, axis: int = 0) -> Tensor:
    """`op(*per_token, batch)`. Each request's tokens end its row of the rectangle, so that its length holds."""
    rectangle = replace(batch, spans=None)
    return _through(lambda *rows: op(*rows, rectangle), spans, spans.offsets[1:] - spans.longest, per_token, axis)


def recur(op: Callable[..., Tensor], spans: Spans, *per_token: Tensor) -> Tensor:
    """`op(*per_token)`. Each request's tokens begin its row of the rectangle, and the rest are not kept."""
    return _through(op, spans, spans.offsets[:-1], per_token, 0)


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
