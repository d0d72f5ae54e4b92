"""The sampler's scores for a few candidates. A program takes one row, and filters it by comparing all pairs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import SamplingState
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.scores import State, gumbel, penalised

MAX_CANDIDATES = 256

_STOPS = tl.constexpr(SamplingState.STOPS)
_INF = tl.constexpr(float("inf"))


def sampling_scores(
    card: Card, logits: Tensor, tokens: Tensor, state: SamplingState, slots: Tensor, ahead: int
) -> Tensor:
    requests, levels, rows, count = logits.shape
    scores, most = logits.new_empty(logits.shape, dtype=torch.float32), max(16, triton.next_power_of_2(count))
    card.launch(
        _score_candidates,
        (rows, levels, requests),
        *(State(**vars(state)), slots.contiguous(), logits.contiguous(), tokens, *tokens.stride(), scores),
        *(ahead, count, state.bias.shape[1]),
        COUNT=most,
        num_warps=most // 16,
        enable_fp_fusion=False,  # Scores that tie in the reference must tie here.
    )
    return scores


@triton.jit
def _filtered(score, state, slot):
    """Min-p, top-k and top-p. Only strictly higher scores count against one, so equal scores stay or go together."""
    top_k, top_p, top = tl.load(state.top_k + slot), tl.load(state.top_p + slot), tl.max(score)
    higher = score[None, :] > score[:, None]
    kept = (top_k <= 0) | (tl.sum(higher.to(tl.int32), 1) < top_k)
    kept &= score >= top + tl.log(tl.load(state.min_p + slot))
    mass = tl.where(kept, tl.exp(score - top), 0.0)
    share = tl.sum(tl.where(higher, mass[None, :], 0.0), 1) / tl.sum(mass)
    return tl.where(kept & (share < tl.where(top_p < 1, top_p, _INF)), score, -_INF)


@triton.jit(do_not_specialize=["slots", "by_request", "by_level", "by_row", "ahead", "count"])
def _score_candidates(
    state, slots, logits, tokens, by_request, by_level, by_row, by_candidate, scores, ahead, count, table_size,
    COUNT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, level, request = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    candidate = tl.arange(0, COUNT)
    at = ((request * tl.num_programs(1) + level) * tl.num_programs(0) + row) * count + candidate
    live, slot = candidate < count, tl.load(slots + request).to(tl.int64)
    token = tl.load(tokens + request * by_request + level * by_level + row * by_row + candidate * by_candidate, live, 0)
    index = tl.load(state.lengths + slot) - tl.load(state.prompt_lengths + slot) + ahead + level

    entry = slot * table_size + token
    score, flags = tl.load(logits + at, live, 0.0) + tl.load(state.bias + entry), tl.load(state.flags + entry)
    score = penalised(score, tl.load(state.counts + entry), flags, state, slot)
    banned = (index < tl.load(state.min_tokens + slot)) & (flags & _STOPS != 0)
    score = tl.where(live & ~banned & (score == score), score, -_INF)
    temperature = tl.load(state.temperature + slot)
    if temperature != 0:
        score = _filtered(tl.div_rn(score, temperature), state, slot)
        score = (score + gumbel(state, slot, index, token)) * temperature
    tl.store(scores + at, score, live)
