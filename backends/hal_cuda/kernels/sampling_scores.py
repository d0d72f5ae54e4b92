"""The sampler's score for every column.

`_score_columns` spreads each row over the card. For a row with filters, `_drop_filtered` then finds the lowest score
that they keep, by bisection, and drops those under it. A long row takes one program too long, so for those it stops
after min-p and top-k, and `nucleus` does the rest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import SamplingState
from hal_cuda.kernels import nucleus
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.sampling import MAX_PARTS, ROW_BLOCK, ROW_WARPS, SCORE_BLOCK, is_filtered, rank_floor
from hal_cuda.kernels.scores import State, from_key, gumbel, is_penalised, penalised, to_key

_LONG_ROW = 2**16

_STOPS = tl.constexpr(SamplingState.STOPS)
_INF = tl.constexpr(float("inf"))


def sampling_scores(
    card: Card, logits: Tensor, state: SamplingState, slots: Tensor, vocabulary: Tensor | None, ahead: int
) -> Tensor:
    requests, levels, siblings, columns = logits.shape
    rows, span = requests * levels * siblings, triton.cdiv(columns, MAX_PARTS * SCORE_BLOCK) * SCORE_BLOCK
    parts = triton.cdiv(columns, span)
    noisy, scores, tops = (
        logits.new_empty(shape, dtype=torch.float32) for shape in (logits.shape, logits.shape, (rows, parts))
    )
    shared = State(**vars(state)), slots.contiguous(), noisy, scores, tops, levels * siblings, columns
    card.launch(
        _score_columns,
        (rows, parts),
        *(*shared, logits.contiguous(), vocabulary, siblings, ahead, state.bias.shape[1], span),
        BLOCK=SCORE_BLOCK,
        enable_fp_fusion=False,  # Scores that tie in the reference must tie here.
    )
    floors = tops.new_empty(rows) if columns > _LONG_ROW else None
    card.launch(_drop_filtered, (rows,), *shared, parts, floors, PARTS=MAX_PARTS, BLOCK=ROW_BLOCK, num_warps=ROW_WARPS)
    if floors is not None:
        nucleus.drop_unlikely(card, *shared[:5], floors, span)
    return noisy


@triton.jit(do_not_specialize=["slots", "width", "siblings", "ahead"])
def _score_columns(
    state, slots, noisy, scores, tops, width, columns, logits, vocabulary, siblings, ahead, table_size, span,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, part = tl.program_id(0), tl.program_id(1)
    slot, origin = tl.load(slots + row // width).to(tl.int64), row.to(tl.int64) * columns
    index = tl.load(state.lengths + slot) - tl.load(state.prompt_lengths + slot) + ahead + row % width // siblings
    too_early, temperature = index < tl.load(state.min_tokens + slot), tl.load(state.temperature + slot)
    filtered, penalises = is_filtered(state, slot), is_penalised(state, slot)

    top = tl.full((BLOCK,), -_INF, tl.float32)
    for start in range(part * span, tl.minimum((part + 1) * span, columns), BLOCK):
        column = start + tl.arange(0, BLOCK)
        live = column < columns
        token = column if vocabulary is None else tl.load(vocabulary + column, live, 0)
        entry = slot * table_size + token
        score = tl.load(logits + origin + column, live, 0.0).to(tl.float32) + tl.load(state.bias + entry, live, 0.0)
        flags = tl.load(state.flags + entry, live & (penalises | too_early), 0)
        if penalises:
            score = penalised(score, tl.load(state.counts + entry, live, 0), flags, state, slot)
        score = tl.where(live & ~(too_early & (flags & _STOPS != 0)) & (score == score), score, -_INF)
        if temperature != 0:
            score = tl.div_rn(score, temperature)
            tl.store(scores + origin + column, score, live & filtered)
            top = tl.maximum(top, score)
            score = (score + gumbel(state, slot, index, token)) * temperature
        tl.store(noisy + origin + column, score, live)
    if filtered:
        tl.store(tops + row * tl.num_programs(1) + part, tl.max(top))


@triton.jit
def _split(scores, columns, top, level, low, high, BLOCK: tl.constexpr):
    """The mass of the scores whose keys reach `level`, and the nearest keys on either side, from `low` to `high`."""
    mass, nothing = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    above, below = nothing + high, nothing + low
    for start in tl.range(0, columns, BLOCK, num_stages=3):
        column = start + tl.arange(0, BLOCK)
        score = tl.where(column < columns, tl.load(scores + column, column < columns, 0.0), -_INF)
        key = to_key(score)
        mass += tl.where(key >= level, tl.exp(score - top), 0.0)
        above = tl.where(key >= level, tl.minimum(above, key), above)
        below = tl.where(key >= level, below, tl.maximum(below, key))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _nucleus_floor(scores, columns, top, floor, top_p, BLOCK: tl.constexpr):
    """The highest score from which up there is `top_p` of the mass that `floor` leaves."""
    high = to_key(top)
    total, low, _ = _split(scores, columns, top, to_key(floor), high, high, BLOCK)
    # All the scores under this level together weigh less than half of what is to be dropped.
    low = tl.maximum(low, to_key(top + tl.log((1 - top_p) * total / (2 * columns))))
    while low < high:
        middle = to_key((from_key(low) + from_key(high)) / 2)
        mass, above, below = _split(
            scores, columns, top, tl.minimum(tl.maximum(middle, low + 1), high), low, high, BLOCK
        )
        low, high = tl.where(mass >= top_p * total, above, low), tl.where(mass >= top_p * total, high, below)
    return from_key(low)


@triton.jit(do_not_specialize=["slots", "width", "parts"])
def _drop_filtered(
    state, slots, noisy, scores, tops, width, columns, parts, floors,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)
    slot = tl.load(slots + row // width)
    if is_filtered(state, slot):
        scores += row * columns
        part_tops = tl.load(tops + row * parts + part, part < parts, -_INF)
        floor, top_p = rank_floor(state, slot, scores, columns, part_tops, BLOCK), tl.load(state.top_p + slot)
        if floors is not None:
            tl.store(floors + row, floor)
        else:
            if top_p < 1:
                floor = _nucleus_floor(scores, columns, tl.max(part_tops), floor, top_p, BLOCK)
            for start in tl.range(0, columns, BLOCK, num_stages=3):
                column = start + tl.arange(0, BLOCK)
                dropped = (column < columns) & (tl.load(scores + column, column < columns, 0.0) < floor)
                tl.store(noisy + row * columns + column, -_INF, dropped)
