"""Each row's highest logits, without a sort.

`_chunk_tops` cuts the rows into chunks and finds each one's highest logit. A row's k highest logits lie in its k best
chunks, so `_top_columns` picks those chunks and then the logits among them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.scores import to_key

MAX_COUNT = 64  # Past this, torch is faster.
_COLUMNS_AT_ONCE = 4096
_KEYS_PER_WARP = 512

_ABSENT = tl.constexpr(-(2**31))  # below the key of every logit


def top_logits(card: Card, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    logits, (rows, columns), most = logits.contiguous(), logits.shape, max(16, triton.next_power_of_2(count))
    size = max(8, triton.next_power_of_2(math.isqrt(columns // most)))  # so that both picks are about as long
    chunks, at_once = triton.cdiv(columns, size), max(1, _COLUMNS_AT_ONCE // size)
    tops = logits.new_empty(rows, chunks, dtype=torch.int32)
    values, found = (logits.new_empty(rows, count, dtype=dtype) for dtype in (torch.float32, torch.int64))
    card.launch(_chunk_tops, (rows, triton.cdiv(chunks, at_once)), logits, tops, columns, SIZE=size, CHUNKS=at_once)
    card.launch(
        _top_columns,
        (rows,),
        *(logits, tops, values, found, columns, count),
        SIZE=size,
        CHUNKS=max(most, triton.next_power_of_2(chunks)),
        COUNT=most,
        num_warps=min(16, max(1, most * size // _KEYS_PER_WARP)),
        maxnreg=128,
    )
    return values, found


@triton.jit
def _keys(logits, column, live):
    """NaN ranks as minus infinity."""
    logit = tl.load(logits + column, live, 0.0).to(tl.float32)
    return tl.where(live, to_key(tl.where(logit == logit, logit, -float("inf"))), _ABSENT)


@triton.jit
def _chunk_tops(logits, tops, columns, SIZE: tl.constexpr, CHUNKS: tl.constexpr, CHAINED: tl.constexpr):
    take_turn(CHAINED)
    row, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(columns, SIZE)
    chunk = tl.program_id(1) * CHUNKS + tl.arange(0, CHUNKS)
    column = chunk[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    keys = _keys(logits + row * columns, column, column < columns)
    tl.store(tops + row * chunks + chunk, tl.max(keys, 1), chunk < chunks)


@triton.jit
def _best_places(keys, places, COUNT: tl.constexpr):
    """The places of the highest keys, falling, and then -1s.

    The keys are dealt into as many piles as there are winners. In each round every pile offers its highest, until no
    offer wins. That takes about four rounds, since neighbours go to different piles.
    """
    NONE: tl.constexpr = -(2**63)
    distinct = tl.where(keys == _ABSENT, NONE, (keys.to(tl.int64) << 32) - places - 1)
    piles, rank = tl.reshape(distinct, (keys.shape[0] // COUNT, COUNT)), tl.arange(0, COUNT)
    best, offers = tl.full((COUNT,), NONE, tl.int64), tl.max(piles, 0)
    while tl.max(offers) > tl.min(best):
        both = tl.reshape(tl.join(best, offers), (2 * COUNT,))
        beaten_by = tl.sum((both[:, None] > both[None, :]).to(tl.int32), 0)
        best = tl.max(tl.where(beaten_by[:, None] == rank[None, :], both[:, None], NONE), 0)
        offers = tl.max(tl.where(piles < offers[None, :], piles, NONE), 0)
    return -best.to(tl.int32) - 1


@triton.jit(do_not_specialize=["count"])
def _top_columns(
    logits, tops, values, found, columns, count,
    SIZE: tl.constexpr, CHUNKS: tl.constexpr, COUNT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, chunks, chunk = tl.program_id(0).to(tl.int64), tl.cdiv(columns, SIZE), tl.arange(0, CHUNKS)
    logits += row * columns
    keys = tl.load(tops + row * chunks + chunk, chunk < chunks, _ABSENT)
    chosen = _best_places(keys, chunk, COUNT)
    column = tl.reshape(chosen[:, None] * SIZE + tl.arange(0, SIZE)[None, :], (COUNT * SIZE,))
    best = _best_places(_keys(logits, column, (column >= 0) & (column < columns)), column, COUNT)
    rank = tl.arange(0, COUNT)
    tl.store(values + row * count + rank, tl.load(logits + best, rank < count).to(tl.float32), rank < count)
    tl.store(found + row * count + rank, best, rank < count)
