"""The router: float32 logits, then each token's choice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Router
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.prefetch import prefetch, row_bytes, thread_numbers

_PARTS = 8  # of the hidden size: the weight has too few rows to keep the card busy otherwise
_MANY_TOKENS = 2048  # Past this, the tokens alone keep it busy.
_DEPTH = 64
_WORST = tl.constexpr(-1e30)  # the merit of NaN: still above an expert that is taken or barred
_TAKEN = tl.constexpr(1 - 2**31)


def route(card: Card, x: Tensor, router: Router, exact: bool = False) -> tuple[Tensor, Tensor]:
    """`exact` takes the same tile for any number of tokens."""
    tokens, (experts, hidden) = len(x), router.weight.shape
    parts = _PARTS if exact or tokens <= _MANY_TOKENS else 1
    logits = x.new_empty(tokens, parts, experts, dtype=torch.float32)
    tile = 16 if exact or tokens <= 256 else 64
    grid = triton.cdiv(tokens, tile), triton.cdiv(experts, tile), parts
    span = triton.cdiv(hidden, parts * _DEPTH) * _DEPTH
    sizes = tokens, experts, hidden, span, row_bytes(router.weight, experts)
    card.launch(_logits, grid, x, router.weight, logits, *sizes, TILE=tile, DEPTH=_DEPTH)

    chosen = x.new_empty(tokens, router.count, dtype=torch.int32)
    shares = x.new_empty(tokens, router.count, dtype=torch.float32)
    groups = router.groups if router.kept_groups < router.groups else 1
    card.launch(
        _pick,
        (tokens,),
        *(logits, router.logit_bias, router.bias, chosen, shares),
        *(groups, experts // groups, router.kept_groups, router.count),
        float(router.scale),
        router.EPS if router.renormalise else None,
        PARTS=parts,
        GROUPS=triton.next_power_of_2(groups),
        MEMBERS=triton.next_power_of_2(experts // groups),
        num_warps=1,
    )
    return chosen, shares


@triton.jit(do_not_specialize=["tokens"])
def _logits(
    x, weight, logits, tokens, experts, hidden, span, ahead,
    TILE: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    if CHAINED:
        thread = thread_numbers()
        row = tl.program_id(1) * TILE + thread
        asks = (thread < TILE) & (row < experts) & (tl.program_id(0) + tl.program_id(2) == 0)
        prefetch(weight + row * hidden, tl.where(asks, ahead, 0))
    take_turn(CHAINED)
    token = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    expert, part = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :], tl.program_id(2)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, span, DEPTH):
        k = part * span + start + tl.arange(0, DEPTH)
        some_x = tl.load(x + token * hidden + k[None, :], (token < tokens) & (k < hidden)[None, :], 0.0)
        some_weights = tl.load(weight + expert * hidden + k[:, None], (expert < experts) & (k < hidden)[:, None], 0.0)
        sums = tl.dot(some_x, some_weights, sums, input_precision="ieee")
    at = (token * tl.num_programs(2) + part) * experts + expert
    tl.store(logits + at, sums, (token < tokens) & (expert < experts))


@triton.jit
def _in_best_groups(merits, kept_groups, GROUPS: tl.constexpr, MEMBERS: tl.constexpr):
    best, where = tl.max(merits, 1, return_indices=True)
    worth = best + tl.max(tl.where(tl.arange(0, MEMBERS)[None, :] == where[:, None], -float("inf"), merits), 1)
    own, other = tl.arange(0, GROUPS)[:, None], tl.arange(0, GROUPS)[None, :]
    beaten = (worth[None, :] > worth[:, None]) | ((worth[None, :] == worth[:, None]) & (other < own))
    return tl.sum(beaten.to(tl.int32), 1, keep_dims=True) < kept_groups


@triton.jit(do_not_specialize=["groups", "members", "kept_groups", "count"])
def _pick(
    logits, logit_bias, bias, chosen, shares, groups, members, kept_groups, count, scale, eps,
    PARTS: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    token, experts = tl.program_id(0).to(tl.int64), groups * members
    group, member = tl.arange(0, GROUPS)[:, None], tl.arange(0, MEMBERS)[None, :]
    live = (group < groups) & (member < members)
    expert = tl.where(live, group * members + member, experts)
    scores = tl.zeros((GROUPS, MEMBERS), tl.float32)
    for part in tl.static_range(PARTS):
        scores += tl.load(logits + (token * PARTS + part) * experts + expert, live, -float("inf"))
    if logit_bias is not None:
        scores += tl.load(logit_bias + expert, live, 0.0)
    if bias is None:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
        merits = scores
    else:
        scores = tl.sigmoid(scores)
        merits = scores + tl.load(bias + expert, live, 0.0)
    merits = tl.where(live, tl.where(merits > _WORST, merits, _WORST), -float("inf"))
    if GROUPS > 1:
        merits = tl.where(_in_best_groups(merits, kept_groups, GROUPS, MEMBERS), merits, -float("inf"))

    # As integers in the same order, of which a warp finds the highest in one instruction.
    bits = merits.to(tl.int32, bitcast=True)
    keys, place = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), tl.full((GROUPS, MEMBERS), -1, tl.int32)
    for at in range(count):
        picked = expert == tl.min(tl.where(keys == tl.max(keys), expert, experts))
        keys, place = tl.where(picked, _TAKEN, keys), tl.where(picked, at, place)
    if eps is not None:
        scores /= tl.sum(tl.where(place >= 0, scores, 0.0)) + eps
    tl.store(chosen + token * count + place, expert, place >= 0)
    tl.store(shares + token * count + place, scores * scale, place >= 0)
