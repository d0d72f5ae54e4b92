"""Steps that several reference ops share."""

import torch
from torch import Tensor

from hal.ops.quantized import E4M3_MAX
from hal.ops.types import KVCache, Norm

SCORES_AT_ONCE = 2**25


def wide(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if that is what it has."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalise(x: Tensor, norm: Norm) -> Tensor:
    exact = wide(x)
    return (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype) * norm.weight


def rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, still = wide(heads).split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, still], -1).to(heads.dtype)


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Of (requests, KV heads, heads for each, tokens, keys). A sink takes its head's share, and gives no weight."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.view(*scores.shape[1:3], 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def to_cache(cache: KVCache, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """As its pages hold them. What is too large for 8 bits becomes the largest value."""
    if cache.scales is None:
        return keys, values
    scaled = (wide(each) / scale for each, scale in zip((keys, values), cache.scales, strict=True))
    keys, values = (each.clamp(-E4M3_MAX, E4M3_MAX).to(cache.keys.dtype) for each in scaled)
    return keys, values


def from_cache(cache: KVCache, block_table: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each request's wide keys and values, (requests, capacity, KV heads, head size), for a model of `dtype`."""
    dtype = torch.promote_types(dtype, torch.float32)
    keys, values = (pages[block_table].flatten(1, 2).to(dtype) for pages in (cache.keys, cache.values))
    return (keys, values) if cache.scales is None else (keys * cache.scales[0], values * cache.scales[1])
