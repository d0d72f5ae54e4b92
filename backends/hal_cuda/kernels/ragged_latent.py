"""Latent attention for a ragged call. Each program takes one of the `pieces`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Batch, Spans
from hal_cuda.kernels import latent
from hal_cuda.kernels.attention import Tile
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.latent import mix_latents
from hal_cuda.kernels.pieces import UNLIMITED, Pieces, Share, parts_bytes, read_piece


def choose_tile(card: Card, dtype: torch.dtype) -> Tile:
    return latent.choose_tile(card, UNLIMITED, dtype)


def workspace_bytes(card: Card, size: int, dtype: torch.dtype) -> int:
    return parts_bytes(card, 1, choose_tile(card, dtype).rows, size)


def latent_attention(
    card: Card, absorbed: Tensor, turned: Tensor, cache: Tensor, batch: Batch, spans: Spans, scale: float, share: Share
) -> tuple[Tensor, Tensor]:
    """`absorbed` has the tokens of `share`, and `turned` has all.

    Returns their mixtures of latents, and as (tokens, heads) the logarithms to base 2 of the softmax's sums.
    """
    (heads, tokens, size), tile = absorbed.shape, choose_tile(card, absorbed.dtype)
    pieces = Pieces(card, batch, spans, share, (1, heads), (tile.rows, tile.keys))
    out, parts = torch.empty_like(absorbed), pieces.new_parts(size)
    masses = out.new_empty(tokens, heads, dtype=torch.float32)
    card.launch(
        _attend_latent_pieces,
        (pieces.count,),
        *(absorbed, turned, cache, cache.stride(), batch.block_table, pieces.table, out, masses, *parts),
        *(scale * math.log2(math.e), batch.block_table.shape[1], share.first, tokens, turned.shape[1]),
        **latent.sizes(size, turned.shape[2]),
        HEADS=heads,
        BLOCK_SIZE=cache.shape[1],
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_stages=tile.stages,
        num_warps=tile.warps,
    )
    pieces.finish(*parts, out.transpose(0, 1), masses)
    return out, masses


@triton.jit(do_not_specialize=["table", "blocks", "first", "tokens", "all_tokens"])
def _attend_latent_pieces(
    absorbed, turned, cache, strides, table, pieces, out, masses, parts, part_masses,
    scale, blocks, first, tokens, all_tokens,
    LATENT: tl.constexpr, TURNING: tl.constexpr, CHANNELS: tl.constexpr, TURNS: tl.constexpr, HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request, begin, past, first_row, rows, low, high, splits = read_piece(pieces, tl.program_id(0))
    if rows == 0:
        return
    row, channel, turn = first_row + tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :], tl.arange(0, TURNS)[None, :]
    token, head, live = begin + row // HEADS, (row % HEADS).to(tl.int64), (row < rows)[:, None]
    place, turned_place = (head * tokens + token)[:, None], (head * all_tokens + first + token)[:, None]
    query = tl.load(absorbed + place * LATENT + channel, live & (channel < LATENT), 0.0)
    query_turned = tl.load(turned + turned_place * TURNING + turn, live & (turn < TURNING), 0.0)
    mixed, log_mass = mix_latents(
        query, query_turned, cache, strides, table + request.to(tl.int64) * blocks,
        tl.minimum(past + row // HEADS, high - 1), low, high, scale, LATENT, TURNING, BLOCK_SIZE, KEYS,
    )  # fmt: skip
    if splits == 1:
        tl.store(out + place * LATENT + channel, mixed, live & (channel < LATENT))
        tl.store(masses + begin * HEADS + row, log_mass, row < rows)
    else:
        part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        tl.store(parts + part[:, None] * LATENT + channel, mixed, live & (channel < LATENT))
        tl.store(part_masses + part, log_mass, row < rows)
