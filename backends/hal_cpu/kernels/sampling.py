"""The sampler, with no sort, and with noise only for the tokens that it could make win."""

import math

import torch
from numba import float32, int32, uint32
from torch import Tensor

from hal import HalError, SamplingState
from hal_cpu.kernels.filters import least_kept
from hal_cpu.kernels.launch import Bools, Float32s, Floats, Int8s, Int32s, Int64s, Kernel, expect
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.scalars import given, rank, read, skip
from hal_cpu.kernels.softmax import TILE, find, first_best, reaches

_IN_PROMPT, _STOPS = SamplingState.IN_PROMPT, SamplingState.STOPS

Key = tuple[int, int]  # of one output's noise


def sample(
    logits: Tensor, state: SamplingState, slots: Tensor, pending: Tensor, vocabulary: Tensor | None, tree: Tensor | None
) -> Tensor:
    (requests, rows, columns), (capacity, size) = logits.shape, state.counts.shape
    _check_columns(logits, state, slots, vocabulary)
    expect("pending tokens", pending, (requests, max(pending.shape[-1], rows - 1)))
    expect("a tree's mask", tree, (requests, rows, pending.shape[1]))
    out = torch.empty(requests, rows, dtype=torch.int64)
    arguments = out, logits, slots, pending, vocabulary, tree, *_tables(state), rows, columns, pending.shape[1]
    work, scratch, fault = 16 * logits.numel(), 3 * columns + size, _fault(state)
    if not _sample(logits.dtype, *arguments, tasks=requests * rows, work=work, scratch=scratch, fault=fault):
        check_slots(slots, capacity)
        raise _out_of_range(fault, slots if vocabulary is None else vocabulary)
    return out


def sampling_scores(
    logits: Tensor, state: SamplingState, slots: Tensor, vocabulary: Tensor | None, ahead: int
) -> Tensor:
    (requests, levels, rows, columns), fault = logits.shape, _fault(state)
    _check_columns(logits, state, slots, vocabulary)
    out = torch.empty(logits.shape, dtype=torch.float32)
    arguments = out, logits, slots, vocabulary, *_tables(state), levels, rows, columns, ahead
    tasks, work = requests * levels * rows, 16 * logits.numel()
    if not _score(logits.dtype, *arguments, tasks=tasks, work=work, scratch=2 * columns, fault=fault):
        check_slots(slots, len(state.counts))
        raise _out_of_range(fault, slots if vocabulary is None else vocabulary)
    return out


def _check_columns(logits: Tensor, state: SamplingState, slots: Tensor, vocabulary: Tensor | None) -> None:
    columns, size = logits.shape[-1], state.counts.shape[1]
    expect("slots", slots, (len(logits),))
    expect("a vocabulary", vocabulary, (columns,))
    if columns < 1 or (vocabulary is None and columns > size):
        raise HalError(f"The logits are for tokens 0 to {columns - 1}, but the sampling tables have 0 to {size - 1}.")


def _tables(state: SamplingState) -> tuple[Tensor | int, ...]:
    """The kernels' arguments from `lengths` to `size`."""
    capacity, size = state.counts.shape
    options = (
        *(state.lengths, state.prompt_lengths, state.min_tokens, state.seed_low, state.seed_high, state.top_k),
        *(state.temperature, state.top_p, state.min_p),
        *(state.repetition_penalty, state.frequency_penalty, state.presence_penalty),
    )
    for option in options:
        expect("a sampling option", option, (capacity,))
    expect("token flags", state.flags, (capacity, size))
    expect("a logit bias", state.bias, (capacity, size))
    return *options, state.counts, state.flags, state.bias, capacity, size


def _fault(state: SamplingState) -> str:
    capacity, size = state.counts.shape
    return (
        f"The sampling tables have slots 0 to {capacity - 1} and tokens 0 to {size - 1}, and an index is not among them"
    )


def _out_of_range(fault: str, tokens: Tensor) -> HalError:
    return HalError(f"{fault}: the logits are for tokens {tokens.min()} to {tokens.max()}.")


def check_slots(slots: Tensor, capacity: int) -> None:
    for slot in slots.tolist():
        if not 0 <= slot < capacity:
            raise HalError(f"Slot {slot} is outside the tables, which have slots 0 to {capacity - 1}.")


