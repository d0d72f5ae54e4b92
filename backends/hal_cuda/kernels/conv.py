"""The causal convolution with its SiLU and its state update, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from hal import Conv
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.chunks import VARYING, Requests, find_chunk

_TOKENS, _CHANNELS = 8, 128
_RAGGED = 16, 256, 4  # a program's tokens, channels and warps


def conv(card: Card, x: Tensor, layer: Conv, state: Tensor, slots: Tensor, kept: Tensor | None) -> Tensor:
    taps, channels = layer.weight.shape
    y, width = x.new_empty(x.shape), len(x) // len(slots)
    tokens = max(_TOKENS, triton.next_power_of_2(taps))  # so that only a request's first tile reads its state
    grid = len(slots), triton.cdiv(channels, _CHANNELS), triton.cdiv(width, tokens)
    arguments = x, layer.weight, layer.bias, state, slots, kept, y, x.stride(0), width, channels
    card.launch(_conv, grid, *arguments, PAST=taps - 1, TOKENS=tokens, CHANNELS=_CHANNELS)
    return y


def ragged_conv(card: Card, x: Tensor, layer: Conv, state: Tensor, batch: Requests) -> Tensor:
    (taps, channels), (chunk, block, warps) = layer.weight.shape, _RAGGED
    y, chunk = batch.new_output(x, channels), max(chunk, triton.next_power_of_2(taps))
    card.launch(
        _ragged_conv,
        (batch.chunks(len(x), chunk) * triton.cdiv(channels, block),),
        *(x, layer.weight, layer.bias, state, batch.offsets, batch.slots, batch.kept, y),
        *(x.stride(0), len(batch.slots), len(x)),
        CHANNELS=channels,
        PAST=taps - 1,
        CHUNK=chunk,
        BLOCK=block,
        num_warps=warps,
    )
    return y


@triton.jit
def _inputs(x, stride, memory, channels, token, live, PAST: tl.constexpr):
    """A request's inputs at `token`. Those before its first are in the state."""
    new = tl.load(x + token.to(tl.int64) * stride, live & (token >= 0), 0.0)
    old = tl.load(memory + (token + PAST) * channels, live & (token < 0), 0.0)
    return tl.where(token >= 0, new, old)


@triton.jit(do_not_specialize=["slots", "kept", "width"])
def _conv(
    x, weight, bias, state, slots, kept, y, stride, width, channels,
    PAST: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request, row = tl.program_id(0).to(tl.int64), tl.arange(0, TOKENS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    token, inside = tl.program_id(2) * TOKENS + row, channel < channels
    x += request * width * stride + channel
    memory = state + tl.load(slots + request) * PAST * channels + channel

    live = inside & (token < width)
    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tap in tl.static_range(PAST + 1):
        inputs = _inputs(x, stride, memory, channels, token + tap - PAST, live, PAST)
        total += inputs.to(tl.float32) * tl.load(weight + tap * channels + channel, inside, 0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0.0).to(tl.float32)
    tl.store(y + (request * width + token) * channels + channel, total * tl.sigmoid(total), live)

    if kept is not None:
        saved = inside & (row < PAST) & (tl.program_id(2) == 0)
        last = _inputs(x, stride, memory, channels, tl.load(kept + request) + row - PAST, saved, PAST)
        tl.debug_barrier()  # Other threads may still be reading these rows.
        tl.store(memory + row * channels, last, saved)


@triton.jit(do_not_specialize=VARYING)
def _ragged_conv(
    x, weight, bias, state, offsets, slots, kept, y, stride, requests, tokens,
    CHANNELS: tl.constexpr, PAST: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    request, owned, start, first, end = find_chunk(tl.program_id(0) // BLOCKS, offsets, kept, requests, tokens, CHUNK)
    if first >= end:
        return
    row, channel = tl.arange(0, CHUNK)[:, None], tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = channel < CHANNELS
    live = inside & (first + row < end)
    x += first.to(tl.int64) * stride

    total = tl.zeros((CHUNK, BLOCK), tl.float32)
    for tap in tl.static_range(PAST + 1):
        back = row + tap - PAST
        inputs = tl.load(x + (back * stride + channel), live & owned & (first + back >= start), 0.0)
        total += inputs.to(tl.float32) * tl.load(weight + tap * CHANNELS + channel, inside, 0.0).to(tl.float32)
    if owned & (first == start):  # Only a request's first chunk touches its state.
        memory = state + tl.load(slots + request) * PAST * CHANNELS + channel
        for tap in tl.static_range(PAST):
            inputs = tl.load(memory + (row + tap) * CHANNELS, inside & (row + tap < PAST), 0.0)
            total += inputs.to(tl.float32) * tl.load(weight + tap * CHANNELS + channel, inside, 0.0).to(tl.float32)
        saved = inside & (row < PAST)
        last = _inputs(x + channel, stride, memory, CHANNELS, end - start + row - PAST, saved, PAST)
        tl.debug_barrier()  # Other threads may still be reading these rows.
        tl.store(memory + row * CHANNELS, last, saved)
    if bias is not None:
        total += tl.load(bias + channel, inside & owned, 0.0).to(tl.float32)
    tl.store(y + first.to(tl.int64) * CHANNELS + (row * CHANNELS + channel), total * tl.sigmoid(total), live)
