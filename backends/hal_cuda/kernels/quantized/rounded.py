"""Products of 8-bit inputs and 8-bit weights, on the tensor cores that are twice as fast as those for 16 bits.

e4m3 inputs have a scale for each token. It is a power of two, so that the product for few tokens can round alike
without knowing it, but for values under 2**-13 of the token's largest. int8 has less range, so those inputs have a
scale for each step of 128 channels.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Norm
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.quantized.layout import STEP, Matrix

_MOST_UNSCALED = 512  # tokens; up to here, cuBLAS has much better tiles for a product with no scales by row
_STEP = tl.constexpr(STEP)
_BAND = tl.constexpr(8)  # tiles of tokens that go through the weights together, to share them in the L2 cache


def round_inputs(card: Card, x: Tensor, kind: str, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """Codes, and their float32 scales. `norm` is applied too."""
    codes = torch.empty_like(x, dtype=torch.int8 if kind == "int8" else torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // STEP if kind == "int8" else 1, dtype=torch.float32)
    _launch_rounding(card, x, norm, codes, scales, kind)
    return codes, scales


def round_in_16_bits(card: Card, x: Tensor, norm: Norm | None) -> Tensor:
    """The values that `round_inputs` gives for int8."""
    y = torch.empty_like(x)
    _launch_rounding(card, x, norm, y, None, "int8")
    return y


def _launch_rounding(card: Card, x: Tensor, norm: Norm | None, y: Tensor, scales: Tensor | None, kind: str) -> None:
    steps = triton.next_power_of_2(x.shape[1] // STEP)
    gain, eps = (norm.weight, norm.eps) if norm else (None, None)
    shape = {"SIZE": x.shape[1], "STEPS": steps, "INTEGERS": kind == "int8"}
    card.launch(_round_inputs, (len(x),), x, gain, eps, y, scales, **shape, num_warps=min(max(4, steps // 8), 32))


def product(card: Card, codes: Tensor, scales: Tensor, matrix: Matrix) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """From the result of `round_inputs`: (tokens, the matrix's rows), and any scales of those still to be applied."""
    layout = matrix.layout
    weight = matrix.codes.view(-1, layout.inputs).view(codes.dtype)
    if card.hopper and layout.kind == "e4m3" and not layout.groups:
        multiply = partial(torch._scaled_mm, codes, weight.T, out_dtype=layout.dtype, use_fast_accum=True)
        if len(codes) > _MOST_UNSCALED:
            return multiply(scales, matrix.factors.view(1, -1)), None
        return multiply(matrix.one, matrix.one), (scales, matrix.factors)
    y = codes.new_empty(len(codes), len(weight), dtype=layout.dtype)
    tokens, rows = 64 if len(codes) <= 256 else 128, 128
    card.launch(
        _rounded_product,
        (triton.cdiv(len(codes), tokens) * triton.cdiv(len(weight), rows),),
        *(codes, scales, weight, matrix.scales, matrix.factors, y, len(codes)),
        OUTPUTS=len(weight),
        INPUTS=layout.inputs,
        TOKENS=tokens,
        ROWS=rows,
        num_warps=tokens // 16,
        num_stages=4 if card.hopper else 3,
    )
    return y, None


@triton.jit
def _round_inputs(
    x, gain, eps, y, scales, SIZE: tl.constexpr, STEPS: tl.constexpr, INTEGERS: tl.constexpr, CHAINED: tl.constexpr
):
    take_turn(CHAINED)
    token, step = tl.program_id(0).to(tl.int64), tl.arange(0, STEPS)[:, None]
    channel = step * _STEP + tl.arange(0, _STEP)[None, :]
    row, norm = tl.load(x + token * SIZE + channel, channel < SIZE, 0.0).to(tl.float32), 1.0
    if gain is not None:
        norm = tl.rsqrt(tl.sum(row * row) / SIZE + eps)
        row *= tl.load(gain + channel, channel < SIZE, 0.0).to(tl.float32)
    if INTEGERS:
        scale = tl.maximum(tl.max(tl.abs(row), 1, keep_dims=True), 1e-30) / 127
        codes = tl.floor(row * (1 / scale) + 0.5)
        scale = scale * norm + tl.sum(row * 0, 1, keep_dims=True)  # An integer cannot hold a NaN, so its scale does.
        if scales is None:
            codes *= scale
        else:
            tl.store(scales + token * (SIZE // _STEP) + step, scale, step < SIZE // _STEP)
    else:
        row = row.to(x.dtype.element_ty).to(tl.float32)  # as the product for few tokens has it
        top = tl.maximum(tl.max(tl.abs(row)), 1e-30)
        scale = (top.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 128
        codes = row * (1 / scale)
        tl.store(scales + token, scale * norm)
    tl.store(y + token * SIZE + channel, codes.to(y.dtype.element_ty), channel < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _rounded_product(
    x, x_scales, weight, scales, factors, y, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    STEPS: tl.constexpr = INPUTS // _STEP
    IN_BAND: tl.constexpr = _BAND * ((OUTPUTS + ROWS - 1) // ROWS)
    first, place = tl.program_id(0) // IN_BAND * _BAND, tl.program_id(0) % IN_BAND
    band = tl.minimum(tl.cdiv(tokens, TOKENS) - first, _BAND)
    token, output = (first + place % band) * TOKENS + tl.arange(0, TOKENS), place // band * ROWS + tl.arange(0, ROWS)
    # Past either edge the last row repeats, so that loads need no mask.
    source, row = tl.minimum(token, tokens - 1).to(tl.int64), tl.minimum(output, OUTPUTS - 1).to(tl.int64)
    k = tl.arange(0, _STEP)
    xs, weights = x + source[:, None] * INPUTS + k[None, :], weight + row[None, :] * INPUTS + k[:, None]
    sums = tl.zeros((TOKENS, ROWS), tl.float32)
    for step in range(STEPS):
        part = tl.dot(tl.load(xs + step * _STEP), tl.load(weights + step * _STEP)).to(tl.float32)
        if x.dtype.element_ty == tl.int8:
            part *= tl.load(x_scales + source * STEPS + step)[:, None]
        if scales is not None:
            part *= tl.load(scales + (row // 16 * STEPS + step) * 16 + row % 8 * 2 + row // 8 % 2).to(tl.float32)[
                None, :
            ]
        sums += part
    if x.dtype.element_ty != tl.int8:
        sums *= tl.load(x_scales + source)[:, None]
    live = (token < tokens)[:, None] & (output < OUTPUTS)[None, :]
    tl.store(y + source[:, None] * OUTPUTS + output[None, :], sums * tl.load(factors + row)[None, :], live)
