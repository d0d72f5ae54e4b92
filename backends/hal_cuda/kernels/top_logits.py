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
from hal_cuda.kernels.scores import first_best, to_key

MAX_COUNT = 128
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
        CHUNKS=max(16, triton.next_power_of_2(chunks)),
        COUNT=most,
        num_warps=min(16, max(1, most * size // _KEYS_PER_WARP)),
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
def _best_places(keys, places, count, COUNT: tl.constexpr):
    """The places of the `count` highest keys, falling, and then -1s."""
    rank, found = tl.arange(0, COUNT), tl.full((COUNT,), -1, tl.int32)
    for at in range(count):
        _, place = first_best(keys, places)
        found, keys = tl.where(rank == at, place, found), tl.where(places == place, _ABSENT, keys)
    return found


@triton.jit(do_not_specialize=["count"])
def _top_columns(
    logits, tops, values, found, columns, count,
    SIZE: tl.constexpr, CHUNKS: tl.constexpr, COUNT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, chunks, chunk = tl.program_id(0).to(tl.int64), tl.cdiv(columns, SIZE), tl.arange(0, CHUNKS)
    logits += row * columns
    keys = tl.load(tops + row * chunks + chunk, chunk < chunks, _ABSENT)
    chosen = _best_places(keys, chunk, tl.minimum(count, chunks), COUNT)
    column = tl.reshape(chosen[:, None] * SIZE + tl.arange(0, SIZE)[None, :], (COUNT * SIZE,))
    best = _best_places(_keys(logits, column, (column >= 0) & (column < columns)), column, count, COUNT)
    rank = tl.arange(0, COUNT)
    tl.store(values + row * count + rank, tl.load(logits + best, rank < count).to(tl.float32), rank < count)
    tl.store(found + row * count + rank, best, rank < count)
