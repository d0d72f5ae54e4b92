"""Suffix lookup, as `hal.ops.lookup` defines it: several programs scan each request's text, and one warp votes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal.ops.lookup import DOUBT, LONGEST, OWN_WEIGHT, VOTERS
from hal_cuda.kernels.card import Card, take_turn

_ROWS = 64  # of `VOTERS` places, scanned at a time
_FEWEST_PARTS, _MOST_PARTS = 8, 64  # programs for a request: even in a full batch, one long text must not hold it up


def suffix_lookup(
    card: Card, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, store: Tensor | None
) -> tuple[Tensor, Tensor]:
    requests, capacity, size = len(slots), tokens.shape[1], 0 if store is None else len(store)
    wanted = min(max(_FEWEST_PARTS, 4 * card.processors // requests), _MOST_PARTS)
    parts = min(wanted, triton.cdiv(max(capacity, size), _ROWS * VOTERS))
    ranks = tokens.new_empty(requests, parts, VOTERS, dtype=torch.int32)
    drafts, chances = tokens.new_empty(requests, count), tokens.new_empty(requests, count, dtype=torch.float32)
    shared = ranks if store is None else store.contiguous()  # with a size of 0 it is not read
    common = tokens.contiguous(), lengths.contiguous(), slots.contiguous(), shared, ranks, capacity, size, parts
    card.launch(_scan_places, (requests, parts), *common, _ROWS, VOTERS, LONGEST, num_warps=8)
    constants = _MOST_PARTS, VOTERS, OWN_WEIGHT, DOUBT
    card.launch(_vote, (requests,), *common, drafts, chances, count, *constants, num_warps=1)
    return drafts, chances


@triton.jit
def _best_in_lanes(
    text, ends, history, last, span, parts, ROWS: tl.constexpr, VOTERS: tl.constexpr, LONGEST: tl.constexpr
):
    """Each lane's highest `match * span + index`, among this program's share of the places before `ends`."""
    tile = tl.arange(0, ROWS)[:, None] * VOTERS + tl.arange(0, VOTERS)[None, :]
    best = tl.zeros((ROWS, VOTERS), tl.int32)
    for first in range(tl.program_id(1) * ROWS * VOTERS, ends, parts * ROWS * VOTERS):
        index = first + tile
        found = tl.load(text + index, index < ends, -1).to(tl.int32) == tl.load(history + last).to(tl.int32)
        matching, matches = found, found.to(tl.int32)
        for back in tl.static_range(1, LONGEST):  # Masked by `found` alone, these loads need not wait for each other.
            wanted = tl.load(history + last - back, last >= back, -2).to(tl.int32)
            matching &= tl.load(text + index - back, found & (index >= back), -1).to(tl.int32) == wanted
            matches += matching.to(tl.int32)
        best = tl.maximum(best, tl.where(found, matches * span + index, 0))
    return tl.max(best, 0)


@triton.jit(do_not_specialize=["lengths", "slots", "capacity", "size", "parts"])
def _scan_places(
    tokens, lengths, slots, store, ranks, capacity, size, parts,
    ROWS: tl.constexpr, VOTERS: tl.constexpr, LONGEST: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request = tl.program_id(0)
    slot = tl.load(slots + request).to(tl.int64)
    history, last = tokens + slot * capacity, tl.maximum(tl.load(lengths + slot) - 1, 0).to(tl.int32)
    span = size + capacity
    own = _best_in_lanes(history, last, history, last, span, parts, ROWS, VOTERS, LONGEST)
    stored = _best_in_lanes(store, size, history, last, span, parts, ROWS, VOTERS, LONGEST)
    row = request * parts + tl.program_id(1)
    tl.store(ranks + row * VOTERS + tl.arange(0, VOTERS), tl.maximum(own + size, stored))


@triton.jit(do_not_specialize=["lengths", "slots", "capacity", "size", "parts", "count"])
def _vote(
    tokens, lengths, slots, store, ranks, capacity, size, parts, drafts, chances, count,
    PARTS: tl.constexpr, VOTERS: tl.constexpr, OWN_WEIGHT: tl.constexpr, DOUBT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request = tl.program_id(0)
    slot = tl.load(slots + request).to(tl.int64)
    history, last = tokens + slot * capacity, tl.maximum(tl.load(lengths + slot) - 1, 0).to(tl.int32)
    span, part = size + capacity, tl.arange(0, PARTS)[:, None]
    rank = tl.max(
        tl.load(ranks + (request * parts + part) * VOTERS + tl.arange(0, VOTERS)[None, :], part < parts, 0), 0
    )
    matches, place = rank // span, rank % span
    own, end = place >= size, place - size
    period = tl.maximum(last - end, 1)

    voting, chance = matches > 0, tl.full((), 1, tl.float32)
    for ahead in range(count):
        stored = tl.load(store + place + 1 + ahead, (matches > 0) & (place + 1 + ahead < size), -1)
        repeated = tl.load(history + end + 1 + ahead % period, (matches > 0) & own, -1).to(tl.int32)
        token = tl.where(own, repeated, stored)
        voting &= token >= 0
        weight = tl.where(voting, (matches + ahead) * (matches + ahead) * tl.where(own, OWN_WEIGHT, 1), 0)
        support = tl.where(voting, tl.sum(tl.where(token[:, None] == token[None, :], weight[None, :], 0), 1), 0)
        most, total = tl.max(support), tl.maximum(tl.sum(weight), 1).to(tl.float32)
        latest = tl.max(tl.where(support == most, place, -1))
        draft = tl.max(tl.where(voting & (place == latest), token, 0))
        chance *= most.to(tl.float32) / (total + DOUBT * tl.sqrt(total))
        tl.store(drafts + request * count + ahead, draft)
        tl.store(chances + request * count + ahead, chance)
        voting &= token == draft
