"""Mamba's scan and the gated delta rule. A program holds its part of a state in registers from first token to last."""

import triton
import triton.language as tl
from torch import Tensor

from hal import DeltaRule, StateSpace
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.rowwise import gated

MAX_STATE_SIZE = 128  # along either side: more would not fit in registers
_TILE = 16  # tokens and channels: the least that `tl.dot` takes


def selective_scan(
    card: Card,
    x: Tensor,
    gate: Tensor,
    selection: Tensor,
    layer: StateSpace,
    state: Tensor,
    slots: Tensor,
    kept: Tensor | None,
) -> Tensor:
    y, (_, channels, size) = x.new_empty(x.shape), state.shape
    card.launch(
        _selective_scan,
        (len(slots), triton.cdiv(channels, _TILE)),
        *(x, gate, selection, state, slots, kept, y),
        *(layer.step_weight, layer.step_bias, layer.rates, layer.skip),
        tuple(norm.weight for norm in layer.norms),
        tuple(norm.eps for norm in layer.norms),
        *(x.stride(0), gate.stride(0), selection.stride(0), len(x) // len(slots), channels),
        RANK=layer.step_weight.shape[1],
        SIZE=size,
        COLUMNS=triton.next_power_of_2(size),
        TILE=_TILE,
        num_warps=1,  # Each token takes several reductions, and within a warp they need no barrier.
        num_stages=1,
    )
    return y


def gated_delta(
    card: Card, qkv: Tensor, gates: Tensor, layer: DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    _, heads, key_size, value_size = state.shape
    y = qkv.new_empty(len(qkv), heads * value_size)
    key_heads = (qkv.shape[1] - y.shape[1]) // (2 * key_size)
    rows, columns = triton.next_power_of_2(key_size), triton.next_power_of_2(value_size)
    card.launch(
        _gated_delta,
        (len(slots), heads),
        *(qkv, gates, state, slots, kept, y),
        *(layer.step_bias, layer.rates, layer.norm.weight, layer.norm.eps, layer.EPS, key_size**-0.5),
        *(qkv.stride(0), gates.stride(0), len(qkv) // len(slots), heads, key_heads),
        KEY=key_size,
        VALUE=value_size,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=max(1, rows * columns // 2048),
        num_stages=1,
    )
    return y


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small  # The quotient below undoes this rounding, which would swamp a short step.
    return tl.maximum(x, 0.0) + tl.where(rounded == 1, small, tl.log(rounded) * small / (rounded - 1))


@triton.jit
def steps_taken(kept, request, width):
    count = width
    if kept is not None:
        count = tl.load(kept + request).to(tl.int32)
    return count


@triton.jit
def normed(rows, live, gain, eps, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)[None, :]
    x = tl.load(rows + column, live & (column < SIZE), 0.0).to(tl.float32)
    gains = tl.load(gain + column, column < SIZE, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps) * gains


@triton.jit
def _projected(rows, live, gain, eps, weights, inside, RANK: tl.constexpr, TILE: tl.constexpr):
    """(tokens, channels): the low-rank steps in `rows`, normed and multiplied by `weights`."""
    sums, squares = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, 32), tl.float32)
    for start in tl.static_range(0, RANK, 32):
        k = start + tl.arange(0, 32)
        low = tl.load(rows + k[None, :], live & (k < RANK)[None, :], 0.0).to(tl.float32)
        some = tl.load(weights + k[:, None], inside & (k < RANK)[:, None], 0.0)
        gained = low * tl.load(gain + k, k < RANK, 0.0).to(tl.float32)[None, :]
        sums = tl.dot(gained.to(some.dtype), some, sums, input_precision="ieee")
        squares += low * low
    return sums * tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / RANK + eps)


@triton.jit
def _row(tile, chosen):
    return tl.sum(tl.where(chosen, tile, 0.0), 0)


@triton.jit(do_not_specialize=["slots", "kept", "width"])
def _selective_scan(
    x, gate, selection, state, slots, kept, y, step_weight, step_bias, rates, skip, gains, eps,
    x_stride, gate_stride, selection_stride, width, channels,
    RANK: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request, row = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[:, None]
    own, column = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, COLUMNS)[None, :]
    cell, held = own[:, None] * SIZE + column, (own < channels)[:, None] & (column < SIZE)
    channel, inside = own[None, :], (own < channels)[None, :]
    state += tl.load(slots + request) * channels * SIZE
    memory, rate = tl.load(state + cell, held, 0.0), tl.load(rates + cell, held, 0.0)
    bias, skips = tl.load(step_bias + channel, inside, 0.0), tl.load(skip + channel, inside, 0.0)
    count = steps_taken(kept, request, width)

    # All that does not depend on the state is worked out for a tile of tokens at once.
    for start in range(0, width, TILE):
        token, live = request * width + start + row, start + row < count
        inputs = tl.load(x + token * x_stride + channel, live & inside, 0.0).to(tl.float32)
        gates = tl.load(gate + token * gate_stride + channel, live & inside, 0.0).to(tl.float32)
        rows = selection + token * selection_stride
        writes = normed(rows + RANK, live, gains[1], eps[1], SIZE, COLUMNS)
        reads = normed(rows + RANK + SIZE, live, gains[2], eps[2], SIZE, COLUMNS)
        steps = _projected(rows, live, gains[0], eps[0], step_weight + channel * RANK, inside, RANK, TILE)
        steps = softplus(steps + bias)
        drives, outputs = steps * inputs, inputs * skips
        for at in range(tl.minimum(count - start, TILE)):
            now = row == at
            memory *= tl.exp(_row(steps, now)[:, None] * rate)
            memory += _row(drives, now)[:, None] * _row(writes, now)[None, :]
            outputs += tl.where(now, tl.sum(memory * _row(reads, now)[None, :], 1)[None, :], 0.0)
        tl.store(y + token * channels + channel, gated(gates, outputs), (start + row < width) & inside)

    if kept is not None:
        tl.debug_barrier()
        tl.store(state + cell, memory, held)


@triton.jit
def _delta_inputs(qkv, gates, head, heads, key_heads, row, column, KEY: tl.constexpr, VALUE: tl.constexpr):
    """One token's query, key, value, output gate, strength and step for one head."""
    query = qkv + head // (heads // key_heads) * KEY + row
    return (
        tl.load(query, row < KEY, 0.0),
        tl.load(query + key_heads * KEY, row < KEY, 0.0),
        tl.load(qkv + 2 * key_heads * KEY + head * VALUE + column, column < VALUE, 0.0),
        tl.load(gates + head * VALUE + column, column < VALUE, 0.0),
        tl.load(gates + heads * VALUE + head),
        tl.load(gates + heads * VALUE + heads + head),
    )


@triton.jit
def _unit(x, eps):
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + eps)


