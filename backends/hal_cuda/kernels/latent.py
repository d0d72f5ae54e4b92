"""Latent attention and its cache write.

As in `attention`, a program's rows are (token, head) pairs of one request, and small batches split the keys. One
tile of cached latents serves as both keys and values. The turned channels are a second product, so that neither is
padded to the power of two above their sum.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Batch, Norm
from hal_cuda.kernels.attention import MAX_SPLITS, WIDE_HEAD, Tile, merge
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.rowwise import scaled
from hal_cuda.kernels.tree_mask import hide_unseen, mask_arguments, seen_bits

_MAX_LATENT, _MAX_TURNING = 512, 64
_HEADS_AT_ONCE = 16


def takes(latent: int, turning: int, dtype: torch.dtype) -> bool:
    return latent <= _MAX_LATENT and turning <= _MAX_TURNING and dtype != torch.float64


def latent_cache(
    card: Card, queries: Tensor, rows: Tensor, rotary: Tensor, norm: Norm, cache: Tensor, batch: Batch
) -> Tensor:
    (tokens, heads, size), turning = queries.shape, rotary.shape[1]
    turned, latent = queries.new_empty(heads, tokens, turning), rows.shape[1] - turning
    card.launch(
        _latent_cache,
        (tokens, triton.cdiv(heads, _HEADS_AT_ONCE)),
        *(queries, rows, rotary, batch.cache_slots, norm.weight, turned, cache, cache.stride()),
        *(norm.eps, heads, size, cache.shape[1]),
        **sizes(latent, turning),
        HEADS=_HEADS_AT_ONCE,
    )
    return turned


def choose_tile(card: Card, rows: int, dtype: torch.dtype) -> Tile:
    """Registers limit the rows: each has a float32 sum for every channel of the latent."""
    if dtype == torch.float32:
        return Tile(16, 16, 1, 8)
    stages = 5 if card.shared_bytes > 180 * 1024 else 3
    return Tile(32, 32, stages, 8) if rows > 128 else Tile(16, 64, stages, 8)


def latent_attention(
    card: Card, absorbed: Tensor, turned: Tensor, cache: Tensor, batch: Batch, scale: float, tree: Tensor | None
) -> Tensor:
    (heads, tokens, latent), block_size = absorbed.shape, cache.shape[1]
    requests, blocks = batch.block_table.shape
    tile = choose_tile(card, batch.width * heads, absorbed.dtype)
    tiles = triton.cdiv(batch.width * heads, tile.rows)
    splits = max(1, min(card.processors // (tiles * requests), MAX_SPLITS, blocks * block_size // tile.keys))

    out = torch.empty_like(absorbed)
    parts, masses = out, None
    if splits > 1:
        parts = out.new_empty(heads * tokens, splits, latent, dtype=torch.float32)
        masses = parts.new_empty(heads * tokens, splits)
    card.launch(
        _attend_latents,
        (tiles * splits, requests),
        *(absorbed, turned, cache, cache.stride(), batch.block_table, batch.lengths, parts, masses),
        *(scale * math.log2(math.e), batch.width, heads, blocks, splits, *mask_arguments(tree)),
        **sizes(latent, turned.shape[2]),
        BLOCK_SIZE=block_size,
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_stages=tile.stages,
        num_warps=tile.warps,
    )
    if masses is not None:
        merge(card, parts, masses, out, MAX_SPLITS, 4 if latent <= WIDE_HEAD else 8)
    return out


def sizes(latent: int, turning: int) -> dict[str, int]:
    channels, turns = (max(16, triton.next_power_of_2(size)) for size in (latent, turning))
    return {"LATENT": latent, "TURNING": turning, "CHANNELS": channels, "TURNS": turns}


@triton.jit
def _rotated(source, angles, turn, live, TURNING: tl.constexpr):
    HALF: tl.constexpr = TURNING // 2
    first = turn < HALF
    own = tl.load(source + turn, live, 0.0).to(tl.float32)
    other = tl.load(source + tl.where(first, turn + HALF, turn - HALF), live, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + turn % HALF), tl.load(angles + HALF + turn % HALF)
    return own * cos + tl.where(first, -other, other) * sin


@triton.jit(do_not_specialize=["slots", "heads", "size", "block_size"])
def _latent_cache(
    queries, rows, rotary, slots, gain, turned, cache, strides, eps, heads, size, block_size,
    LATENT: tl.constexpr, TURNING: tl.constexpr, CHANNELS: tl.constexpr, TURNS: tl.constexpr, HEADS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    token, channel, turn = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS), tl.arange(0, TURNS)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    angles, live = rotary + token * TURNING, (head < heads) & (turn < TURNING)[None, :]
    query = _rotated(queries + (token * heads + head + 1) * size - TURNING, angles, turn[None, :], live, TURNING)
    tl.store(turned + (head * tl.num_programs(0) + token) * TURNING + turn[None, :], query, live)
    if tl.program_id(1) == 0:
        slot, source = tl.load(slots + token), rows + token * (LATENT + TURNING)
        row = cache + slot // block_size * strides[0] + slot % block_size * strides[1]
        latent = tl.load(source + channel, channel < LATENT, 0.0).to(tl.float32)
        gains = tl.load(gain + channel, channel < LATENT, 0.0)
        normed = scaled(latent, tl.rsqrt(tl.sum(latent * latent) / LATENT + eps), gains)
        tl.store(row + channel * strides[2], normed, channel < LATENT)
        key = _rotated(source + LATENT, angles, turn, turn < TURNING, TURNING)
        tl.store(row + (LATENT + turn) * strides[2], key, turn < TURNING)


@triton.jit(do_not_specialize=["table", "lengths", "width", "heads", "blocks", "splits", "tree", "span"])
def _attend_latents(
    absorbed, turned, cache, strides, table, lengths, out, masses, scale, width, heads, blocks, splits, tree, span,
    LATENT: tl.constexpr, TURNING: tl.constexpr, CHANNELS: tl.constexpr, TURNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # Late tokens see the most keys, so they start first.
    first_row, split, request = program // splits * ROWS, program % splits, tl.program_id(1).to(tl.int64)
    row, channel, turn = first_row + tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :], tl.arange(0, TURNS)[None, :]
    token = row // heads
    place = (row % heads * tl.num_programs(1) + request) * width + token
    live, part = (token < width)[:, None], place * splits + split

    take_turn(CHAINED)
    past = tl.load(lengths + request) - width
    high = past + tl.minimum((first_row + ROWS - 1) // heads + 1, width)
    share = tl.cdiv(high, splits * KEYS) * KEYS
    low = split * share
    high = tl.minimum(high, low + share)
    if masses is not None:  # noqa: SIM102 (Triton settles this test when it compiles, and the next when it runs)
        if low >= high:
            tl.store(masses + part, -float("inf"), token < width)
            return
    query = tl.load(absorbed + place[:, None] * LATENT + channel, live & (channel < LATENT), 0.0)
    query_turned = tl.load(turned + place[:, None] * TURNING + turn, live & (turn < TURNING), 0.0)
    marks = None if tree is None else tree + (request * width + tl.minimum(token, width - 1)) * span
    mixed, log_mass = mix_latents(
        query, query_turned, cache, strides, table + request * blocks, past + token, low, high, scale,
        LATENT, TURNING, BLOCK_SIZE, KEYS, marks, span, past + width,
    )  # fmt: skip
    tl.store(out + part[:, None] * LATENT + channel, mixed, live & (channel < LATENT))
    if masses is not None:
        tl.store(masses + part, log_mass, token < width)


@triton.jit
def mix_latents(
    query, query_turned, cache, strides, table, index, low, high, scale,
    LATENT: tl.constexpr, TURNING: tl.constexpr, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr,
    marks=None, span=None, length=None,
):  # fmt: skip
    """Each row's mixture of the latents from `low` to `high` up to its `index`, and its mass's logarithm to base 2.

    `marks` point to the rows of a tree's mask, which covers the `span` latents before `length`.
    """
    channel, turn = tl.arange(0, query.shape[1])[None, :], tl.arange(0, query_turned.shape[1])[None, :]
    # A finite start keeps rows that see no key of this split free of NaN.
    top = tl.full(index.shape, -1e30, tl.float32)
    mass = tl.zeros(index.shape, tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    for start in range(low, high, KEYS):
        at = start + tl.arange(0, KEYS)
        block = tl.load(table + at // BLOCK_SIZE, at < high, 0).to(tl.int64)
        stored, rows = (at < high)[:, None], cache + (block * strides[0] + at % BLOCK_SIZE * strides[1])[:, None]
        latent = tl.load(rows + channel * strides[2], stored & (channel < LATENT), 0.0)
        key = tl.load(rows + (LATENT + turn) * strides[2], stored & (turn < TURNING), 0.0)
        scores = tl.dot(query_turned, tl.trans(key), input_precision="ieee")
        scores = tl.dot(query, tl.trans(latent), scores, input_precision="ieee") * scale
        if marks is None:
            scores = tl.where(at[None, :] <= index[:, None], scores, -float("inf"))
        elif start + KEYS > length - span:
            scores = hide_unseen(scores, seen_bits(marks, span, start - (length - span), None, KEYS))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(latent.dtype), latent, mixed * fade[:, None], input_precision="ieee")
        mass, top = mass * fade + tl.sum(weights, 1), new_top

    mass = tl.maximum(mass, 1e-30)
    return mixed / mass[:, None], top + tl.log2(mass)
