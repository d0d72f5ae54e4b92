"""Mamba-2's scan. A task takes one head's state through all the tokens, and a second kernel norms each group."""

import torch
from numba import float32
from torch import Tensor

from hal import HalError, Mamba2
from hal_cpu.kernels.launch import Float32s, Floats, Int64s, Kernel, expect
from hal_cpu.kernels.native import jit_sum
from hal_cpu.kernels.norm import norm_arguments, widen
from hal_cpu.kernels.scalars import exp, given, read, skip, write
from hal_cpu.kernels.scans import checked_width, copy, sigmoid, softplus


def mamba2_scan(
    xbc: Tensor, gate: Tensor, steps: Tensor, layer: Mamba2, state: Tensor, slots: Tensor, kept: Tensor | None
) -> Tensor:
    tokens, (_, heads, head_size, size) = len(xbc), state.shape
    width, channels = checked_width(xbc, state, slots, kept), heads * head_size
    groups = (xbc.shape[1] - channels) // (2 * size)
    if groups < 1 or heads % groups:
        raise HalError(f"A state of {heads} heads cannot share the {groups} groups in an input of {tuple(xbc.shape)}.")
    expect("x, B and C", xbc, (tokens, channels + 2 * groups * size))
    expect("the scan's gate", gate, (tokens, channels))
    expect("the steps", steps, (tokens, heads))
    for name, each in (("the step's bias", layer.step_bias), ("the rates", layer.rates), ("the skip", layer.skip)):
        expect(name, each, (heads,))
    norm = norm_arguments(layer.norm, channels)
    gated, out = torch.zeros(tokens, channels, dtype=torch.float32), torch.empty(tokens, channels, dtype=xbc.dtype)
    _scan_heads(
        xbc.dtype,
        *(gated, xbc, gate, steps, layer.step_bias, layer.rates, layer.skip, *layer.step_limits),
        *(state, slots, kept, width, heads, groups, head_size, size),
        tasks=len(slots) * heads,
        work=3 * out.numel() * size,
        scratch=(head_size + 2) * size,
    )
    members = channels // groups
    _norm_groups(xbc.dtype, out, gated, *norm, groups, members, tasks=tokens, work=4 * out.numel(), scratch=members)
    return out


@jit_sum
def _advance(cells: Float32s, decay: float, drive: float, writes: Float32s, reads: Float32s, size: int) -> float:
    """One channel's state by one token, and what `reads` then finds in it."""
    total = float32(0)
    for at in range(size):
        cell = cells[at] * decay + drive * writes[at]
        cells[at] = cell
        total += cell * reads[at]
    return total


@Kernel
def _scan_heads(
    task: int,
    writes: Float32s,
    out: Float32s,
    xbc: Floats,
    gate: Floats,
    steps: Floats,
    step_bias: Float32s,
    rates: Float32s,
    skips: Float32s,
    shortest: float,
    longest: float,
    state: Float32s,
    slots: Int64s,
    kept: Int64s,
    width: int,
    heads: int,
    groups: int,
    head_size: int,
    size: int,
) -> bool:
    request, head = divmod(task, heads)
    reads, memory = skip(writes, size), skip(state, (slots[request] * heads + head) * head_size * size)
    if not given(kept):
        copy(skip(reads, size), memory, head_size * size)
        memory = skip(reads, size)
    channels, own, first = heads * head_size, head * head_size, request * width
    shared = channels + head // (heads // groups) * size
    for token in range(first, first + (kept[request] if given(kept) else width)):
        inputs = skip(xbc, token * (channels + 2 * groups * size))
        copy(writes, skip(inputs, shared), size)
        copy(reads, skip(inputs, shared + groups * size), size)
        step = float32(min(max(softplus(read(steps, token * heads + head) + step_bias[head]), shortest), longest))
        decay = exp(step * rates[head])
        for row in range(head_size):
            cell = token * channels + own + row
            x, opened = read(inputs, own + row), read(gate, cell)
            y = _advance(skip(memory, row * size), decay, step * x, writes, reads, size) + x * skips[head]
            out[cell] = y * opened * sigmoid(opened)
    return True


@Kernel
def _norm_groups(
    token: int, wide: Float32s, out: Floats, x: Float32s, norm: Floats, eps: float, groups: int, size: int
) -> bool:
    for group in range(groups):
        first = (token * groups + group) * size
        widen(wide, skip(x, first), size, skip(norm, group * size), eps)
        for at in range(size):
            write(out, first + at, wide[at])
    return True
