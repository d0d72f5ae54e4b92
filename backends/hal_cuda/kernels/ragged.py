"""Paged attention for a ragged call. Each program takes one of the `pieces` for one KV head.

With a wide head it takes only half of the values' channels, so two programs work out the same scores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Batch, KVCache, Spans
from hal_cuda.kernels.attention import WIDE_HEAD, Tile
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.pieces import UNLIMITED, Pieces, Share, own_piece, parts_bytes, read_piece, weigh
from hal_cuda.kernels.rope import as_operand, page_offsets
from hal_cuda.kernels.softmax import Softmax, capped, with_sinks

TILE = Tile(128, 64, 5, 8)  # for heads of 128 on a card with Hopper's shared memory
_FP8_TILE = Tile(128, 64, 3)
_MOST_ROWS = 128


def choose_tile(card: Card, channels: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return Tile(16, 32 if channels <= 128 else 16, 2 if channels <= WIDE_HEAD else 1)
    if channels > WIDE_HEAD:
        return Tile(16, 16, 3) if card.shared_bytes < 200 * 1024 else Tile(128, 32, 3, 8)
    if card.shared_bytes < 200 * 1024:
        return Tile(64, 64 if channels <= 128 else 32, 3)
    # The block table is read ahead of the keys, so five stages hold only two or three tiles of them.
    return {256: Tile(128, 32, 5, 8), 128: TILE}.get(channels, Tile(64, 64, 5))


def workspace_bytes(card: Card, kv_heads: int, size: int) -> int:
    return parts_bytes(card, kv_heads, _MOST_ROWS, size)


def attention(
    card: Card, queries: Tensor, cache: KVCache, batch: Batch, spans: Spans, softmax: Softmax, window: int | None
) -> Tensor:
    (tokens, heads, size), (_, block_size, kv_heads, _) = queries.shape, cache.keys.shape
    channels, window = max(16, triton.next_power_of_2(size)), min(window or UNLIMITED, UNLIMITED)
    kernel, tile = _attend_pieces, choose_tile(card, channels, queries.dtype)
    if cache.scales and tile == TILE:
        tile = _FP8_TILE
    options = {"CHANNELS": channels, "VALUES": min(channels, WIDE_HEAD), "num_stages": tile.stages}
    if card.hopper and triton.__version__.startswith("3.6."):  # Gluon changes with each release.
        from hal_cuda.kernels import hopper

        if hopper.takes(cache):
            kernel, tile = hopper.attend_pieces, hopper.choose_tile(size)
            options = {"STAGES": tile.stages}

    shape = kv_heads, heads // kv_heads
    pieces = Pieces(card, batch, spans, Share(0, tokens), shape, (tile.rows, tile.keys), window)
    out, parts = queries.new_empty(tokens, heads, size), pieces.new_parts(size)
    # Where one KV head fills the card the heads go one after another, so that their keys stay in the L2 cache.
    together = 1 if tokens * shape[1] >= card.processors * tile.rows else kv_heads
    card.launch(
        kernel,
        (pieces.count * kv_heads, triton.cdiv(size, WIDE_HEAD)),
        *(queries.contiguous(), cache.keys, cache.values, cache.keys.stride(), cache.values.stride()),
        *(batch.block_table.contiguous(), pieces.table, out, *parts, *softmax.arguments(cache)),
        *(batch.block_table.shape[1], window, pieces.count, together),
        KV_HEADS=kv_heads,
        GROUP=shape[1],
        BLOCK_SIZE=block_size,
        SIZE=size,
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_warps=tile.warps,
        **options,
    )
    pieces.finish(*parts, out)
    return out.flatten(1)


@triton.jit
def _value_channels(VALUES: tl.constexpr, SIZE: tl.constexpr):
    return (tl.program_id(1) * VALUES if SIZE > VALUES else 0) + tl.arange(0, VALUES)[None, :]


@triton.jit
def _take_keys(
    query, top, mass, mixed, pages, index, low, high, window, scale, slope,
    BLOCK_SIZE: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Unless `MASKED`, the keys from `low` to `high` are whole tiles that every row sees."""
    keys, values, key_strides, value_strides, table, kv_head = pages
    channel, mixed_channel = tl.arange(0, query.shape[1])[None, :], _value_channels(mixed.shape[1], SIZE)
    for start in range(low, high, KEYS):
        at = start + tl.arange(0, KEYS)
        if MASKED:
            block, stored = tl.load(table + at // BLOCK_SIZE, at < high, 0), (at < high)[:, None]
        else:
            block, stored = tl.load(table + at // BLOCK_SIZE), tl.full((1, 1), True, tl.int1)
        where = block[:, None], (at.to(tl.uint32) % BLOCK_SIZE).to(tl.int32)[:, None], kv_head
        key = tl.load(keys + page_offsets(key_strides, *where, channel), stored & (channel < SIZE), 0.0)
        value = tl.load(
            values + page_offsets(value_strides, *where, mixed_channel), stored & (mixed_channel < SIZE), 0.0
        )
        key, value = key.to(query.dtype), value.to(query.dtype)
        scores = capped(tl.dot(query, tl.trans(key), input_precision="ieee"), slope)
        if MASKED:
            seen = (at[None, :] <= index[:, None]) & (at[None, :] > (index - window)[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        weights, fade, top, mass = weigh(scores, top, mass, scale)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
    return top, mass, mixed


@triton.jit(do_not_specialize=["table", "blocks", "window", "count", "together"])
def _attend_pieces(
    queries, keys, values, key_strides, value_strides, table, pieces, out, parts, masses,
    scale, value_scale, slope, sinks, blocks, window, count, together,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_SIZE: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, CHANNELS: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    piece, kv_head = own_piece(count, together)
    take_turn(CHAINED)
    request, begin, past, first_row, rows, low, high, splits = read_piece(pieces, piece)
    if rows == 0:
        return
    row, channel = first_row + tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :]
    head = ((begin + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    live = (row < rows)[:, None] & (channel < SIZE)
    query = as_operand(tl.load(queries + head[:, None] * SIZE + channel, live, 0.0), keys)

    # A finite start keeps rows that see no key of this piece free of NaN.
    top = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    top, mass = with_sinks(top, mass, sinks, kv_head * GROUP + row % GROUP, splits > 0)
    mixed = tl.zeros((ROWS, VALUES), tl.float32)
    pages = keys, values, key_strides, value_strides, table + request.to(tl.int64) * blocks, kv_head
    index, first, last = past + row // GROUP, past + first_row // GROUP, past + (first_row + ROWS - 1) // GROUP
    # Every row sees the keys from `inner` to `outer`.
    inner = tl.minimum(low + tl.cdiv(tl.maximum(last - window + 1 - low, 0), KEYS) * KEYS, high)
    outer = inner + tl.maximum(tl.minimum(first + 1, high) - inner, 0) // KEYS * KEYS
    bounds = low, inner, outer, high
    for run in tl.static_range(3):
        top, mass, mixed = _take_keys(
            query, top, mass, mixed, pages, index, bounds[run], bounds[run + 1], window, scale, slope,
            BLOCK_SIZE, SIZE, KEYS, run != 1,
        )  # fmt: skip

    mass = tl.maximum(mass, 1e-30)
    mixed *= ((1 if value_scale is None else value_scale) / mass)[:, None]
    channel = _value_channels(VALUES, SIZE)
    live = (row < rows)[:, None] & (channel < SIZE)
    if splits == 1:
        tl.store(out + head[:, None] * SIZE + channel, mixed, live)
    else:
        part = (piece * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        tl.store(parts + part[:, None] * SIZE + channel, mixed, live)
        tl.store(masses + part, top + tl.log2(mass), row < rows)
