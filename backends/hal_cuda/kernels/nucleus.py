"""Applying top-p to long rows with the whole card: a radix search for the lowest score that stays.

Scores are searched as 32-bit keys of the same order, four bits a round. In a round, every program weighs its part of a
row from each of 16 levels up. The next launch adds up the parts, and goes on from the highest level with enough mass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.sampling import MAX_PARTS, SCORE_BLOCK, is_filtered
from hal_cuda.kernels.scores import State, from_key, to_key

_BITS, _ROUNDS, _LEVELS = tl.constexpr(4), tl.constexpr(8), tl.constexpr(16)
_INF = tl.constexpr(float("inf"))


def drop_unlikely(
    card: Card, state: State, slots: Tensor, noisy: Tensor, scores: Tensor, tops: Tensor, floors: Tensor, span: int
) -> None:
    """`tops` has the highest score of each row's parts of `span` columns. `floors` are those of min-p and top-k."""
    (rows, parts), columns = tops.shape, scores.shape[-1]
    masses = tops.new_empty(rows, _ROUNDS.value, parts, _LEVELS.value)
    bases = tops.new_empty(rows, _ROUNDS.value, dtype=torch.int32)
    for done in range(_ROUNDS.value + 1):
        card.launch(
            _search_nucleus,
            (rows, parts),
            *(state, slots, noisy, scores, tops, floors, masses, bases, rows // len(slots), columns, span, done),
            PARTS=MAX_PARTS,
            BLOCK=SCORE_BLOCK,
        )


@triton.jit
def _levels(base, turn):
    """The keys that round `turn` tries."""
    return base + (tl.arange(0, _LEVELS) << (32 - _BITS * (turn + 1)))


@triton.jit
def _settled(masses, bases, turn, top_p, PARTS: tl.constexpr):
    """The highest level of round `turn` from which up there is `top_p` of the mass."""
    parts, part, level = tl.num_programs(1), tl.arange(0, PARTS)[:, None], tl.arange(0, _LEVELS)
    first = tl.sum(tl.load(masses + part * _LEVELS + level[None, :], part < parts, 0.0), 0)
    mass = tl.sum(tl.load(masses + (turn * parts + part) * _LEVELS + level[None, :], part < parts, 0.0), 0)
    base = tl.load(bases + turn)
    return tl.max(tl.where(mass >= top_p * tl.max(first), _levels(base, turn), base))


@triton.jit(do_not_specialize=["slots", "width", "done"])
def _search_nucleus(
    state, slots, noisy, scores, tops, floors, masses, bases, width, columns, span, done,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Runs the round after those `done`, or after the last drops the scores."""
    take_turn(CHAINED)
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    slot = tl.load(slots + row // width)
    top_p = tl.load(state.top_p + slot)
    if is_filtered(state, slot) & ((done == _ROUNDS) | (top_p < 1)):
        scores, masses, bases = scores + row * columns, masses + row * _ROUNDS * parts * _LEVELS, bases + row * _ROUNDS
        floor, base = tl.load(floors + row), tl.full((), -(2**31), tl.int32)
        if (done > 0) & (top_p < 1):
            base = _settled(masses, bases, done - 1, top_p, PARTS)
        first, end = part * span, tl.minimum((part + 1) * span, columns)
        if done == _ROUNDS:
            for start in range(first, end, BLOCK):
                column = start + tl.arange(0, BLOCK)
                score = tl.load(scores + column, column < columns, 0.0)
                dropped = (score < floor) | (score < from_key(base))  # The lowest key is a NaN, which drops nothing.
                tl.store(noisy + row * columns + column, -_INF, (column < columns) & dropped)
        else:
            top = tl.max(tl.load(tops + row * parts + tl.arange(0, PARTS), tl.arange(0, PARTS) < parts, -_INF))
            sums = tl.zeros((_LEVELS, BLOCK // 8), tl.float32)
            for start in tl.range(first, end, BLOCK // 8, loop_unroll_factor=8):
                place = start + tl.arange(0, BLOCK // 8)[None, :]
                own = tl.load(scores + place, place < columns, -_INF)
                mass = tl.where(own >= floor, tl.exp(own - top), 0.0)
                sums += tl.where(to_key(own) >= _levels(base, done)[:, None], mass, 0.0)
            tl.store(masses + (done * parts + part) * _LEVELS + tl.arange(0, _LEVELS), tl.sum(sums, 1))
            tl.store(bases + done, base, part == 0)
