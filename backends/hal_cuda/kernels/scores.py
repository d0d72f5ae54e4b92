"""What the kernels that rank tokens share: penalties, noise, and finding the best."""

from collections import namedtuple

import triton
import triton.language as tl

from hal import SamplingState

_IN_PROMPT = tl.constexpr(SamplingState.IN_PROMPT)
_INT_MAX = tl.constexpr(2**31 - 1)

# Kernels take named tuples of tensors, but no dataclasses.
State = namedtuple("State", SamplingState.__match_args__)  # type: ignore[misc]


@triton.jit
def is_penalised(state, slot):
    frequency, presence = tl.load(state.frequency_penalty + slot), tl.load(state.presence_penalty + slot)
    penalises = (tl.load(state.repetition_penalty + slot) != 1) | (frequency != 0) | (presence != 0)
    return penalises.to(tl.int32) != 0  # Triton's interpreter cannot broadcast a comparison of two floats.


@triton.jit
def penalised(score, counts, flags, state, slot):
    repetition = tl.load(state.repetition_penalty + slot)
    frequency, presence = tl.load(state.frequency_penalty + slot), tl.load(state.presence_penalty + slot)
    punished = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
    score = tl.where((counts > 0) | (flags & _IN_PROMPT != 0), punished, score)
    return score - frequency * counts - tl.where(counts > 0, presence, 0.0)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _noise_bits(seed_low, seed_high, index, token):
    """The same 23 bits as the reference sampler's `noise_bits`."""
    first = _mix(seed_low.to(tl.uint32) ^ _mix(index.to(tl.uint32)))
    second = _mix(seed_high.to(tl.uint32) ^ _mix(first))
    return _mix(_mix(token.to(tl.uint32) ^ first) ^ second) >> 9


@triton.jit
def gumbel(state, slot, index, token):
    """The noise of `token` as a request's output number `index`."""
    bits = _noise_bits(tl.load(state.seed_low + slot), tl.load(state.seed_high + slot), index, token)
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def first_best(values, places):
    """The highest of `values`, and the lowest of the `places` that have it."""
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, places, _INT_MAX))


@triton.jit
def _flip(bits):
    return bits ^ ((bits >> 31) & _INT_MAX)


@triton.jit
def to_key(score):
    """An int32 with the order of the float32 `score`."""
    return _flip(score.to(tl.int32, bitcast=True))


@triton.jit
def from_key(key):
    return _flip(key).to(tl.float32, bitcast=True)
