"""Causal attention over keys that lie one after another in a workspace, which Hopper reads with its copy engine.

A long context takes several calls, each of which adds a range of keys to the results so far. For latent attention a
key has a second part, turned and shared by all heads.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hal_cuda.kernels.attention import Tile
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.pieces import Pieces, read_piece, weigh

# On a card with Hopper's shared memory: for heads of 128, and for DeepSeek's of 128 + 64.
TILE = Tile(128, 128, 3, 8)
LATENT_TILE = Tile(128, 64, 3, 8)


class Rows(NamedTuple):
    """A pass's queries, and their results so far."""

    queries: Tensor  # (tokens, heads, size), of which a key's size count
    turned: Tensor | None  # (heads, tokens, turned size)
    out: Tensor  # (tokens, heads, value size)
    masses: Tensor  # (tokens, heads) float32: the logarithm to base 2 of the softmax's sum
    scale: float


class Keys(NamedTuple):
    keys: Tensor  # (count, KV heads, size)
    values: Tensor  # (count, KV heads, value size)
    turned: Tensor | None = None  # (count, turned size)


class Chunk(NamedTuple):
    """Consecutive tokens of one request."""

    begin: int  # in the pass
    tokens: int
    past: int  # the first one's index in its sequence


def takes(*sizes: int) -> bool:
    return all(size in (16, 32, 64, 128, 256) for size in sizes)


def choose_tile(card: Card, size: int, dtype: torch.dtype) -> Tile:
    """`size` counts a key's channels and a value's."""
    if dtype == torch.float32:
        return Tile(16, 16, 1)
    if card.shared_bytes < 200 * 1024:
        return Tile(64, 32, 2 if size <= 384 else 1)
    if size <= 256:
        return TILE if size > 128 else Tile(64, 128, 3)
    if size <= 320:
        return LATENT_TILE
    return Tile(128, 64, 2, 8) if size <= 512 else Tile(64, 32, 2)


def tile_for(card: Card, keys: Keys) -> Tile:
    return choose_tile(card, sum(each.shape[-1] for each in keys if each is not None), keys.keys.dtype)


def attend_chunk(card: Card, rows: Rows, keys: Keys, chunk: Chunk, low: int) -> None:
    """`keys` are the request's from index `low` on. Those before them are in the results already."""
    skipped = max(0, low - chunk.past)  # These tokens see none of them.
    begin, count, past = chunk.begin + skipped, chunk.tokens - skipped, chunk.past + skipped
    tiles = triton.cdiv(count, tile_for(card, keys).rows)
    _launch(card, rows, keys, None, tiles, (begin, count, past, low, low + len(keys.keys)))


def attend_own(card: Card, rows: Rows, keys: Keys, pieces: Pieces) -> None:
    """`keys` are those of the pass's tokens, row for row. Each request's earlier ones are in the results already."""
    _launch(card, rows, keys, pieces.table, pieces.count, (0,) * 5)


def _launch(card: Card, rows: Rows, keys: Keys, pieces: Tensor | None, tiles: int, chunk: tuple[int, ...]) -> None:
    tile, (tokens, heads, query_size) = tile_for(card, keys), rows.queries.shape
    key_tiles, value_tiles, turned_tiles = (
        None if each is None else TensorDescriptor.from_tensor(each.flatten(1), [tile.keys, each.shape[-1]])
        for each in keys
    )
    card.launch(
        _attend_dense,
        (tiles, heads),
        *(rows.queries, rows.turned, *keys, key_tiles, value_tiles, turned_tiles, rows.out, rows.masses),
        *(rows.scale * math.log2(math.e), pieces, tokens, *chunk),
        HEADS=heads,
        KV_HEADS=keys.keys.shape[1],
        QUERY=query_size,
        SIZE=keys.keys.shape[2],
        VALUE=keys.values.shape[2],
        TURNING=0 if keys.turned is None else keys.turned.shape[1],
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_stages=tile.stages,
        num_warps=tile.warps,
    )


@triton.jit(do_not_specialize=["tokens", "begin", "count", "past", "low", "high"])
def _attend_dense(
    queries, turned, keys, values, turned_keys, key_tiles, value_tiles, turned_tiles, out, masses,
    scale, pieces, tokens, begin, count, past, low, high,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, QUERY: tl.constexpr, SIZE: tl.constexpr, VALUE: tl.constexpr,
    TURNING: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    if pieces is None:
        first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # Late tokens see the most keys, so go first.
        origin = 0  # the row of the workspace that has key `low`
    else:
        _, begin, past, first_row, count, low, high, _ = read_piece(pieces, tl.program_id(0))
        origin = begin
        if count == 0:
            return
    head, row = tl.program_id(1), first_row + tl.arange(0, ROWS)
    kv_head, token, live = head // (HEADS // KV_HEADS), (begin + row).to(tl.int64), (row < count)[:, None]
    channel, mixed_channel, place = tl.arange(0, SIZE)[None, :], tl.arange(0, VALUE)[None, :], token * HEADS + head
    query = tl.load(queries + place[:, None] * QUERY + channel, live, 0.0)
    if turned is not None:
        turn = tl.arange(0, TURNING)[None, :]
        query_turned = tl.load(turned + (head * tokens + token)[:, None] * TURNING + turn, live, 0.0)

    # The results so far count as one key, whose score is their mass.
    top = tl.load(masses + place, (row < count) & (low > 0), -1e30)
    mass = tl.full((ROWS,), 1.0, tl.float32)
    mixed = tl.load(out + place[:, None] * VALUE + mixed_channel, live & (low > 0), 0.0).to(tl.float32)

    own = origin + past - low + row  # the row of the workspace that has each token's own key
    stop = origin + tl.minimum(high, past + tl.minimum(first_row + ROWS, count)) - low
    edge = origin + (tl.minimum(high, past + first_row + 1) - low) // KEYS * KEYS  # Every row sees the keys before it.
    for start in range(origin, edge, KEYS):
        scores = tl.dot(query, tl.trans(key_tiles.load([start, kv_head * SIZE])), input_precision="ieee")
        if turned is not None:
            scores = tl.dot(query_turned, tl.trans(turned_tiles.load([start, 0])), scores, input_precision="ieee")
        weights, fade, top, mass = weigh(scores, top, mass, scale)
        value = value_tiles.load([start, kv_head * VALUE])
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
    for start in tl.range(edge, stop, KEYS, num_stages=1):  # Masked loads, since what follows `stop` may be NaN.
        at = start + tl.arange(0, KEYS)
        stored, entry = (at < stop)[:, None], (at * KV_HEADS + kv_head)[:, None]
        key = tl.load(keys + entry * SIZE + channel, stored, 0.0)
        value = tl.load(values + entry * VALUE + mixed_channel, stored, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if turned is not None:
            key_turned = tl.load(turned_keys + at[:, None] * TURNING + turn, stored, 0.0)
            scores = tl.dot(query_turned, tl.trans(key_turned), scores, input_precision="ieee")
        scores = tl.where(at[None, :] <= tl.minimum(own, stop - 1)[:, None], scores, -float("inf"))
        weights, fade, top, mass = weigh(scores, top, mass, scale)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")

    tl.store(out + place[:, None] * VALUE + mixed_channel, mixed * (1 / mass)[:, None], live)
    tl.store(masses + place, top + tl.log2(mass), row < count)
