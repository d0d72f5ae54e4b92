"""Mamba-2's scan. A program holds some channels of one head's state in registers, from first token to last.

Steps go a token at a time, and prompts a chunk at a time on tensor cores. Take a chunk that starts from the state S.
Let d[i] be the decay from its start through token i, and D[i, j] that from after token j through token i. Then

    outputs = d * C S' + (D * C B', up to the diagonal) @ (step * x)

and it leaves the state d[-1] * S + (D[-1] * step * x)' @ B. A group's norm spans several programs' outputs, so it is
a kernel of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Mamba2
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.chunks import PRECISION, VARYING, Requests, find_chunk, rows_of, summed_logs
from hal_cuda.kernels.rowwise import gated
from hal_cuda.kernels.scans import softplus, steps_taken

MAX_STATE_SIZE = 256  # of a channel; a head may have any number of them
_STEP_CELLS = 1024  # of a state, for each program of a step
_FACTORS = tl.constexpr(4)  # for each token and head; `_chunk_decays` lists them
_DECAY_HEADS = 16  # for each program of `_chunk_decays`
_NORMED_AT_ONCE = 2048
_LARGEST = torch.finfo(torch.float32).max


class _Plan(NamedTuple):
    chunk: int
    channels: int  # of a head, for each program
    stages: int
    warps: int


def _plan(card: Card, dtype: torch.dtype, size: int) -> _Plan:
    chunk, warps = (64, 4) if size <= 128 else (32, 8)
    if dtype == torch.bfloat16:
        return _Plan(chunk, 64, 3 if card.shared_bytes >= 160 * 1024 else 2, warps)
    return _Plan(chunk // 2, chunk // 2, 1, warps)


def scan_steps(
    card: Card,
    xbc: Tensor,
    gate: Tensor,
    steps: Tensor,
    layer: Mamba2,
    state: Tensor,
    slots: Tensor,
    kept: Tensor | None,
) -> Tensor:
    sizes, outputs = _sizes(xbc, state), xbc.new_empty(gate.shape, dtype=torch.float32)
    rows = min(_STEP_CELLS // sizes["COLUMNS"], triton.next_power_of_2(sizes["HEAD"]))
    card.launch(
        _mamba2_steps,
        (len(slots), sizes["HEADS"], triton.cdiv(sizes["HEAD"], rows)),
        *(xbc, steps, state, slots, kept, outputs, layer.step_bias, layer.rates, layer.skip, _limits(layer)),
        *(xbc.stride(0), steps.stride(0), len(xbc) // len(slots)),
        **sizes,
        ROWS=rows,
        num_warps=1,  # Within a warp, each token's sums need no barrier.
        num_stages=1,
    )
    return _normed(card, outputs, gate, xbc.new_empty(gate.shape), layer, sizes["GROUPS"], None)


def scan_chunks(
    card: Card, xbc: Tensor, gate: Tensor, steps: Tensor, layer: Mamba2, state: Tensor, batch: Requests
) -> Tensor:
    sizes, (tokens, heads), requests = _sizes(xbc, state), steps.shape, len(batch.slots)
    plan, y = _plan(card, xbc.dtype, sizes["SIZE"]), batch.new_output(xbc, gate.shape[1])
    factors = xbc.new_empty(heads, tokens, _FACTORS.value, dtype=torch.float32)
    # A state can outgrow float16, so such a model multiplies in float32.
    outputs = batch.new_output(factors[0], y.shape[1]) if y.dtype == torch.float16 else y
    card.launch(
        _chunk_decays,
        (batch.chunks(tokens, plan.chunk), triton.cdiv(heads, _DECAY_HEADS)),
        *(steps, factors, batch.offsets, batch.kept, layer.step_bias, layer.rates, _limits(layer)),
        *(steps.stride(0), requests, tokens),
        HEADS=heads,
        BLOCK=_DECAY_HEADS,
        CHUNK=plan.chunk,
    )
    rows = max(16, min(plan.channels, triton.next_power_of_2(sizes["HEAD"])))
    card.launch(
        _mamba2_chunks,
        (triton.cdiv(sizes["HEAD"], rows), heads, requests),
        *(xbc, factors, state, batch.offsets, batch.slots, batch.kept, outputs, layer.skip, xbc.stride(0), tokens),
        **sizes,
        ROWS=rows,
        CHUNK=plan.chunk,
        PRECISION=PRECISION[xbc.dtype],
        STAGES=plan.stages,
        num_warps=plan.warps,
    )
    return _normed(card, outputs, gate, y, layer, sizes["GROUPS"], batch.offsets)


def _sizes(xbc: Tensor, state: Tensor) -> dict[str, int]:
    _, heads, head_size, size = state.shape
    groups, columns = (xbc.shape[1] - heads * head_size) // (2 * size), max(16, triton.next_power_of_2(size))
    return {"HEADS": heads, "GROUPS": groups, "HEAD": head_size, "SIZE": size, "COLUMNS": columns}


def _limits(layer: Mamba2) -> tuple[float, ...]:
    return tuple(float(min(limit, _LARGEST)) for limit in layer.step_limits)


def _normed(
    card: Card, outputs: Tensor, gate: Tensor, y: Tensor, layer: Mamba2, groups: int, offsets: Tensor | None
) -> Tensor:
    """`y`, filled with the gated and normed `outputs`, which may be the same tensor."""
    size = y.shape[1] // groups
    columns = triton.next_power_of_2(size)
    together = max(1, _NORMED_AT_ONCE // columns)
    card.launch(
        _norm_groups,
        (triton.cdiv(len(y) * groups, together),),
        *(outputs, gate, y, offsets, layer.norm.weight, layer.norm.eps),
        *(gate.stride(0), 0 if offsets is None else len(offsets) - 1, len(y)),
        GROUPS=groups,
        SIZE=size,
        ROWS=together,
        COLUMNS=columns,
        num_warps=min(16, together * columns // 512),
    )
    return y


@triton.jit
def _step(raw, bias, limits):
    return tl.minimum(tl.maximum(softplus(raw.to(tl.float32) + bias), limits[0]), limits[1])


@triton.jit
def _writes_and_reads(rows, live, head, column, HEADS, GROUPS, HEAD, SIZE):
    """A head's B and C, as they are stored."""
    writes, present = rows + (HEADS * HEAD + head // (HEADS // GROUPS) * SIZE) + column, live & (column < SIZE)
    return tl.load(writes, present, 0.0), tl.load(writes + GROUPS * SIZE, present, 0.0)


@triton.jit
def _token(inputs, steps, head, row, column, HEADS, GROUPS, HEAD, SIZE):
    writes, reads = _writes_and_reads(inputs, True, head, column, HEADS, GROUPS, HEAD, SIZE)
    return tl.load(inputs + head * HEAD + row, row < HEAD, 0.0), writes, reads, tl.load(steps + head)


@triton.jit(do_not_specialize=["slots", "kept", "width"])
def _mamba2_steps(
    xbc, steps, state, slots, kept, outputs, step_bias, rates, skip, limits, xbc_stride, steps_stride, width,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, column = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    cell, held = row * SIZE + column, (row < HEAD) & (column < SIZE)
    state += (tl.load(slots + request) * HEADS + head) * HEAD * SIZE
    memory = tl.load(state + cell, held, 0.0)
    bias, rate, skips = tl.load(step_bias + head), tl.load(rates + head), tl.load(skip + head)
    first, count = request * width, steps_taken(kept, request, width)
    outputs += (first * HEADS + head) * HEAD + row

    # Each token's inputs are asked for a token early, which hides the wait for them.
    ahead = _token(xbc + first * xbc_stride, steps + first * steps_stride, head, row, column, HEADS, GROUPS, HEAD, SIZE)
    for at in range(count):
        x, writes, reads, raw = ahead
        then = first + tl.minimum(at + 1, width - 1)
        ahead = _token(
            xbc + then * xbc_stride, steps + then * steps_stride, head, row, column, HEADS, GROUPS, HEAD, SIZE
        )
        step, inputs = _step(raw, bias, limits), x.to(tl.float32)
        memory = memory * tl.exp(step * rate) + step * inputs * writes.to(tl.float32)
        output = tl.sum(memory * reads.to(tl.float32), 1, keep_dims=True) + inputs * skips
        tl.store(outputs + at * HEADS * HEAD, output, row < HEAD)

    if kept is not None:
        for at in range(count, width):
            tl.store(outputs + at * HEADS * HEAD, 0.0, row < HEAD)
        tl.debug_barrier()
        tl.store(state + cell, memory, held & (count > 0))


@triton.jit(do_not_specialize=VARYING)
def _chunk_decays(
    steps, factors, offsets, kept, step_bias, rates, limits, steps_stride, requests, tokens,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    _, owned, _, first, end = find_chunk(tl.program_id(0), offsets, kept, requests, tokens, CHUNK)
    if (first >= end) | (owned == 0):
        return
    token = (first + tl.arange(0, CHUNK)[:, None]).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live, bias = (token < end) & (head < HEADS), tl.load(step_bias + head, head < HEADS, 0.0)
    step = _step(tl.load(steps + token * steps_stride + head, live, 0.0), bias, limits)
    high, low, rest, _ = summed_logs(step * tl.load(rates + head, head < HEADS, 0.0), live)
    factors += (head.to(tl.int64) * tokens + token) * _FACTORS
    tl.store(factors, high, live)  # with the next, the logarithm of d
    tl.store(factors + 1, low, live)
    tl.store(factors + 2, step, live)
    tl.store(factors + 3, tl.exp(rest) * step, live)  # of what the token has written by the chunk's end


@triton.jit(do_not_specialize=VARYING)
def _mamba2_chunks(
    xbc, factors, state, offsets, slots, kept, outputs, skip, xbc_stride, tokens,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Everything is transposed, channels first: the state is then the left side of its product, in registers."""
    take_turn(CHAINED)
    head, request = tl.program_id(1), tl.program_id(2)
    start, end = rows_of(request, offsets, kept)
    if start >= end:
        return
    OPERAND: tl.constexpr = outputs.dtype.element_ty
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    state += (tl.load(slots + request) * HEADS + head) * HEAD * SIZE + (row * SIZE + column)
    held, at = (row < HEAD) & (column < SIZE), tl.arange(0, CHUNK)
    memory, skips = tl.load(state, held, 0.0), tl.load(skip + head)
    factors += head.to(tl.int64) * tokens * _FACTORS

    for first in tl.range(start, end, CHUNK, num_stages=STAGES):
        token, live = (first + at).to(tl.int64), first + at < end
        rows, factor, inside = xbc + token * xbc_stride, factors + token * _FACTORS, live[None, :] & (row < HEAD)
        writes, reads = _writes_and_reads(rows[:, None], live[:, None], head, column, HEADS, GROUPS, HEAD, SIZE)
        writes, reads = writes.to(OPERAND), reads.to(OPERAND)
        x = tl.load(rows[None, :] + head * HEAD + row, inside, 0.0).to(OPERAND)
        high, low = tl.load(factor, live, 0.0), tl.load(factor + 1, live, 0.0)
        step, written = tl.load(factor + 2, live, 0.0), tl.load(factor + 3, live, 0.0)
        whole = tl.load(factors + (tl.minimum(first + CHUNK, end) - 1) * _FACTORS)

        between = (high[None, :] - high[:, None]) + (low[None, :] - low[:, None])
        decays = tl.exp(tl.where((at[:, None] <= at[None, :]) & live[None, :], between, -float("inf")))
        scores = tl.dot(writes, tl.trans(reads), input_precision=PRECISION) * decays * step[:, None]
        output = tl.dot(memory.to(OPERAND), tl.trans(reads), input_precision=PRECISION) * tl.exp(high)[None, :]
        output = tl.dot(x, scores.to(OPERAND), output + x.to(tl.float32) * skips, input_precision=PRECISION)
        drives = (x.to(tl.float32) * written[None, :]).to(OPERAND)
        memory = tl.dot(drives, writes, memory * tl.exp(whole), input_precision=PRECISION)
        tl.store(outputs + (token[None, :] * HEADS + head) * HEAD + row, output, inside)

    tl.debug_barrier()
    tl.store(state, memory, held)


@triton.jit(do_not_specialize=VARYING)
def _norm_groups(
    outputs, gate, y, offsets, gain, eps, gate_stride, requests, tokens,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    token, channel = (row // GROUPS).to(tl.int64), row % GROUPS * SIZE + column
    inside = (token < tokens) & (column < SIZE)
    owned = inside
    if offsets is not None:
        owned &= (token >= tl.load(offsets)) & (token < tl.load(offsets + requests))
    cell = token * GROUPS * SIZE + channel
    opened = tl.load(gate + token * gate_stride + channel, owned, 0.0).to(tl.float32)
    x = gated(opened, tl.load(outputs + cell, owned, 0.0).to(tl.float32))
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps) * tl.load(gain + channel, inside, 0.0).to(tl.float32)
    tl.store(y + cell, tl.where(owned, x, 0.0), inside)
