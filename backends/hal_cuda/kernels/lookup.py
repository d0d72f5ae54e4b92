"""N-gram drafts: one program scans each request's real history."""

import triton
import triton.language as tl
from torch import Tensor

from hal_cuda.kernels.card import Card, take_turn


def lookup(
    card: Card, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
) -> tuple[Tensor, Tensor]:
    drafts, drafted = tokens.new_empty(len(slots), count), tokens.new_empty(len(slots))
    tables = tokens.contiguous(), lengths.contiguous(), slots.contiguous()
    sizes = tokens.shape[1], count, shortest, longest
    card.launch(_lookup, (len(slots),), *tables, drafts, drafted, *sizes, BLOCK=2048, num_warps=16)
    return drafts, drafted


@triton.jit(do_not_specialize=["lengths", "slots", "capacity", "count", "shortest", "longest"])
def _lookup(
    tokens, lengths, slots, drafts, drafted, capacity, count, shortest, longest,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request = tl.program_id(0)
    slot = tl.load(slots + request).to(tl.int64)
    history, last = tokens + slot * capacity, tl.maximum(tl.load(lengths + slot) - 1, 0).to(tl.int32)

    ranks = tl.zeros((BLOCK,), tl.int64)  # by the length of the match, then by where it ends
    for first in range(0, last, BLOCK):
        end = first + tl.arange(0, BLOCK)
        matching, run = end < last, tl.zeros((BLOCK,), tl.int64)
        for back in range(tl.minimum(longest, last)):
            matching &= end >= back
            matching &= tl.load(history + end - back, matching, 0) == tl.load(history + last - back)
            run += matching.to(tl.int64)
        ranks = tl.maximum(ranks, tl.where(run > 0, run * capacity + end, 0))

    best = tl.max(ranks)
    found = best // capacity >= shortest
    start = tl.where(found, best % capacity + 1, last).to(tl.int32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(
            drafts + request * count + at, tl.load(history + start + at % (last + 1 - start), at < count), at < count
        )
    tl.store(drafted + request, tl.where(found, count, 0))