@triton.jit(do_not_specialize=["slots", "kept", "width", "heads", "key_heads"])
def _gated_delta(
    qkv, gates, state, slots, kept, y, step_bias, rates, gain, eps, unit_eps, scale,
    qkv_stride, gates_stride, width, heads, key_heads,
    KEY: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    cell, held = row[:, None] * VALUE + column[None, :], (row < KEY)[:, None] & (column < VALUE)[None, :]
    state += (tl.load(slots + request) * heads + head) * KEY * VALUE
    memory = tl.load(state + cell, held, 0.0)
    bias, rate = tl.load(step_bias + head), tl.load(rates + head)
    gains = tl.load(gain + column, column < VALUE, 0.0).to(tl.float32)
    first, count = request * width, steps_taken(kept, request, width)
    y += head * VALUE

    # Each token's inputs are asked for a token early, which hides the wait for them.
    ahead = _delta_inputs(
        qkv + first * qkv_stride, gates + first * gates_stride, head, heads, key_heads, row, column, KEY, VALUE
    )
    for at in range(count):
        query, key, value, gate, strength, step = ahead
        then = first + tl.minimum(at + 1, width - 1)
        ahead = _delta_inputs(
            qkv + then * qkv_stride, gates + then * gates_stride, head, heads, key_heads, row, column, KEY, VALUE
        )
        keys = _unit(key, unit_eps)[:, None]
        memory *= tl.exp(rate * softplus(step.to(tl.float32) + bias))
        correction = (value.to(tl.float32) - tl.sum(memory * keys, 0)) * tl.sigmoid(strength.to(tl.float32))
        memory += keys * correction[None, :]
        output = tl.sum(memory * _unit(query, unit_eps)[:, None], 0) * scale
        output *= tl.rsqrt(tl.sum(output * output) / VALUE + eps) * gains
        tl.store(y + (first + at) * heads * VALUE + column, gated(gate.to(tl.float32), output), column < VALUE)

    if kept is not None:
        for at in range(count, width):
            tl.store(y + (first + at) * heads * VALUE + column, tl.zeros_like(gains), column < VALUE)
        tl.debug_barrier()
        tl.store(state + cell, memory, held)
