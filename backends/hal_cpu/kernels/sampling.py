"""The sampler, with no sort, and with noise only for the tokens that it could make win."""

import math

import torch
from numba import float32, int64
from torch import Tensor

from hal import HalError, SamplingState
from hal_cpu.kernels.launch import Float32s, Floats, Int8s, Int32s, Int64s, Kernel, expect
from hal_cpu.kernels.native import jit, jit_sum
from hal_cpu.kernels.scalars import exp, given, rank, read, skip, unrank
from hal_cpu.kernels.softmax import largest

_IN_PROMPT, _STOPS = SamplingState.IN_PROMPT, SamplingState.STOPS
# The Gumbel noise of a uniform number is under 17, and under 4.7 if that number is at most 0.99.
_MOST_NOISE, _USUAL_UNIFORM, _USUAL_NOISE = 17.0, 0.99, 4.7


def sample(logits: Tensor, state: SamplingState, slots: Tensor, pending: Tensor, vocabulary: Tensor | None) -> Tensor:
    requests, rows, columns = logits.shape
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
    expect("slots", slots, (requests,))
    expect("pending tokens", pending, (requests, max(pending.shape[-1], rows - 1)))
    expect("a vocabulary", vocabulary, (columns,))
    low, high = (0, columns - 1) if vocabulary is None else map(int, vocabulary.aminmax())
    if not 0 <= low <= high < size:
        raise HalError(f"The logits are for tokens {low} to {high}, but the sampling tables have 0 to {size - 1}.")
    check_slots(slots, capacity)
    out = torch.empty(requests, rows, dtype=torch.int64)
    tensors = out, logits, slots, pending, vocabulary, *options, state.counts, state.flags, state.bias
    sizes = rows, columns, pending.shape[1], size
    _sample(logits.dtype, *tensors, *sizes, tasks=requests * rows, work=16 * logits.numel(), scratch=2 * columns + size)
    return out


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
    rows: int,
    columns: int,
    pending_width: int,
    size: int,
) -> bool:
    """A task is one row of logits."""
    request, row = divmod(task, rows)
    slot, ahead = slots[request], pending_width - rows + 1 + row
    index = lengths[slot] - prompt_lengths[slot] + ahead
    weights, seen = skip(scores, columns), skip(scores, 2 * columns)
    _count(seen, skip(counts, slot * size), size, skip(pending, request * pending_width), ahead)

    logits, flags, bias = skip(logits, task * columns), skip(flags, slot * size), skip(bias, slot * size)
    penalties, banned = (repetition[slot], frequency[slot], presence[slot]), _STOPS * (index < min_tokens[slot])
    if given(vocabulary):
        for at in range(columns):
            token = vocabulary[at]
            scores[at] = _penalise(read(logits, at) + bias[token], seen[token], flags[token], banned, penalties)
    else:
        for at in range(columns):
            scores[at] = _penalise(read(logits, at) + bias[at], seen[at], flags[at], banned, penalties)

    heat = temperature[slot]
    if heat == 0:
        column = _first_best(scores, columns)
    else:
        for at in range(columns):
            scores[at] /= heat
        floor = _floor(scores, weights, columns, min_p[slot], top_k[slot], top_p[slot])
        first = _mix(seed_low[slot] ^ _mix(index))
        column = _draw(scores, columns, floor, vocabulary, first, _mix(seed_high[slot] ^ _mix(first)))
    out[task] = vocabulary[column] if given(vocabulary) else column
    return True


@jit
def _count(seen: Float32s, counts: Int32s, size: int, pending: Int64s, ahead: int) -> None:
    for token in range(size):
        seen[token] = counts[token]
    for at in range(ahead):
        if 0 <= pending[at] < size:
            seen[pending[at]] += float32(1)


@jit
def _penalise(score: float, count: float, flags: int, banned: int, penalties: tuple[float, float, float]) -> float:
    repetition, frequency, presence = penalties
    if (count > 0) | (flags & _IN_PROMPT != 0):
        score = score / repetition if score > 0 else score * repetition
    score = score - frequency * count - (presence if count > 0 else float32(0))
    return float32(-math.inf) if flags & banned else score


@jit
def _first_best(scores: Float32s, size: int) -> int:
    top = largest(scores, size)
    for at in range(size):
        if scores[at] == top:
            return at
    return 0


@jit
def _floor(scores: Float32s, weights: Float32s, size: int, min_p: float, top_k: int, top_p: float) -> float:
    """The least score that min-p, top-k and top-p keep."""
    top = largest(scores, size)
    floor = top + math.log(min_p)
    if 0 < top_k < size:
        for at in range(size):
            weights[at] = 1
        floor = _cut(scores, weights, size, floor, top, float32(top_k))
    if top_p < 1:
        for at in range(size):
            weights[at] = exp(scores[at] - top)
        floor = _cut(scores, weights, size, floor, top, top_p * _weight_from(scores, weights, size, floor))
    return floor


@jit
def _cut(scores: Float32s, weights: Float32s, size: int, floor: float, top: float, wanted: float) -> float:
    """The highest level above `floor` that has `wanted` weight at or above it, or else `floor`, by bisection."""
    low, high = int64(rank(floor)), int64(rank(top))
    while low < high:
        middle = (low + high + 1) // 2
        if _weight_from(scores, weights, size, unrank(middle)) >= wanted:
            low = middle
        else:
            high = middle - 1
    return unrank(low)


@jit_sum
def _weight_from(scores: Float32s, weights: Float32s, size: int, level: float) -> float:
    total = float32(0)
    for at in range(size):
        weight = weights[at]
        total += weight if scores[at] >= level else float32(0)
    return total


@jit
def _draw(scores: Float32s, size: int, floor: float, vocabulary: Int64s, first: int, second: int) -> int:
    """The column whose score plus noise is highest, among scores from `floor` up."""
    column, best = _first_best(scores, size), float32(-math.inf)
    # No noise is below -3, so the winner reaches at least this.
    floor = max(floor, scores[column] - float32(_MOST_NOISE + 3))
    for at in range(size):
        score = scores[at]
        if score >= floor:
            token = vocabulary[at] if given(vocabulary) else at
            uniform = float32(((_mix(_mix(token ^ first) ^ second) >> 9) + 0.5) / 2**23)
            if uniform > _USUAL_UNIFORM or score + _USUAL_NOISE > best:
                noisy = score - math.log(-math.log(uniform))
                if noisy > best:
                    column, best = at, noisy
    return column


@jit
def _mix(x: int) -> int:
    """The reference sampler's hash."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ (x >> 15)
