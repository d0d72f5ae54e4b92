"""The reference ops of latent attention."""

import torch
from torch import Tensor

from hal.ops.arithmetic import SCORES_AT_ONCE, normalise, rotate, wide
from hal.ops.types import Batch, Norm


def latent_cache(queries: Tensor, rows: Tensor, rotary: Tensor, norm: Norm, cache: Tensor, batch: Batch) -> Tensor:
    turning, block_size = rotary.shape[1], cache.shape[1]
    latents, keys = rows.split([rows.shape[1] - turning, turning], 1)
    where = batch.cache_slots // block_size, batch.cache_slots % block_size
    cache[where] = torch.cat([normalise(latents, norm), rotate(keys[:, None], rotary)[:, 0]], 1)
    return rotate(queries[..., -turning:], rotary).transpose(0, 1).contiguous()


def latent_attention(absorbed: Tensor, turned: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    (heads, _, latent), width, device = absorbed.shape, batch.width, absorbed.device
    rows = wide(cache[batch.block_table].flatten(1, 2))
    requests, capacity, _ = rows.shape
    at = torch.arange(capacity, device=device)
    rows = rows.masked_fill((at >= batch.lengths[:, None])[..., None], 0)
    queries = torch.cat([absorbed, turned], 2).unflatten(1, (requests, width))
    index = batch.lengths[:, None] - width + torch.arange(width, device=device)
    step = max(1, SCORES_AT_ONCE // (requests * heads * capacity))
    parts = []
    for some, own in zip(queries.split(step, 2), index[..., None].split(step, 1), strict=True):
        scores = torch.einsum("hbqc,bkc->hbqk", wide(some), rows) * scale
        weights = scores.masked_fill(at > own, -torch.inf).softmax(-1)
        parts.append(torch.einsum("hbqk,bkc->hbqc", weights, rows[..., :latent]).to(absorbed.dtype))
    return torch.cat(parts, 2).flatten(1, 2).contiguous()
