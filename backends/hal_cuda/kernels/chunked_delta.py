"""The gated delta rule for prompts: a chunk of tokens at a time, on tensor cores.

Take a chunk that starts from the state S, with unit keys K and queries Q. Let d[i] be the decay from its start through
token i, and D[i, j] that from after token j through token i. Its tokens' corrections U, and its outputs, are then

    U = (I + strength * D * K K', below the diagonal)^-1 * strength @ (V - d * K S)
    outputs = d * Q S + (D * Q K', up to the diagonal) @ U

and it leaves the state d[-1] * S + K' @ (D[-1] * U). The two square matrices do not depend on S, so `_solve_chunks`
makes them for all chunks at once. `_walk_chunks` then takes each request's chunks in turn, with S in registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import DeltaRule
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.chunks import PRECISION, VARYING, Requests, find_chunk, rows_of, summed_logs
from hal_cuda.kernels.rowwise import gated
from hal_cuda.kernels.scans import softplus

_FACTORS = tl.constexpr(4)  # for each token and head; `_solve_chunks` lists them
_NORMED_AT_ONCE = 4096


class _Plan(NamedTuple):
    chunk: int
    values: int  # of a head, for each program that walks
    stages: int
    solve_warps: int


def _plan(dtype: torch.dtype) -> _Plan:
    if dtype == torch.bfloat16:
        return _Plan(32, 64, 3, 2)
    return _Plan(32, 32, 1, 4)


def gated_delta(card: Card, qkv: Tensor, gates: Tensor, layer: DeltaRule, state: Tensor, batch: Requests) -> Tensor:
    tokens, requests, (_, heads, key_size, value_size) = len(qkv), len(batch.slots), state.shape
    plan, y = _plan(qkv.dtype), batch.new_output(qkv, heads * value_size)
    key_heads = (qkv.shape[1] - y.shape[1]) // (2 * key_size)
    # A state can outgrow float16, so such a model multiplies in float32.
    operands = torch.bfloat16 if qkv.dtype == torch.bfloat16 else torch.float32
    squares = qkv.new_empty(heads, tokens, 2, plan.chunk, dtype=operands)
    factors = qkv.new_empty(heads, tokens, _FACTORS.value, dtype=torch.float32)
    outputs = y if operands == y.dtype else batch.new_output(factors[0], y.shape[1])
    columns = max(16, triton.next_power_of_2(value_size))
    sizes = {
        "HEADS": heads,
        "KEY_HEADS": key_heads,
        "KEY": key_size,
        "VALUE": value_size,
        "ROWS": max(16, triton.next_power_of_2(key_size)),
        "CHUNK": plan.chunk,
        "PRECISION": PRECISION[qkv.dtype],
    }
    card.launch(
        _solve_chunks,
        (batch.chunks(tokens, plan.chunk) * heads,),
        *(qkv, gates, squares, factors, batch.offsets, batch.kept, layer.step_bias, layer.rates),
        *(layer.EPS, key_size**-0.5, qkv.stride(0), gates.stride(0), requests, tokens),
        **sizes,
        LEVELS=plan.chunk.bit_length() - 1,
        num_warps=plan.solve_warps,
        num_stages=1,
    )
    values = min(plan.values, columns)
    card.launch(
        _walk_chunks,
        (triton.cdiv(value_size, values), heads, requests),
        *(qkv, squares, factors, state, batch.offsets, batch.slots, batch.kept, outputs, qkv.stride(0), tokens),
        **sizes,
        COLUMNS=values,
        STAGES=plan.stages,
    )
    card.launch(
        _norm_heads,
        (triton.cdiv(tokens * heads, _NORMED_AT_ONCE // columns),),
        *(outputs, gates, y, batch.offsets, layer.norm.weight, layer.norm.eps, gates.stride(0), requests, tokens),
        HEADS=heads,
        VALUE=value_size,
        ROWS=_NORMED_AT_ONCE // columns,
        COLUMNS=columns,
    )
    return y


@triton.jit
def _queries_and_keys(rows, live, head, HEADS, KEY_HEADS, KEY, ROWS: tl.constexpr):
    """As they are stored. Their lengths are divided out of the products, which saves a rounding."""
    channel = tl.arange(0, ROWS)[None, :]
    queries, present = rows[:, None] + head // (HEADS // KEY_HEADS) * KEY + channel, live[:, None] & (channel < KEY)
    return tl.load(queries, present, 0.0), tl.load(queries + KEY_HEADS * KEY, present, 0.0)


@triton.jit
def _inverse_length(x, eps):
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + eps)


@triton.jit
def _inverted(lower, row, column, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """(I + `lower`)^-1, from diagonal blocks that double in size. A series in its powers blows up when keys repeat."""
    apart = row ^ column  # Its highest bit is the level at which a row and a column first share a block.
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.dot(inverse, tl.where(apart >> level == 1, lower, 0.0), input_precision=PRECISION)
        inverse -= tl.dot(corners, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=VARYING)
def _solve_chunks(
    qkv, gates, squares, factors, offsets, kept, step_bias, rates, unit_eps, scale,
    qkv_stride, gates_stride, requests, tokens,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, LEVELS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    _, owned, _, first, end = find_chunk(tl.program_id(0) // HEADS, offsets, kept, requests, tokens, CHUNK)
    if (first >= end) | (owned == 0):
        return
    head, at = tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    token, live, row, column = (first + at).to(tl.int64), first + at < end, at[:, None], at[None, :]
    queries, keys = _queries_and_keys(qkv + token * qkv_stride, live, head, HEADS, KEY_HEADS, KEY, ROWS)
    query_scale, key_scale = _inverse_length(queries, unit_eps) * scale, _inverse_length(keys, unit_eps)
    gates += token * gates_stride + HEADS * VALUE + head
    strength = tl.sigmoid(tl.load(gates, live, 0.0).to(tl.float32))
    logs = tl.load(rates + head) * softplus(
        tl.load(gates + HEADS, live, 0.0).to(tl.float32) + tl.load(step_bias + head)
    )
    high, low, rest, whole = summed_logs(logs, live)
    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    decays = tl.exp(tl.where(row >= column, between, -float("inf"))) * key_scale[None, :]

    place = head.to(tl.int64) * tokens + token
    factors += place * _FACTORS
    tl.store(factors, tl.exp(high) * key_scale, live)  # of what the key reads from S
    tl.store(factors + 1, tl.exp(high) * query_scale, live)  # of what the query reads from S
    tl.store(factors + 2, tl.exp(rest) * key_scale, live)  # of what the key writes
    tl.store(factors + 3, tl.exp(whole), live)  # of S itself

    squares += place[:, None] * 2 * CHUNK + column
    scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * decays * query_scale[:, None]
    tl.store(squares + CHUNK, scores, live[:, None])
    overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * decays * (strength * key_scale)[:, None]
    inverse = _inverted(tl.where(row > column, overlaps, 0.0), row, column, LEVELS, PRECISION)
    tl.store(squares, inverse * strength[None, :], live[:, None])


@triton.jit(do_not_specialize=VARYING)
def _walk_chunks(
    qkv, squares, factors, state, offsets, slots, kept, outputs, qkv_stride, tokens,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Everything is transposed, values first: each product's result is then the next one's left side, in registers."""
    take_turn(CHAINED)
    head, request = tl.program_id(1), tl.program_id(2)
    start, end = rows_of(request, offsets, kept)
    if start >= end:
        return
    OPERAND: tl.constexpr = squares.dtype.element_ty
    value, channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.arange(0, ROWS)[None, :]
    state += (tl.load(slots + request) * HEADS + head) * KEY * VALUE
    held, at = (value < VALUE) & (channel < KEY), tl.arange(0, CHUNK)
    memory = tl.load(state + channel * VALUE + value, held, 0.0)
    squares += head.to(tl.int64) * tokens * 2 * CHUNK
    factors += head.to(tl.int64) * tokens * _FACTORS

    for first in tl.range(start, end, CHUNK, num_stages=STAGES):
        token, live = first + at, first + at < end
        rows, inside = qkv + token.to(tl.int64) * qkv_stride, live[None, :] & (value < VALUE)
        queries, keys = _queries_and_keys(rows, live, head, HEADS, KEY_HEADS, KEY, ROWS)
        queries, keys = queries.to(OPERAND), keys.to(OPERAND)
        values = tl.load(rows[None, :] + (2 * KEY_HEADS * KEY + head * VALUE) + value, inside, 0.0)
        square, factor = squares + (token[:, None] * 2 * CHUNK + at[None, :]), factors + token * _FACTORS
        inverse, scores = tl.load(square, live[:, None], 0.0), tl.load(square + CHUNK, live[:, None], 0.0)
        key_reads, query_reads = tl.load(factor, live, 0.0)[None, :], tl.load(factor + 1, live, 0.0)[None, :]
        key_writes, decay = tl.load(factor + 2, live, 0.0)[None, :], tl.load(factors + first * _FACTORS + 3)

        rounded = memory.to(OPERAND)
        errors = values.to(tl.float32) - tl.dot(rounded, tl.trans(keys), input_precision=PRECISION) * key_reads
        output = tl.dot(rounded, tl.trans(queries), input_precision=PRECISION) * query_reads
        corrections = tl.dot(errors.to(OPERAND), tl.trans(inverse), input_precision=PRECISION)
        output = tl.dot(corrections.to(OPERAND), tl.trans(scores), output, input_precision=PRECISION)
        memory = tl.dot((corrections * key_writes).to(OPERAND), keys, memory * decay, input_precision=PRECISION)
        tl.store(outputs + (token.to(tl.int64)[None, :] * HEADS + head) * VALUE + value, output, inside)

    tl.debug_barrier()
    tl.store(state + channel * VALUE + value, memory, held)


@triton.jit(do_not_specialize=VARYING)
def _norm_heads(
    outputs, gates, y, offsets, gain, eps, gates_stride, requests, tokens,
    HEADS: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    token, cell = (row // HEADS).to(tl.int64), row.to(tl.int64) * VALUE + column
    owned = (token >= tl.load(offsets)) & (token < tl.load(offsets + requests)) & (column < VALUE)
    output = tl.load(outputs + cell, owned, 0.0).to(tl.float32)
    gate = tl.load(gates + token * gates_stride + row % HEADS * VALUE + column, owned, 0.0).to(tl.float32)
    gains = tl.load(gain + column, column < VALUE, 0.0).to(tl.float32)
    output *= tl.rsqrt(tl.sum(output * output, 1, keep_dims=True) / VALUE + eps) * gains
    tl.store(y + cell, tl.where(owned, gated(gate, output), 0.0), (token < tokens) & (column < VALUE))
