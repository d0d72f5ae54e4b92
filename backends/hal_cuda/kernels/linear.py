"""A projection: one pass over the weights, with the norm, bias, gate and residual fused in."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hal import Linear, Norm
from hal_cuda.kernels.activation import activated_tile
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.prefetch import prefetch, row_bytes, thread_numbers
from hal_cuda.kernels.rowwise import rms_norm

_FEW_TOKENS = 32  # Past this, cuBLAS is as fast for some layers.
_MAX_TOKENS = 128
_MAX_NORMED_TOKENS = 16  # Past this, a norm of its own costs less than every program summing the squares.


class Folded(Linear):
    """A layer whose norm has a gain of one, so that the norm is only a scale on each token's outputs."""


class Tile(NamedTuple):
    """One program's share. Each step multiplies (rows * slices, depth) weights by (depth, tokens * slices) inputs."""

    rows: int  # of the weight
    tokens: int
    slices: int
    depth: int
    stages: int
    warps: int = 4


def fold(layer: Linear) -> Linear:
    """`layer` with its norm's gain moved into a copy of the weight. A layer with no norm is returned as it is."""
    if layer.norm is None:
        return layer
    gain = layer.norm.weight
    norm = Norm(torch.ones_like(gain), layer.norm.eps)
    return Folded(layer.weight * gain, layer.bias, norm, layer.gated, activation=layer.activation)


