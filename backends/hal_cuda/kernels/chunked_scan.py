"""Mamba's scan for prompts, with all chunks of tokens at once.

The state that a chunk leaves is a decay of the state that it meets, plus what it would leave from zero. So each chunk
but a request's last is first scanned from zero. A short pass over those results finds the state that each chunk meets,
and a second scan from there gives the outputs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import StateSpace
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.chunks import VARYING, Requests, find_chunk, rows_of
from hal_cuda.kernels.rowwise import gated
from hal_cuda.kernels.scans import normed, softplus

_LOG2_E = tl.constexpr(1.4426950408889634)
_CARRIED = 512  # cells of a state, for each program


class _Plan(NamedTuple):
    chunk: int = 64
    channels: int = 256  # for each program that scans
    warps: int = 4
    projected: tuple[int, int] = (64, 128)  # tokens and channels, for each program that makes steps


def _plan(size: int, dtype: torch.dtype) -> _Plan:
    plan = _Plan(projected=(32, 64)) if dtype == torch.float32 else _Plan()
    return plan if size <= 16 else plan._replace(channels=32)  # A program holds its states in registers.


def selective_scan(
    card: Card, x: Tensor, gate: Tensor, selection: Tensor, layer: StateSpace, state: Tensor, batch: Requests
) -> Tensor:
    tokens, requests, (_, channels, size) = len(x), len(batch.slots), state.shape
    plan, y = _plan(size, x.dtype), batch.new_output(x, channels)
    columns, (some_tokens, some_channels) = triton.next_power_of_2(size), plan.projected
    sizes = {"CHANNELS": channels, "SIZE": size, "COLUMNS": columns}
    # Short steps would vanish in float16.
    steps = x.new_empty(x.shape, dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)
    selected = x.new_empty(tokens, 2, columns, dtype=torch.float32)
    card.launch(
        _project_steps,
        (triton.cdiv(channels, some_channels), triton.cdiv(tokens, some_tokens)),
        *(selection, steps, selected, layer.step_weight, layer.step_bias),
        tuple(norm.weight for norm in layer.norms),
        tuple(norm.eps for norm in layer.norms),
        *(selection.stride(0), tokens),
        **sizes,
        RANK=layer.step_weight.shape[1],
        TOKENS=some_tokens,
        BLOCK=some_channels,
    )

    # A chunk that is not its request's last is full, so its first row over the chunk size is a place of its own.
    states = state.new_empty(triton.cdiv(tokens, plan.chunk), channels, size)
    elapsed = state.new_empty(len(states), channels)
    tables = states, elapsed, layer.rates, state, batch.offsets, batch.slots, batch.kept

    def scan(outputs: Tensor | None) -> None:
        card.launch(
            _scan_chunks,
            (triton.cdiv(channels, plan.channels), batch.chunks(tokens, plan.chunk)),
            *(x, gate, steps, selected, layer.skip, outputs, *tables, x.stride(0), gate.stride(0), requests, tokens),
            **sizes,
            CHUNK=plan.chunk,
            BLOCK=plan.channels,
            num_warps=plan.warps,
            num_stages=1,
        )

    scan(None)
    grid = triton.cdiv(channels * size, _CARRIED), requests
    card.launch(_carry_states, grid, *tables, CHANNELS=channels, SIZE=size, CHUNK=plan.chunk, BLOCK=_CARRIED)
    scan(y)
    return y


@triton.jit(do_not_specialize=VARYING)
def _project_steps(
    selection, steps, selected, step_weight, step_bias, gains, eps, stride, tokens,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Each token's step in every channel, and in `selected` its normed B and C."""
    take_turn(CHAINED)
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows, live, inside = selection + token * stride, token < tokens, channel < CHANNELS
    sums, squares = tl.zeros((TOKENS, BLOCK), tl.float32), tl.zeros((TOKENS, 32), tl.float32)
    for start in range(0, RANK, 32):
        k = start + tl.arange(0, 32)
        low = tl.load(rows + k[None, :], live & (k < RANK)[None, :], 0.0).to(tl.float32)
        weights = tl.load(step_weight + channel * RANK + k[:, None], inside & (k < RANK)[:, None], 0.0)
        gained = low * tl.load(gains[0] + k, k < RANK, 0.0).to(tl.float32)[None, :]
        sums = tl.dot(gained.to(weights.dtype), weights, sums, input_precision="ieee")
        squares += low * low
    sums *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / RANK + eps[0])
    tl.store(steps + token * CHANNELS + channel, softplus(sums + tl.load(step_bias + channel, inside)), live & inside)
    if tl.program_id(0) == 0:
        cells = selected + token * 2 * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(cells, normed(rows + RANK, live, gains[1], eps[1], SIZE, COLUMNS), live)
        tl.store(cells + COLUMNS, normed(rows + RANK + SIZE, live, gains[2], eps[2], SIZE, COLUMNS), live)


