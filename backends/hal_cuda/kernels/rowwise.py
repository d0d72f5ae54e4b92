"""The norm and the gate, for passes too long to have them fused into the product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Linear, Norm
from hal_cuda.kernels.activation import activated, activated_gate
from hal_cuda.kernels.card import Card, take_turn

_GATE_BLOCK = 1024


def rms_norm(card: Card, x: Tensor, norm: Norm) -> Tensor:
    x, size = x.contiguous(), x.shape[-1]
    y, block = torch.empty_like(x), max(256, triton.next_power_of_2(size))
    warps = 4 if block < 4096 else 8
    card.launch(_rms_norm, (x.numel() // size,), x, norm.weight, y, size, norm.eps, BLOCK=block, num_warps=warps)
    return y


def swiglu(card: Card, x: Tensor) -> Tensor:
    size = x.shape[1] // 2
    y = x.new_empty(len(x), size)
    card.launch(_swiglu, (len(x), triton.cdiv(size, _GATE_BLOCK)), x.contiguous(), y, size, BLOCK=_GATE_BLOCK)
    return y


def finish(
    card: Card, sums: Tensor, scales: tuple[Tensor, Tensor] | None, layer: Linear, residual: Tensor | None
) -> Tensor:
    """What follows a plain product, in one pass: `scales` by token and by column, bias, activation and residual."""
    if scales is None and layer.bias is None and residual is None and not (layer.gated or layer.activation):
        return sums
    size = sums.shape[1] // (1 + layer.gated)
    y, grid = sums.new_empty(len(sums), size), (len(sums), triton.cdiv(size, _GATE_BLOCK))
    residual = None if residual is None else residual.contiguous()
    constants = {"GATED": layer.gated, "ACTIVATION": layer.activation, "BLOCK": _GATE_BLOCK}
    card.launch(_finish_product, grid, sums, scales, layer.bias, residual, y, size, **constants)
    return y


@triton.jit
def scaled(x, scale, gain):
    """The end of an RMS norm, rounded where the reference rounds."""
    return ((x * scale).to(gain.dtype).to(tl.float32) * gain.to(tl.float32)).to(gain.dtype)


@triton.jit
def gated(gate, up):
    return activated_gate(gate, up, None)


@triton.jit
def _rms_norm(x, gain, y, size, eps, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    take_turn(CHAINED)
    start, at = tl.program_id(0).to(tl.int64) * size, tl.arange(0, BLOCK)
    gains = tl.load(gain + at, at < size)
    row = tl.load(x + start + at, at < size, 0.0).to(tl.float32)
    tl.store(y + start + at, scaled(row, tl.rsqrt(tl.sum(row * row) / size + eps), gains), at < size)


@triton.jit
def _swiglu(x, y, size, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    take_turn(CHAINED)
    start, at = tl.program_id(0).to(tl.int64) * size, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * start + at, at < size, 0.0).to(tl.float32)
    up = tl.load(x + 2 * start + size + at, at < size, 0.0).to(tl.float32)
    tl.store(y + start + at, gated(gate, up), at < size)


@triton.jit
def _columns(row, scales, bias, at, live):
    values = tl.load(row + at, live, 0.0).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales[0] + tl.program_id(0)) * tl.load(scales[1] + at, live, 0.0)
    return values if bias is None else values + tl.load(bias + at, live, 0.0).to(tl.float32)


@triton.jit
def _finish_product(
    sums, scales, bias, residual, y, size,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    start, at = tl.program_id(0).to(tl.int64) * size, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = sums + start * (2 if GATED else 1)
    result = _columns(row, scales, bias, at, at < size)
    if GATED:
        result = activated_gate(result, _columns(row, scales, bias, size + at, at < size), ACTIVATION)
    else:
        result = activated(result, ACTIVATION)
    if residual is not None:
        result += tl.load(residual + start + at, at < size, 0.0).to(tl.float32)
    tl.store(y + start + at, result, at < size)