@Kernel
def _sample(
    task: int,
    scores: Float32s,
    out: Int64s,
    logits: Floats,
    slots: Int64s,
    pending: Int64s,
    vocabulary: Int64s,
    tree: Bools,
    lengths: Int64s,
    prompt_lengths: Int64s,
    min_tokens: Int64s,
    seed_low: Int64s,
    seed_high: Int64s,
    top_k: Int64s,
    temperature: Float32s,
    top_p: Float32s,
    min_p: Float32s,
    repetition: Float32s,
    frequency: Float32s,
    presence: Float32s,
    counts: Int32s,
    flags: Int8s,
    bias: Float32s,
    capacity: int,
    size: int,
    rows: int,
    columns: int,
    pending_width: int,
) -> bool:
    """A task is one row of logits."""
    request, row = divmod(task, rows)
    slot, spare, seen = slots[request], skip(scores, columns), skip(scores, 3 * columns)
    if not 0 <= slot < capacity or (given(vocabulary) and not _within(vocabulary, columns, size)):
        return False
    marks, ahead = skip(tree, task * pending_width), pending_width - rows + 1 + row
    if given(tree):
        ahead = 0
        for at in range(pending_width):
            ahead += marks[at] != 0
    index = lengths[slot] - prompt_lengths[slot] + ahead

    flags = skip(flags, slot * size)
    _add_bias(scores, skip(logits, task * columns), skip(bias, slot * size), vocabulary, columns)

    penalties, banned = (repetition[slot], frequency[slot], presence[slot]), _STOPS * (index < min_tokens[slot])
    if banned or repetition[slot] != 1 or frequency[slot] != 0 or presence[slot] != 0:
        counts, pending = skip(counts, slot * size), skip(pending, request * pending_width)
        for token in range(size):
            seen[token] = counts[token]
        for at in range(pending_width):
            if (marks[at] != 0 if given(tree) else at < ahead) and 0 <= pending[at] < size:
                seen[pending[at]] += float32(1)
        if given(vocabulary):
            for at in range(columns):
                scores[at] = _penalise(scores[at], seen[vocabulary[at]], flags[vocabulary[at]], banned, penalties)
        else:
            for at in range(columns):
                scores[at] = _penalise(scores[at], seen[at], flags[at], banned, penalties)

    heat = temperature[slot]
    if heat == 0:
        column = first_best(scores, columns)
    else:
        for at in range(columns):
            scores[at] /= heat
        floor = least_kept(scores, spare, columns, min_p[slot], top_k[slot], top_p[slot])
        column = _draw(scores, spare, columns, floor, vocabulary, _key(seed_low[slot], seed_high[slot], index))
    out[task] = vocabulary[column] if given(vocabulary) else column
    return True