@triton.jit(do_not_specialize=VARYING)
def _scan_chunks(
    x, gate, steps, selected, skip, y, states, elapsed, rates, state, offsets, slots, kept,
    x_stride, gate_stride, requests, tokens,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """With no `y`, the scan from zero, which leaves each chunk's state and the sum of its steps."""
    take_turn(CHAINED)
    request, owned, _, first, end = find_chunk(tl.program_id(1), offsets, kept, requests, tokens, CHUNK)
    last, stop, place = first + CHUNK >= end, tl.minimum(first + CHUNK, end), (first // CHUNK).to(tl.int64)
    # Told of no neighbours in memory, Triton gives each thread whole channels, and then a token needs no shuffle.
    channel = tl.max_contiguous(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)[None, :]
    column = tl.max_contiguous(tl.arange(0, COLUMNS), 1)[:, None]
    inside = channel < CHANNELS
    cell, held = channel * SIZE + column, inside & (column < SIZE)
    states += place * CHANNELS * SIZE
    if y is None:
        if last | (owned == 0):
            return
        memory, total = tl.zeros((COLUMNS, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    else:
        if (first >= end) | (owned == 0):
            for blank in range(first, stop):
                tl.store(y + tl.cast(blank, tl.int64) * CHANNELS + channel, 0.0, inside)
            return
        state += tl.load(slots + request) * CHANNELS * SIZE
        memory, skips = tl.load(tl.where(last, state, states) + cell, held, 0.0), tl.load(skip + channel, inside, 0.0)
    rate = tl.load(rates + cell, held, 0.0) * _LOG2_E

    # Each token's inputs are asked for a token early, which hides the wait for them.
    token = first.to(tl.int64)
    ahead = _token_inputs(x, gate, steps, token, x_stride, gate_stride, channel, inside, CHANNELS)
    for at in range(first, stop):
        step, given, opening = ahead[0].to(tl.float32), ahead[1].to(tl.float32), ahead[2].to(tl.float32)
        more = inside & (at + 1 < stop)
        ahead = _token_inputs(x, gate, steps, token + 1, x_stride, gate_stride, channel, more, CHANNELS)
        writes = selected + token * 2 * COLUMNS + column
        memory = memory * tl.exp2(step * rate) + step * given * tl.load(writes)
        if y is None:
            total += step
        else:
            output = tl.sum(memory * tl.load(writes + COLUMNS), 0, keep_dims=True) + given * skips
            tl.store(y + token * CHANNELS + channel, gated(opening, output), inside)
        token += 1

    if y is None:
        tl.store(states + cell, memory, held)
        tl.store(elapsed + place * CHANNELS + channel, total, inside)
    elif last:
        tl.debug_barrier()
        tl.store(state + cell, memory, held)


@triton.jit
def _token_inputs(x, gate, steps, token, x_stride, gate_stride, channel, live, CHANNELS: tl.constexpr):
    return (
        tl.load(steps + token * CHANNELS + channel, live, 0.0),
        tl.load(x + token * x_stride + channel, live, 0.0),
        tl.load(gate + token * gate_stride + channel, live, 0.0),
    )


@triton.jit(do_not_specialize=VARYING)
def _carry_states(
    states, elapsed, rates, state, offsets, slots, kept,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Replace each of `states` by the state that its chunk meets. A last chunk finds its own in the request's slot."""
    take_turn(CHAINED)
    start, end = rows_of(tl.program_id(1), offsets, kept)
    if end - start <= CHUNK:
        return
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    held = cell < CHANNELS * SIZE
    state += tl.load(slots + tl.program_id(1)) * CHANNELS * SIZE + cell
    memory, rate = tl.load(state, held, 0.0), tl.load(rates + cell, held, 0.0)
    for first in tl.range(start, end - CHUNK, CHUNK, num_stages=6):
        place = tl.cast(first // CHUNK, tl.int64)
        own = states + place * CHANNELS * SIZE + cell
        decay = tl.exp(tl.load(elapsed + place * CHANNELS + cell // SIZE, held, 0.0) * rate)
        left = memory * decay + tl.load(own, held, 0.0)
        tl.store(own, memory, held)
        memory = left
    tl.store(state, memory, held)
