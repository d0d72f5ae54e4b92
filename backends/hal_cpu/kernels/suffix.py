"""Suffix lookup, as `hal.ops.lookup` defines it: a scan of each request's text, then the vote."""

import math

import torch
from torch import Tensor

from hal import HalError
from hal.ops.lookup import DOUBT, LONGEST, OWN_WEIGHT, VOTERS
from hal_cpu.kernels.launch import Float32s, Int32s, Int64s, Kernel, expect
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.scalars import skip, typed_like

_STRIDE = 64  # places that are searched for the last token at once


def suffix_lookup(
    tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, store: Tensor | None
) -> tuple[Tensor, Tensor]:
    (rows, capacity), (requests,), size = tokens.shape, slots.shape, 0 if store is None else len(store)
    expect("lengths", lengths, (rows,))
    expect("store", store, (size,))
    drafts, chances = torch.empty(requests, count, dtype=torch.int64), torch.empty(requests, count, dtype=torch.float32)
    arguments = drafts, chances, tokens, lengths, slots, store, rows, capacity, size, count
    fault = f"Slots must be among the token table's {rows} rows, and lengths from 1 to its capacity, {capacity}."
    work = requests * (capacity + size)
    if not _suffix_lookup(torch.int64, *arguments, tasks=requests, work=work, scratch=4 * VOTERS, fault=fault):
        raise HalError(fault)
    return drafts, chances


@jit
def _scan(text: Int64s, ends: int, number: int, history: Int64s, last: int, matches: Int32s, places: Int32s) -> None:
    """Let the places of `text` before `ends` take the lanes where they match no worse. The first has this `number`."""
    wanted = history[last]
    for first in range(0, ends, _STRIDE):
        stretch, width, found = skip(text, first), min(_STRIDE, ends - first), False
        for at in range(width):  # It has no branch, so it vectorises.
            found |= stretch[at] == wanted
        for index in range(first, first + width * found):
            match = 0
            while match < min(LONGEST, index + 1, last + 1) and text[index - match] == history[last - match]:
                match += 1
            if match and match >= matches[index % VOTERS]:
                matches[index % VOTERS], places[index % VOTERS] = match, number + index


@Kernel
def _suffix_lookup(
    request: int,
    scratch: Float32s,
    drafts: Int64s,
    chances: Float32s,
    tokens: Int64s,
    lengths: Int64s,
    slots: Int64s,
    store: Int32s,
    rows: int,
    capacity: int,
    size: int,
    count: int,
) -> bool:
    slot = slots[request]
    if not (0 <= slot < rows and 0 < lengths[slot] <= capacity):
        return False
    history, last = skip(tokens, slot * capacity), lengths[slot] - 1
    matches = typed_like(scratch, store)  # 0 for one that does not vote
    places, proposed, weights = skip(matches, VOTERS), skip(matches, 2 * VOTERS), skip(matches, 3 * VOTERS)
    for voter in range(VOTERS):
        matches[voter] = 0
    _scan(store, size, 0, history, last, matches, places)
    _scan(history, last, size, history, last, matches, places)

    chance = 1.0
    for ahead in range(count):
        total = 0
        for voter in range(VOTERS):
            place, token, weight = places[voter], -1, (matches[voter] + ahead) ** 2
            if matches[voter] and place >= size:
                end = place - size
                token, weight = history[end + 1 + ahead % (last - end)], weight * OWN_WEIGHT
            elif matches[voter] and place + 1 + ahead < size:
                token = store[place + 1 + ahead]
            proposed[voter], weights[voter] = token, weight if token >= 0 else 0
            total += weights[voter]

        draft, most, latest = 0, 0, 0
        for voter in range(VOTERS):
            if weights[voter]:
                support = 0
                for other in range(VOTERS):
                    support += weights[other] * (proposed[other] == proposed[voter])
                if support > most or (support == most and places[voter] > latest):
                    draft, most, latest = proposed[voter], support, places[voter]
        chance *= most / (total + DOUBT * math.sqrt(total)) if total else 0
        drafts[request * count + ahead], chances[request * count + ahead] = draft, chance
        for voter in range(VOTERS):
            if proposed[voter] != draft:
                matches[voter] = 0
    return True
