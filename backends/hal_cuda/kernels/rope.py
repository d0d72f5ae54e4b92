"""The per-head norms, the rotation and the cache write, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from hal import Batch, KVCache, Norm
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.rowwise import scaled

_CHANNELS_AT_ONCE, _WARPS = 1024, 4  # 16 bytes a thread


def rope_cache(
    card: Card, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, norms: tuple[Norm, Norm] | None
) -> Tensor:
    _, block_size, kv_heads, size = cache.keys.shape
    all_heads, channels = qkv.shape[1] // size, triton.next_power_of_2(size)
    at_once = max(1, _CHANNELS_AT_ONCE // channels)
    queries = qkv.new_empty(len(qkv), all_heads - 2 * kv_heads, size)
    card.launch(
        _rope_cache,
        (len(qkv), triton.cdiv(all_heads, at_once)),
        qkv.contiguous(),
        rotary.contiguous(),
        batch.cache_slots.contiguous(),
        queries,
        cache.keys,
        cache.values,
        cache.keys.stride(),
        cache.values.stride(),
        (norms[0].weight, norms[1].weight, norms[0].eps, norms[1].eps) if norms else None,
        cache.scales and tuple(1 / scale for scale in cache.scales),
        queries.shape[1],
        kv_heads,
        BLOCK_SIZE=block_size,
        HALF=rotary.shape[1] // 2,
        SIZE=size,
        CHANNELS=channels,
        HEADS=at_once,
        num_warps=_WARPS,
    )
    return queries


@triton.jit
def page_offsets(strides, block, offset, head, channel):
    return block.to(tl.int64) * strides[0] + offset * strides[1] + head.to(tl.int64) * strides[2] + channel * strides[3]


@triton.jit
def _to_e4m3(x):
    """What is too large becomes the largest value."""
    return tl.where(tl.abs(x) > 448, tl.where(x > 0, 448.0, -448.0), x).to(tl.float8e4nv)


@triton.jit
def as_operand(query, pages):
    """Queries in the type that their products with these pages take. e4m3 widens fastest to float16."""
    return query.to(tl.float16) if pages.dtype.element_ty.is_fp8() and query.dtype.is_bf16() else query


@triton.jit
def _head_norm(x, scale, norms, is_query, channel, SIZE: tl.constexpr):
    gain = tl.where(is_query, tl.load(norms[0] + channel, channel < SIZE), tl.load(norms[1] + channel, channel < SIZE))
    return scaled(x, scale, gain).to(tl.float32)


@triton.jit(do_not_specialize=["slots", "heads", "kv_heads"])
def _rope_cache(
    qkv, rotary, slots, queries, keys, values, key_strides, value_strides, norms, gains, heads, kv_heads,
    BLOCK_SIZE: tl.constexpr, HALF: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    is_query, is_value = head < heads, head >= heads + kv_heads
    live = (head < heads + 2 * kv_heads) & (channel < SIZE)
    first, turns = channel < HALF, channel < 2 * HALF
    partner, angle = tl.where(first, channel + HALF, channel - HALF), tl.where(first, channel, channel - HALF)

    slot = tl.load(slots + token)
    source = qkv + (token * (heads + 2 * kv_heads) + head) * SIZE
    given = tl.load(source + channel, live, 0.0)
    own, other = given.to(tl.float32), tl.load(source + partner, live & turns, 0.0).to(tl.float32)
    cos = tl.load(rotary + token * 2 * HALF + angle, turns, 1.0)
    sin = tl.load(rotary + token * 2 * HALF + HALF + angle, turns, 0.0)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + tl.where(is_query, norms[2], norms[3]))
        own = _head_norm(own, scale, norms, is_query, channel, SIZE)
        other = tl.where(turns, _head_norm(other, scale, norms, is_query, partner, SIZE), 0.0)
    turned = own * cos + tl.where(first, -other, other) * sin

    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    tl.store(queries + (token * heads + head) * SIZE + channel, turned, live & is_query)
    if gains is not None:
        turned, given = _to_e4m3(turned * gains[0]), _to_e4m3(given.to(tl.float32) * gains[1])
    at = page_offsets(key_strides, block, offset, head - heads, channel)
    tl.store(keys + at, turned, live & ~is_query & ~is_value)
    at = page_offsets(value_strides, block, offset, head - heads - kv_heads, channel)
    tl.store(values + at, given, live & is_value)
