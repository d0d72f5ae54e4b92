"""Mamba's scan and the gated delta rule. A task takes its part of one state through all the tokens."""

import math

import torch
from numba import float32
from torch import Tensor

from hal import DeltaRule, HalError, StateSpace
from hal_cpu.kernels.launch import Float32s, Floats, Int64s, Kernel, expect
from hal_cpu.kernels.native import jit, jit_sum
from hal_cpu.kernels.norm import norm_arguments, widen
from hal_cpu.kernels.scalars import exp, given, read, skip, write

_TASK_CHANNELS = 64


def selective_scan(
    x: Tensor, gate: Tensor, selection: Tensor, layer: StateSpace, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    (_, channels, size), rank = state.shape, layer.step_weight.shape[1]
    width = checked_width(x, state, slots, kept)
    expect("the scan's input", x, (len(x), channels))
    expect("the scan's gate", gate, x.shape)
    expect("the selection", selection, (len(x), rank + 2 * size))
    expect("the step's weight", layer.step_weight, (channels, rank))
    expect("the step's bias", layer.step_bias, (channels,))
    expect("the rates", layer.rates, (channels, size))
    expect("the skip", layer.skip, (channels,))
    parts = zip(selection.float().split([rank, size, size], 1), layer.norms, strict=True)
    normed = torch.cat([torch.rms_norm(part, part.shape[1:], norm.weight.float(), norm.eps) for part, norm in parts], 1)
    out = torch.zeros(x.shape, dtype=x.dtype)
    operands = out, x, gate, normed, layer.step_weight, layer.step_bias, layer.rates, layer.skip, state, slots, kept
    _selective_scan(
        x.dtype,
        *(*operands, width, channels, rank, size),
        tasks=len(slots) * -(-channels // _TASK_CHANNELS),
        work=x.numel() * (rank + 16 * size),
        scratch=rank + size,
    )
    return out


def gated_delta(
    qkv: Tensor, gates: Tensor, layer: DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    _, heads, key_size, value_size = state.shape
    width = checked_width(qkv, state, slots, kept)
    key_heads = (qkv.shape[1] - heads * value_size) // (2 * key_size)
    if key_heads < 1 or heads % key_heads:
        raise HalError(f"A state of {heads} heads cannot share the {key_heads} keys in an input of {tuple(qkv.shape)}.")
    expect("queries, keys and values", qkv, (len(qkv), 2 * key_heads * key_size + heads * value_size))
    expect("the gates", gates, (len(qkv), heads * (value_size + 2)))
    expect("the step's bias", layer.step_bias, (heads,))
    expect("the rates", layer.rates, (heads,))
    out = torch.zeros(len(qkv), heads * value_size, dtype=qkv.dtype)
    _gated_delta(
        qkv.dtype,
        *(out, qkv, gates, layer.step_bias, layer.rates, *norm_arguments(layer.norm, value_size), layer.EPS),
        *(state, slots, kept, width, heads, key_heads, key_size, value_size),
        tasks=len(slots) * heads,
        work=4 * out.numel() * key_size,
        scratch=(key_size + 2) * (value_size + 2),
    )
    return out


def checked_width(x: Tensor, state: Tensor, slots: Tensor, kept: Tensor | None) -> int:
    width, rest = divmod(len(x), len(slots))
    if rest:
        raise HalError(f"{len(x)} tokens are not equally many for each of {len(slots)} requests.")
    if state.dtype != torch.float32 or not state.is_contiguous():
        raise HalError(f"A recurrent state is contiguous float32, not {state.dtype} with strides {state.stride()}.")
    if not all(0 <= slot < len(state) for slot in slots.tolist()):
        raise HalError(f"Slots {slots.tolist()} are not all within a state of {len(state)}.")
    expect("the kept counts", kept, slots.shape)
    if kept is not None and not all(0 <= count <= width for count in kept.tolist()):
        raise HalError(f"Cannot keep {kept.tolist()} tokens of {width} a request.")
    return width


@jit
def softplus(x: float) -> float:
    return max(x, float32(0)) + math.log1p(exp(-abs(x)))


@jit
def sigmoid(x: float) -> float:
    return float32(1) / (float32(1) + exp(-x))


@jit
def copy(into: Floats, source: Floats, size: int) -> None:
    for at in range(size):
        write(into, at, read(source, at))


@jit_sum
def _dot(first: Float32s, second: Float32s, size: int) -> float:
    total = float32(0)
    for at in range(size):
        total += first[at] * second[at]
    return total


@jit
def _unit(out: Float32s, x: Floats, size: int, eps: float, length: float) -> None:
    copy(out, x, size)
    scale = float32(length / math.sqrt(_dot(out, out, size) + eps))
    for at in range(size):
        out[at] *= scale


@Kernel
def _selective_scan(
    task: int,
    weights: Float32s,
    out: Floats,
    x: Floats,
    gate: Floats,
    selection: Float32s,
    step_weight: Floats,
    step_bias: Float32s,
    rates: Float32s,
    skips: Float32s,
    state: Float32s,
    slots: Int64s,
    kept: Int64s,
    width: int,
    channels: int,
    rank: int,
    size: int,
) -> bool:
    request, part = divmod(task, (channels + _TASK_CHANNELS - 1) // _TASK_CHANNELS)
    memory, first = skip(weights, rank), request * width
    for channel in range(part * _TASK_CHANNELS, min((part + 1) * _TASK_CHANNELS, channels)):
        stored, rate = skip(state, (slots[request] * channels + channel) * size), skip(rates, channel * size)
        copy(weights, skip(step_weight, channel * rank), rank)
        copy(memory, stored, size)
        for token in range(first, first + (kept[request] if given(kept) else width)):
            row, cell = skip(selection, token * (rank + 2 * size)), token * channels + channel
            step, value, opened = (
                softplus(_dot(row, weights, rank) + step_bias[channel]),
                read(x, cell),
                read(gate, cell),
            )
            for at in range(size):
                memory[at] = memory[at] * exp(step * rate[at]) + step * value * row[rank + at]
            y = _dot(memory, skip(row, rank + size), size) + value * skips[channel]
            write(out, cell, y * opened * sigmoid(opened))
        if given(kept):
            copy(stored, memory, size)
    return True


@jit
def _delta_step(
    y: Float32s,
    memory: Float32s,
    query: Float32s,
    key: Float32s,
    value: Float32s,
    decay: float,
    strength: float,
    rows: int,
    size: int,
) -> None:
    """Advance `memory` and put its answer to `query` in `y`. `value` becomes the correction."""
    for row in range(rows):
        cells, weight = skip(memory, row * size), key[row] * decay
        for at in range(size):
            value[at] -= cells[at] * weight
    for at in range(size):
        y[at] = 0
    for row in range(rows):
        cells, weight, asked = skip(memory, row * size), key[row] * strength, query[row]
        for at in range(size):
            cells[at] = cells[at] * decay + weight * value[at]
            y[at] += cells[at] * asked


@Kernel
def _gated_delta(
    task: int,
    memory: Float32s,
    out: Floats,
    qkv: Floats,
    gates: Floats,
    step_bias: Float32s,
    rates: Float32s,
    norm: Floats,
    eps: float,
    unit_eps: float,
    state: Float32s,
    slots: Int64s,
    kept: Int64s,
    width: int,
    heads: int,
    key_heads: int,
    rows: int,
    size: int,
) -> bool:
    request, head = divmod(task, heads)
    stored, first = skip(state, (slots[request] * heads + head) * rows * size), request * width
    query = skip(memory, rows * size)
    key, value, y = skip(query, rows), skip(query, 2 * rows), skip(query, 2 * rows + size)
    keys, shared = key_heads * rows, head // (heads // key_heads) * rows
    copy(memory, stored, rows * size)
    for token in range(first, first + (kept[request] if given(kept) else width)):
        inputs, gate = skip(qkv, token * (2 * keys + heads * size)), skip(gates, token * heads * (size + 2))
        _unit(query, skip(inputs, shared), rows, unit_eps, rows**-0.5)
        _unit(key, skip(inputs, keys + shared), rows, unit_eps, 1.0)
        copy(value, skip(inputs, 2 * keys + head * size), size)
        decay = exp(rates[head] * softplus(read(gate, heads * (size + 1) + head) + step_bias[head]))
        _delta_step(y, memory, query, key, value, decay, sigmoid(read(gate, heads * size + head)), rows, size)
        widen(y, y, size, norm, eps)
        for at in range(size):
            opened = read(gate, head * size + at)
            write(out, (token * heads + head) * size + at, y[at] * opened * sigmoid(opened))
    if given(kept):
        copy(stored, memory, rows * size)
    return True
