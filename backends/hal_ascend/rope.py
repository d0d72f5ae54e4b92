"""Rotating queries and keys, and writing the paged caches."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

import hal
from hal_ascend.limits import BLOCK_SIZE

_ALIGNMENT = 32  # of head sizes and turned channels, for the kernel that turns queries and keys at once
_BUFFER_BYTES = 190 * 1024  # of a core, less a margin


class Prepared(NamedTuple):
    """What is the same in every layer of a pass."""

    cos_sin: Tensor  # (tokens, [cos ; sin]), in the model's dtype
    rows: Tensor  # each token's row of `cos_sin`
    slots: Tensor


def prepare(rotary: Tensor, batch: hal.Batch, dtype: torch.dtype) -> Prepared:
    # The cache write forbids repeated slots, which only the scratch block has, and skips negative ones.
    # `masked_fill` on int64 would run on the AI CPU.
    slots = torch.where(batch.cache_slots < BLOCK_SIZE, -1, batch.cache_slots)
    return Prepared(rotary.to(dtype), torch.arange(len(rotary), device=rotary.device), slots)


def rope_cache(qkv: Tensor, cache: hal.KVCache, norms: tuple[hal.Norm, hal.Norm] | None, prepared: Prepared) -> Tensor:
    _, _, kv_heads, size = cache.keys.shape
    heads = qkv.unflatten(1, (-1, size))
    # A norm would copy a slice first. Norming every head costs no launch for that, and the rotation takes slices.
    queries, keys = (
        (torch_npu.npu_rms_norm(heads, norm.weight, norm.eps)[0] for norm in norms) if norms else [heads] * 2
    )
    queries, keys = _rotate(queries[:, : -2 * kv_heads], keys[:, -2 * kv_heads : -kv_heads], prepared)
    _write(keys, heads[:, -kv_heads:].contiguous(), cache.keys, cache.values, prepared)
    return queries


def latent_cache(
    queries: Tensor, rows: Tensor, norm: hal.Norm, cache: tuple[Tensor, Tensor], prepared: Prepared
) -> Tensor:
    turning = prepared.cos_sin.shape[1]
    latents = torch_npu.npu_rms_norm(rows[:, None, :-turning].contiguous(), norm.weight, norm.eps)[0]
    turned, keys = _rotate(queries[..., -turning:].contiguous(), rows[:, None, -turning:], prepared)
    _write(latents, keys, cache[0][:, :, None], cache[1][:, :, None], prepared)
    return turned.transpose(0, 1).contiguous()


def _write(first: Tensor, second: Tensor, first_pages: Tensor, second_pages: Tensor, prepared: Prepared) -> None:
    torch_npu.npu_scatter_pa_kv_cache(first, second, first_pages, second_pages, prepared.slots, cache_mode="Norm")


def _rotate(queries: Tensor, keys: Tensor, prepared: Prepared) -> tuple[Tensor, Tensor]:
    """Turn the leading channels of (tokens, heads, head size), whose tokens may be any distance apart."""
    size, channels = queries.shape[2], prepared.cos_sin.shape[1]
    if not channels:
        return queries.clone(memory_format=torch.contiguous_format), keys.contiguous()
    # Some versions of the kernel divide by zero if one token's heads do not fit the buffer.
    fits = queries.shape[1] * (8 * channels + size) * 4 <= _BUFFER_BYTES
    if size % _ALIGNMENT or channels % _ALIGNMENT or not fits:
        cos, sin = (torch.cat([half, half], -1)[None, :, None] for half in prepared.cos_sin.chunk(2, -1))
        return _rotate_one(queries, cos, sin), _rotate_one(keys, cos, sin)
    turned = torch_npu.npu_mrope(prepared.rows, queries.flatten(1), keys.flatten(1), prepared.cos_sin, size)
    return turned[0].view(queries.shape), turned[1].view(keys.shape)


def _rotate_one(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    channels = cos.shape[-1]
    turned = torch_npu.npu_rotary_mul(heads[None, ..., :channels].contiguous(), cos, sin)[0]
    return turned if channels == heads.shape[-1] else torch.cat([turned, heads[..., channels:]], -1)
