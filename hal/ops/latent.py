"""The reference ops of latent attention."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hal.ops import masks, ragged
from hal.ops.arithmetic import SCORES_AT_ONCE, normalise, rotate, wide
from hal.ops.types import Batch, LatentCache, Norm

_ROWS_AT_ONCE = 2**16


def pages_of(cache: LatentCache) -> tuple[Tensor, ...]:
    """The tensors that hold a row's channels, in order."""
    return (cache,) if isinstance(cache, Tensor) else cache


def latent_cache(queries: Tensor, rows: Tensor, rotary: Tensor, norm: Norm, cache: LatentCache, batch: Batch) -> Tensor:
    turning, block_size = rotary.shape[1], pages_of(cache)[0].shape[1]
    latents, keys = rows.split([rows.shape[1] - turning, turning], 1)
    where = batch.cache_slots // block_size, batch.cache_slots % block_size
    new = torch.cat([normalise(latents, norm), rotate(keys[:, None], rotary)[:, 0]], 1)
    for pages, part in zip(pages_of(cache), new.split([each.shape[2] for each in pages_of(cache)], 1), strict=True):
        pages[where] = part
    return rotate(queries[..., -turning:], rotary).transpose(0, 1).contiguous()


def latent_attention(
    absorbed: Tensor, turned: Tensor, cache: LatentCache, batch: Batch, scale: float, tree: Tensor | None = None
) -> Tensor:
    if batch.spans:
        return ragged.attend(
            lambda one, other, rectangle: latent_attention(one, other, cache, rectangle, scale),
            *(batch, batch.spans, absorbed, turned),
            axis=1,
        )
    (heads, _, latent), width, device = absorbed.shape, batch.width, absorbed.device
    gathered = [pages[batch.block_table].flatten(1, 2) for pages in pages_of(cache)]
    rows = wide(gathered[0] if len(gathered) == 1 else torch.cat(gathered, 2))  # `cat` would copy even one
    requests, capacity, _ = rows.shape
    at = torch.arange(capacity, device=device)
    rows = rows.masked_fill((at >= batch.lengths[:, None])[..., None], 0)
    queries = torch.cat([absorbed, turned], 2).unflatten(1, (requests, width))
    step = max(1, SCORES_AT_ONCE // (requests * heads * capacity))
    parts = []
    for some in (slice(first, first + step) for first in range(0, width, step)):
        scores = torch.einsum("hbqc,bkc->hbqk", wide(queries[:, :, some]), rows) * scale
        weights = scores.masked_fill(masks.unseen(batch, some, at, tree=tree), -torch.inf).softmax(-1)
        parts.append(torch.einsum("hbqk,bkc->hbqc", weights, rows[..., :latent]).to(absorbed.dtype))
    return torch.cat(parts, 2).flatten(1, 2).contiguous()


def expanded_attention(
    queries: Tensor, turned: Tensor, keys: Tensor, values: Tensor, cache: LatentCache, batch: Batch, scale: float
) -> Tensor:
    """By the absorbed form, which is the same sum in another order."""
    absorbed = torch.bmm(wide(queries[..., : keys.shape[1]]).transpose(0, 1), wide(keys))
    mixed = latent_attention(absorbed, wide(turned), cache, batch, scale)
    return torch.bmm(mixed, wide(values).mT).transpose(0, 1).flatten(1).to(queries.dtype).contiguous()


def attention_by_lengths(
    absorbed: Tensor,
    turned: Tensor,
    cache: LatentCache,
    batch: Batch,
    scale: float,
    lengths: Sequence[int],
    tree: Tensor | None = None,
) -> Tensor:
    """For a backend that knows `lengths` on the host: the same, at their cost and not the whole table's."""
    parts, block_size = [], pages_of(cache)[0].shape[1]
    for start, stop in _similar_runs(lengths):
        blocks, rows = -(-max(lengths[start:stop]) // block_size), slice(start * batch.width, stop * batch.width)
        own = Batch(
            batch.width, batch.block_table[start:stop, :blocks], batch.lengths[start:stop], batch.cache_slots[rows]
        )
        mask = None if tree is None else tree[start:stop]
        parts.append(latent_attention(absorbed[:, rows], turned[:, rows], cache, own, scale, mask))
    return torch.cat(parts, 1)


def _similar_runs(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Neighbouring requests go together while padding them to the longest at most doubles their rows."""
    start = longest = total = 0
    for at, length in enumerate(lengths):
        longest, total = max(longest, length), total + length
        if at > start and (at + 1 - start) * longest > min(2 * total, _ROWS_AT_ONCE):
            yield start, at
            start, longest, total = at, length, length
    yield start, len(lengths)