def choose_tile(card: Card, tokens: int, layer: Linear) -> Tile | None:
    """The tile for this product, or None to leave it to cuBLAS."""
    if layer.weight.dtype == torch.float32 and tokens <= 16:
        return Tile(32, 16, 1, 32, 3)
    if layer.weight.itemsize != 2 or tokens > _MAX_TOKENS:
        return None
    tile: Tile | None = None
    if tokens <= _FEW_TOKENS:
        tile = _fastest_tile(card.processors, tokens, *layer.weight.shape)
    elif card.hopper:
        tile = _tile_for_dozens(card.processors, tokens, layer)
    if tile is None:
        return None
    copies = 2 if _fused_norm(layer, tile) else 1
    stage_bytes = (tile.rows + copies * tile.tokens) * tile.slices * tile.depth * 2
    return tile._replace(stages=min(tile.stages, card.shared_bytes // stage_bytes))


def exact_tile(card: Card, tokens: int, layer: Linear) -> Tile:
    """With one slice and 64 rows or more, every tile sums a token's products in one order, by one instruction."""
    if layer.weight.dtype == torch.float32:
        return Tile(32, 16, 1, 32, 3)
    rows = len(layer.weight)
    if tokens <= 16:
        tile = Tile(128, 16, 1, 128, 4) if 12288 <= rows < 65536 else Tile(64, 16, 1, 256, 4)
    elif tokens <= 256:
        tile = Tile(128, 64, 1, 64, 4) if rows >= 12288 else Tile(64, 32 if tokens <= 64 else 64, 1, 128, 5)
    else:
        tile = Tile(128, 128, 1, 64, 3, 8)
    return tile._replace(stages=min(tile.stages, card.shared_bytes // ((tile.rows + tile.tokens) * tile.depth * 2)))


def _fastest_tile(processors: int, tokens: int, rows: int, inputs: int) -> Tile:
    """Tuned on whole passes on Hopper. A program that has a processor to itself needs more loads in flight."""
    wide = rows >= 12288
    if tokens <= 16 and rows >= 65536:
        return Tile(64, 16, 1, 128, 4)
    if tokens <= 4:
        if wide:
            return Tile(32, 4, 2, 64, 4)
        return Tile(16, 4, 4, 128, 7) if rows <= 16 * processors else Tile(16, 4, 4, 64, 6)
    if tokens <= 16:
        if wide:
            return Tile(128, 16, 1, 128, 4)
        return Tile(32, 16, 2, 128, 6) if rows <= 32 * processors else Tile(32, 16, 2, 64, 5)
    if wide:
        return Tile(64, 32, 1, 128, 4) if inputs > 2048 else Tile(64, 32, 1, 64, 5)
    return Tile(32, 32, 2, 64, 8 if rows <= 32 * processors else 5)


def _tile_for_dozens(processors: int, tokens: int, layer: Linear) -> Tile | None:
    """We beat cuBLAS where a gate is fused, on an output head, and where a layer's programs about fill the card."""
    rows = len(layer.weight)
    if (layer.gated and rows >= 12288) or (rows >= 65536 and tokens <= 64):
        return Tile(128, 64, 1, 128, 4) if tokens <= 64 else Tile(128, 128, 1, 64, 3, 8)
    for tile in (Tile(64, 32, 1, 128, 7), Tile(64, 64, 1, 128, 6)):
        programs = triton.cdiv(rows, tile.rows) * triton.next_power_of_2(tokens) // tile.tokens
        if 0.7 * processors < programs <= processors:
            return tile
    return None


def _fused_norm(layer: Linear, tile: Tile) -> Norm | None:
    return layer.norm if isinstance(layer, Folded) and tile.tokens <= _MAX_NORMED_TOKENS else None


def linear(card: Card, tile: Tile, x: Tensor, layer: Linear, residual: Tensor | None, exact: bool = False) -> Tensor:
    weight = layer.weight.contiguous()
    rows, inputs = weight.shape
    fused = _fused_norm(layer, tile)
    x = rms_norm(card, x, layer.norm) if layer.norm and not fused else x.contiguous()
    y = x.new_empty(len(x), rows // 2 if layer.gated else rows)
    card.launch(
        _linear,
        (triton.cdiv(len(x), tile.tokens), triton.cdiv(rows, tile.rows)),  # programs that share weights run together
        x,
        weight,
        layer.bias,
        None if residual is None else residual.contiguous(),
        y,
        len(x),
        y.shape[1],
        inputs,
        fused.eps if fused else None,
        row_bytes(weight, rows) if len(x) <= min(tile.tokens, _FEW_TOKENS) else 0,
        GATED=layer.gated,
        ACTIVATION=layer.activation,
        ROWS=tile.rows,
        TOKENS=tile.tokens,
        SLICES=tile.slices,
        DEPTH=tile.depth,
        STAGES=tile.stages,
        num_warps=tile.warps,
        enable_fp_fusion=not exact,
    )
    return y


@triton.jit
def _weight_rows(index, outputs, GATED: tl.constexpr, ROWS: tl.constexpr):
    """The weight row at each index of this program's tile: gate and up alternate, and the last repeats at the edge."""
    index += tl.program_id(1) * ROWS
    HALVES: tl.constexpr = 2 if GATED else 1
    return (tl.minimum(index // HALVES, outputs - 1) + index % HALVES * outputs).to(tl.int64)


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    x, weight, bias, residual, y, tokens, outputs, inputs, eps, ahead,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, SLICES: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * TOKENS
    x, y, tokens = x + first * inputs, y + first * outputs, tokens - first.to(tl.int32)
    # Tensor cores want 64 rows a program, which would leave most processors idle on a narrow layer. So each weight
    # row and each token is cut into slices that count as rows and columns, and matching slices are summed at the end.
    row, column, k = tl.arange(0, ROWS * SLICES), tl.arange(0, TOKENS * SLICES), tl.arange(0, DEPTH)
    weight_k = (row % SLICES * DEPTH)[:, None] + k[None, :]
    x_k = (column % SLICES * DEPTH)[None, :] + k[:, None]
    weights = weight + _weight_rows(row // SLICES, outputs, GATED, ROWS)[:, None] * inputs + weight_k
    xs = x + (column // SLICES * inputs)[None, :] + x_k
    if CHAINED:
        thread = thread_numbers()
        prefetch(weight + _weight_rows(thread, outputs, GATED, ROWS) * inputs, tl.where(thread < ROWS, ahead, 0))
        gdc_wait()

    token = tl.arange(0, TOKENS)[:, None]
    WIDTH: tl.constexpr = ROWS // 2 if GATED else ROWS
    output = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    at, live = token * outputs + output, (token < tokens) & (output < outputs)
    if residual is not None:  # read first, so that the loop hides the wait
        carried = tl.load(residual + first * outputs + at, live)

    sums = tl.zeros((ROWS * SLICES, TOKENS * SLICES), tl.float32)
    squares = tl.zeros((TOKENS, SLICES * DEPTH), tl.float32)
    for start in tl.range(0, inputs, SLICES * DEPTH, num_stages=STAGES):
        some_weights = tl.load(weights + start, weight_k < inputs - start, 0.0, eviction_policy="evict_first")
        some_x = tl.load(xs + start, (column // SLICES < tokens)[None, :] & (x_k < inputs - start), 0.0)
        sums = tl.dot(some_weights, some_x, sums, input_precision="ieee")
        if eps is not None:
            # Loaded again: given a second reader, Triton 3.6 refills `some_x` while the product still runs on it.
            channel = start + tl.arange(0, SLICES * DEPTH)[None, :]
            plain = tl.load(x + token * inputs + channel, (token < tokens) & (channel < inputs), 0.0).to(tl.float32)
            squares += plain * plain
    if CHAINED:  # Any earlier, and the next kernel's programs would pile up on whichever processors had room.
        gdc_launch_dependents()

    if SLICES > 1:
        sums = tl.where((row % SLICES)[:, None] == (column % SLICES)[None, :], sums, 0.0)
        sums = tl.sum(tl.sum(tl.reshape(sums, (ROWS, SLICES, TOKENS, SLICES)), 3), 1)
    result = tl.trans(sums)
    if eps is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / inputs + eps)[:, None]
    if bias is not None:
        result += tl.load(bias + _weight_rows(tl.arange(0, ROWS), outputs, GATED, ROWS)).to(tl.float32)[None, :]
    result = activated_tile(result, GATED, ACTIVATION)
    if residual is not None:
        result += carried.to(tl.float32)
    tl.store(y + at, result, live)
