"""A normed projection of 17 to 64 tokens on Hopper, for layers that can give each processor one program.

No second wave leaves most of the card idle, and the tokens are read so few times that the norm can be fused too.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hal import Linear
from hal_cuda.kernels.activation import activated_tile
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.linear import Folded

_DEPTH = 128


class Tile(NamedTuple):
    """Triton's tiles are powers of two, so a program's rows of the weight are one band or two."""

    rows: int
    more_rows: int
    stages: int


_TILES = Tile(64, 0, 6), Tile(128, 64, 3)


def choose_tile(card: Card, tokens: int, layer: Linear) -> Tile | None:
    if card.hopper and 16 < tokens <= 64 and isinstance(layer, Folded) and layer.weight.itemsize == 2:
        for tile in _TILES:
            if 0.7 * card.processors < triton.cdiv(len(layer.weight), tile.rows + tile.more_rows) <= card.processors:
                return tile
    return None


def linear(card: Card, tile: Tile, x: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
    assert layer.norm
    rows, inputs = layer.weight.shape
    y = x.new_empty(len(x), rows // 2 if layer.gated else rows)
    card.launch(
        _one_wave,
        (triton.cdiv(rows, tile.rows + tile.more_rows),),
        *(x.contiguous(), layer.weight.contiguous(), layer.bias, None if residual is None else residual.contiguous()),
        *(y, len(x), y.shape[1], inputs, layer.norm.eps),
        HALVES=1 + layer.gated,
        ACTIVATION=layer.activation,
        ROWS=tile.rows,
        MORE_ROWS=tile.more_rows,
        TOKENS=max(32, triton.next_power_of_2(len(x))),
        DEPTH=_DEPTH,
        STAGES=tile.stages,
    )
    return y


@triton.jit
def _band(first, outputs, HALVES: tl.constexpr, ROWS: tl.constexpr):
    """Rows of the weight: gate and up alternate, and the last repeats at the edge."""
    index = first + tl.arange(0, ROWS)
    return (tl.minimum(index // HALVES, outputs - 1) + index % HALVES * outputs).to(tl.int64)


@triton.jit
def _store_band(sums, scale, first, bias, residual, y, tokens, outputs, HALVES: tl.constexpr, ACTIVATION: tl.constexpr):
    result = tl.trans(sums) * scale[:, None]
    if bias is not None:
        result += tl.load(bias + _band(first, outputs, HALVES, sums.shape[0])).to(tl.float32)[None, :]
    result = activated_tile(result, HALVES == 2, ACTIVATION)
    token, output = tl.arange(0, result.shape[0])[:, None], first // HALVES + tl.arange(0, result.shape[1])[None, :]
    at, live = token * outputs + output, (token < tokens) & (output < outputs)
    if residual is not None:
        result += tl.load(residual + at, live).to(tl.float32)
    tl.store(y + at, result, live)


@triton.jit(do_not_specialize=["tokens"])
def _one_wave(
    x, weight, bias, residual, y, tokens, outputs, inputs, eps,
    HALVES: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, MORE_ROWS: tl.constexpr, TOKENS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    first, token, k = tl.program_id(0) * (ROWS + MORE_ROWS), tl.arange(0, TOKENS)[:, None], tl.arange(0, DEPTH)[None, :]
    band = weight + _band(first, outputs, HALVES, ROWS)[:, None] * inputs + k
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    if MORE_ROWS:
        more_band = weight + _band(first + ROWS, outputs, HALVES, MORE_ROWS)[:, None] * inputs + k
        more_sums = tl.zeros((MORE_ROWS, TOKENS), tl.float32)
    # 64 tokens fill the tensor cores' rows, so their squares are summed there: the diagonal of x times its transpose.
    squares = tl.zeros((TOKENS, TOKENS if TOKENS == 64 else DEPTH), tl.float32)
    if CHAINED:
        gdc_wait()

    for start in tl.range(0, inputs, DEPTH, num_stages=STAGES):
        weights = tl.load(band + start, k < inputs - start, 0.0, eviction_policy="evict_first")
        if MORE_ROWS:
            more_weights = tl.load(more_band + start, k < inputs - start, 0.0, eviction_policy="evict_first")
        some_x = tl.load(x + token * inputs + k + start, (token < tokens) & (k < inputs - start), 0.0)
        sums = tl.dot(weights, tl.trans(some_x), sums)
        if MORE_ROWS:
            more_sums = tl.dot(more_weights, tl.trans(some_x), more_sums)
        if TOKENS == 64:
            squares = tl.dot(some_x, tl.trans(some_x), squares)
        else:  # Loaded again, for the reason that `linear._linear` gives.
            channel = start + k
            plain = tl.load(x + token * inputs + channel, (token < tokens) & (channel < inputs), 0.0).to(tl.float32)
            squares += plain * plain
    if CHAINED:
        gdc_launch_dependents()

    if TOKENS == 64:
        squares = tl.where(token == tl.arange(0, TOKENS)[None, :], squares, 0.0)
    scale = tl.rsqrt(tl.sum(squares, 1) / inputs + eps)
    _store_band(sums, scale, first, bias, residual, y, tokens, outputs, HALVES, ACTIVATION)
    if MORE_ROWS:
        _store_band(more_sums, scale, first + ROWS, bias, residual, y, tokens, outputs, HALVES, ACTIVATION)
