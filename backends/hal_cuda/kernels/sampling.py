"""The sampler, without a sort.

`_score` spreads each row over the card: it processes the logits, adds the noise and finds each part's winner.
`_choose` takes the best of those, which settles a row that has no filter. Otherwise it tests that one token against
the filters. Whatever drops a token drops every lower score too, so the next to try is the best of the higher ones.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import SamplingState
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.scores import State, first_best, from_key, gumbel, is_penalised, penalised, to_key
from hal_cuda.kernels.tree_mask import count_marked, mask_arguments

MAX_PARTS = 128
SCORE_BLOCK = 1024
ROW_BLOCK, ROW_WARPS = 4096, 16  # of a program that takes a whole row

_STOPS = tl.constexpr(SamplingState.STOPS)
_INF = tl.constexpr(float("inf"))


class _Scratch(NamedTuple):
    # (rows, columns), written for filtered rows only
    scores: Tensor
    noisy: Tensor
    # (rows, parts)
    top_score: Tensor
    top_noisy: Tensor
    winner: Tensor


def sample(
    card: Card,
    logits: Tensor,
    state: SamplingState,
    slots: Tensor,
    pending: Tensor,
    vocabulary: Tensor | None,
    tree: Tensor | None,
) -> Tensor:
    requests, width, columns = logits.shape
    rows, span = requests * width, triton.cdiv(columns, MAX_PARTS * SCORE_BLOCK) * SCORE_BLOCK
    parts = triton.cdiv(columns, span)
    empty = partial(logits.new_empty, dtype=torch.float32)
    scratch = _Scratch(
        empty(rows, columns),
        empty(rows, columns),
        empty(rows, parts),
        empty(rows, parts),
        empty(rows, parts, dtype=torch.int32),
    )
    tokens = logits.new_empty(requests, width, dtype=torch.int64)
    shared = State(**vars(state)), slots.contiguous(), vocabulary, scratch
    card.launch(
        _score,
        (rows, parts),
        *shared,
        logits.contiguous(),
        pending.contiguous(),
        pending.shape[1],
        mask_arguments(tree)[0],
        width,
        columns,
        state.bias.shape[1],
        span,
        BLOCK=SCORE_BLOCK,
        enable_fp_fusion=False,  # Scores that tie in the reference must tie here.
    )
    card.launch(
        _choose,
        (rows,),
        *shared,
        tokens,
        width,
        columns,
        parts,
        PARTS=MAX_PARTS,
        BLOCK=ROW_BLOCK,
        num_warps=ROW_WARPS,
    )
    return tokens


@triton.jit
def is_filtered(state, slot):
    limited = (tl.load(state.top_k + slot) > 0) | (tl.load(state.top_p + slot) < 1) | (tl.load(state.min_p + slot) > 0)
    return limited & (tl.load(state.temperature + slot) != 0)


@triton.jit
def _keep_best(best, best_column, value, column):
    return tl.where(value > best, value, best), tl.where(value > best, column, best_column)


@triton.jit(do_not_specialize=["slots", "pending", "pending_count", "tree", "width"])
def _score(
    state, slots, vocabulary, scratch, logits, pending, pending_count, tree, width, columns, table_size, span,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, part = tl.program_id(0), tl.program_id(1)
    request, origin = row // width, row.to(tl.int64) * columns
    slot = tl.load(slots + request).to(tl.int64)
    ahead = pending_count - width + 1 + row % width  # the pending tokens that this row follows
    tested = ahead
    if tree is not None:
        marks, tested = tree + row * pending_count, pending_count
        ahead = tl.sum(count_marked(marks + tl.arange(0, 1), pending_count))
    index = tl.load(state.lengths + slot) - tl.load(state.prompt_lengths + slot) + ahead
    too_early = index < tl.load(state.min_tokens + slot)
    temperature, filtered = tl.load(state.temperature + slot), is_filtered(state, slot)
    penalises = is_penalised(state, slot)

    top = tl.full((BLOCK,), -_INF, tl.float32)
    best, best_column = top, tl.zeros((BLOCK,), tl.int32)
    for start in range(part * span, tl.minimum((part + 1) * span, columns), BLOCK):
        column = start + tl.arange(0, BLOCK)
        live = column < columns
        token = column if vocabulary is None else tl.load(vocabulary + column, live, 0)
        entry = slot * table_size + token
        score = tl.load(logits + origin + column, live, 0.0).to(tl.float32) + tl.load(state.bias + entry, live, 0.0)
        counts = tl.load(state.counts + entry, live & penalises, 0)
        flags = tl.load(state.flags + entry, live & (penalises | too_early), 0)
        if penalises:
            for at in range(tested):
                same = tl.load(pending + request * pending_count + at) == token
                counts += (same if tree is None else same & (tl.load(marks + at) != 0)).to(tl.int32)
            score = penalised(score, counts, flags, state, slot)
        banned = too_early & (flags & _STOPS != 0)
        score = tl.where(live & ~banned & (score == score), score, -_INF)
        noisy = score
        if temperature != 0:
            score = tl.div_rn(score, temperature)
            noisy = score + gumbel(state, slot, index, token)
            tl.store(scratch.scores + origin + column, score, live & filtered)
            tl.store(scratch.noisy + origin + column, noisy, live & filtered)
        top = tl.maximum(top, score)
        best, best_column = _keep_best(best, best_column, noisy, column)

    result = row * tl.num_programs(1) + part
    top_noisy, winner = first_best(best, best_column)
    tl.store(scratch.top_noisy + result, top_noisy)
    tl.store(scratch.winner + result, winner)
    if filtered:
        tl.store(scratch.top_score + result, tl.max(top))


@triton.jit
def _kth_score(scores, columns, k, part_tops, BLOCK: tl.constexpr):
    """The k-th highest score, by a bisection whose bounds jump to scores that occur."""
    # The k-th highest of the parts' tops is a lower bound, and for small k a close one.
    rank = tl.sum((part_tops[None, :] >= part_tops[:, None]).to(tl.int32), 1)
    low, high = to_key(tl.max(tl.where(rank >= k, part_tops, -_INF))), to_key(tl.max(part_tops))
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        counts = tl.zeros((BLOCK,), tl.int32)
        above, below = counts + high, counts + low
        for start in tl.range(0, columns, BLOCK, num_stages=3):
            column = start + tl.arange(0, BLOCK)
            key = to_key(tl.where(column < columns, tl.load(scores + column, column < columns, 0.0), -_INF))
            counts += (key >= middle).to(tl.int32)
            above = tl.where(key >= middle, tl.minimum(above, key), above)
            below = tl.where(key >= middle, below, tl.maximum(below, key))
        count = tl.sum(counts)
        if count >= k:
            low = tl.min(above)
            high = tl.where(count == k, low, high)
        else:
            high = tl.max(below)
    return from_key(low)


@triton.jit
def rank_floor(state, slot, scores, columns, part_tops, BLOCK: tl.constexpr):
    """The lowest score that min-p and top-k keep."""
    floor, top_k = tl.max(part_tops) + tl.log(tl.load(state.min_p + slot)), tl.load(state.top_k + slot)
    if (top_k > 0) & (top_k < columns):
        floor = tl.maximum(floor, _kth_score(scores, columns, top_k, part_tops, BLOCK))
    return floor


@triton.jit
def _survey(scores, noisy, columns, top, floor, tried, BLOCK: tl.constexpr):
    """Of the scores from `floor` up: the share of their mass above `tried`, and the winner there, or -1 for none."""
    total, higher = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    best, best_column = tl.full((BLOCK,), -_INF, tl.float32), tl.full((BLOCK,), -1, tl.int32)
    for start in tl.range(0, columns, BLOCK, num_stages=3):
        column = start + tl.arange(0, BLOCK)
        score, value = tl.load(scores + column, column < columns, 0.0), tl.load(noisy + column, column < columns, 0.0)
        kept = (column < columns) & (score >= floor)
        mass = tl.where(kept, tl.exp(score - top), 0.0)
        total += mass
        higher += tl.where(score > tried, mass, 0.0)
        best, best_column = _keep_best(best, best_column, tl.where(kept & (score > tried), value, -_INF), column)
    return tl.sum(higher) / tl.sum(total), first_best(best, best_column)[1]


@triton.jit(do_not_specialize=["slots", "width", "parts"])
def _choose(
    state, slots, vocabulary, scratch, tokens, width, columns, parts,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, part = tl.program_id(0), tl.arange(0, PARTS)
    slot = tl.load(slots + row // width)
    result, live = row * parts + part, part < parts
    _, column = first_best(tl.load(scratch.top_noisy + result, live, -_INF), tl.load(scratch.winner + result, live, 0))

    if is_filtered(state, slot):
        scores, noisy = scratch.scores + row.to(tl.int64) * columns, scratch.noisy + row.to(tl.int64) * columns
        part_tops, top_p = tl.load(scratch.top_score + result, live, -_INF), tl.load(state.top_p + slot)
        top, floor = tl.max(part_tops), rank_floor(state, slot, scores, columns, part_tops, BLOCK)
        tried = tl.load(scores + column)
        while (tried < floor) | ((top_p < 1) & (tried < top)):
            share, rival = _survey(scores, noisy, columns, top, floor, tried, BLOCK)
            if ((tried < floor) | (share >= top_p)) & (rival >= 0):
                column, tried = rival, tl.load(scores + rival)
            else:
                tried = tl.full((), _INF, tl.float32)

    tl.store(tokens + row, column if vocabulary is None else tl.load(vocabulary + column))