@Kernel
def _score(
    task: int,
    spare: Float32s,
    out: Float32s,
    logits: Floats,
    slots: Int64s,
    vocabulary: Int64s,
    lengths: Int64s,
    prompt_lengths: Int64s,
    min_tokens: Int64s,
    seed_low: Int64s,
    seed_high: Int64s,
    top_k: Int64s,
    temperature: Float32s,
    top_p: Float32s,
    min_p: Float32s,
    repetition: Float32s,
    frequency: Float32s,
    presence: Float32s,
    counts: Int32s,
    flags: Int8s,
    bias: Float32s,
    capacity: int,
    size: int,
    levels: int,
    rows: int,
    columns: int,
    ahead: int,
) -> bool:
    """A task is one row of logits."""
    slot, scores = slots[task // rows // levels], skip(out, task * columns)
    if not 0 <= slot < capacity or (given(vocabulary) and not _within(vocabulary, columns, size)):
        return False
    index, heat = lengths[slot] - prompt_lengths[slot] + ahead + task // rows % levels, temperature[slot]
    _add_bias(scores, skip(logits, task * columns), skip(bias, slot * size), vocabulary, columns)
    penalties, banned = (repetition[slot], frequency[slot], presence[slot]), _STOPS * (index < min_tokens[slot])
    if banned or repetition[slot] != 1 or frequency[slot] != 0 or presence[slot] != 0:
        for at in range(columns):
            cell = slot * size + (vocabulary[at] if given(vocabulary) else at)
            scores[at] = _penalise(scores[at], float32(counts[cell]), flags[cell], banned, penalties)
    if heat:
        for at in range(columns):
            scores[at] /= heat
        floor = least_kept(scores, spare, columns, min_p[slot], top_k[slot], top_p[slot])
        key = _key(seed_low[slot], seed_high[slot], index)
        for at in range(columns):
            token = vocabulary[at] if given(vocabulary) else at
            scores[at] = _noisy(scores[at], token, key) * heat if scores[at] >= floor else float32(-math.inf)
    return True


@jit
def _add_bias(scores: Float32s, logits: Floats, bias: Float32s, vocabulary: Int64s, columns: int) -> None:
    if given(vocabulary):
        for at in range(columns):
            scores[at] = read(logits, at) + bias[vocabulary[at]]
    else:
        for at in range(columns):
            scores[at] = read(logits, at) + bias[at]


@jit
def _within(tokens: Int64s, count: int, size: int) -> bool:
    outside = False
    for at in range(count):
        outside |= (tokens[at] < 0) | (tokens[at] >= size)
    return not outside


@jit
def _penalise(score: float, count: float, flags: int, banned: int, penalties: tuple[float, float, float]) -> float:
    repetition, frequency, presence = penalties
    if (count > 0) | (flags & _IN_PROMPT != 0):
        score = score / repetition if score > 0 else score * repetition
    score = score - frequency * count - (presence if count > 0 else float32(0))
    return float32(-math.inf) if flags & banned else score


@jit
def _draw(scores: Float32s, bounds: Float32s, size: int, floor: float, vocabulary: Int64s, key: Key) -> int:
    """The column whose score plus noise is highest, among scores from `floor` up.

    A bound on each sum is quick to compute, and few bounds reach the best sum so far.
    """
    for start in range(0, size, TILE):
        some, into, count = skip(scores, start), skip(bounds, start), min(TILE, size - start)
        if count == TILE and not reaches(some, floor):
            for at in range(TILE):
                into[at] = -math.inf
        elif given(vocabulary):
            for at in range(count):
                into[at] = _bound(some[at], floor, vocabulary[start + at], key)
        else:
            for at in range(count):
                into[at] = _bound(some[at], floor, start + at, key)
    column = first_best(bounds, size)
    best = _noisy(scores[column], vocabulary[column] if given(vocabulary) else column, key)
    at = find(bounds, 0, size, best)
    while at < size:
        noisy = _noisy(scores[at], vocabulary[at] if given(vocabulary) else at, key)
        if noisy > best or (noisy == best and at < column):
            column, best = at, noisy
        at = find(bounds, at + 1, size, best)
    return column


@jit
def _bound(score: float, floor: float, token: int, key: Key) -> float:
    """The noise of a uniform u is under -log(1 - u). That is at most ln 2 times minus the exponent of 1 - u."""
    exponent = int32(rank(float32(1) - _uniform(token, key)) >> 23)
    return score + float32(0.7) * float32(int32(127 - exponent)) if score >= floor else float32(-math.inf)


@jit
def _noisy(score: float, token: int, key: Key) -> float:
    return score - math.log(-math.log(_uniform(token, key)))


@jit
def _uniform(token: int, key: Key) -> float:
    bits = _mix(_mix(uint32(token) ^ key[0]) ^ key[1]) >> 9
    return (float32(int32(bits)) + float32(0.5)) * float32(2.0**-23)


@jit
def _key(seed_low: int, seed_high: int, index: int) -> Key:
    first = _mix(seed_low ^ _mix(index))
    return first, _mix(seed_high ^ _mix(first))


@jit
def _mix(x: int) -> int:
    """The reference sampler's hash. Numba widens each result, and the casts keep a vector's lanes at 32 bits."""
    y = uint32(x)
    y = uint32((y ^ (y >> 16)) * 0x21F0AAAD)
    y = uint32((y ^ (y >> 15)) * 0x735A2D97)
    return uint32(y ^ (y >> 15))
