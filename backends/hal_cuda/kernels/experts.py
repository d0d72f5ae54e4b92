"""Routed experts. A pair is one token with one of its experts, and a tile of pairs shares one read of the weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal import Experts
from hal_cuda.kernels import crowded_experts
from hal_cuda.kernels.activation import activated_tile
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.expert_stage import Stage

_BLOCK = 1024
_SUM_BLOCK, _CROWDED_SUM_BLOCK = 256, 1024


class _Tile(NamedTuple):
    rows: int  # of the weight
    pairs: int
    depth: int


_FLOAT32, _SPARSE = _Tile(32, 16, 32), _Tile(64, 16, 128)
_CROWDED = 16  # pairs an expert, on average, past which larger tiles pay


def experts(
    card: Card, x: Tensor, layer: Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None, exact: bool = False
) -> Tensor:
    """`exact` takes the same tile for any number of tokens."""
    crowded = not exact and x.dtype != torch.float32 and chosen.numel() > _CROWDED * len(layer.down)
    if crowded:
        outputs = crowded_experts.outputs(card, x, layer, chosen)
    else:
        tile = _FLOAT32 if x.dtype == torch.float32 else _SPARSE
        order = grouped(card, chosen, len(layer.down), tile.pairs) if len(x) > tile.pairs else None
        up, down = Stage.both(layer)
        inner = _product(card, tile, x, layer.gate_up, up, chosen, order)
        outputs = _product(card, tile, inner, layer.down, down, chosen, order)
    return combined(card, outputs, shares, residual, crowded)


def combined(card: Card, outputs: Tensor, shares: Tensor, residual: Tensor | None, crowded: bool) -> Tensor:
    """Each token's sum of its pairs' `outputs`."""
    (tokens, count), hidden, block = shares.shape, outputs.shape[1], _CROWDED_SUM_BLOCK if crowded else _SUM_BLOCK
    y, grid = outputs.new_empty(tokens, hidden), (tokens, triton.cdiv(hidden, block))
    card.launch(_combine, grid, outputs, shares, residual, y, hidden, COUNT=count, BLOCK=block)
    return y


def grouped(card: Card, chosen: Tensor, experts: int, pairs: int) -> Tensor:
    """(tiles, `pairs`): each row holds pairs of one expert, then -1s."""
    order = chosen.new_empty(chosen.numel() // pairs + experts, pairs)
    card.launch(_group, (experts,), chosen, order, chosen.numel(), PAIRS=pairs, BLOCK=_BLOCK)
    return order


def _product(
    card: Card, tile: _Tile, x: Tensor, weight: Tensor, stage: Stage, chosen: Tensor, order: Tensor | None
) -> Tensor:
    """A row for each pair."""
    _, rows, inputs = weight.shape
    y = x.new_empty(chosen.numel(), rows // (1 + stage.gated))
    card.launch(
        _expert_product,
        (triton.cdiv(rows, tile.rows), chosen.numel() if order is None else len(order)),
        *(x, weight, stage.bias, chosen, order, y, len(chosen), y.shape[1], inputs),
        FIRST=stage.first,
        HALVES=1 + stage.gated,
        ACTIVATION=stage.activation,
        COUNT=chosen.shape[1],
        PLACES=triton.next_power_of_2(chosen.shape[1]),
        ROWS=tile.rows,
        PAIRS=tile.pairs,
        DEPTH=tile.depth,
        num_stages=4,
    )
    return y


@triton.jit(do_not_specialize=["pairs"])
def _group(chosen, order, pairs, PAIRS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    take_turn(CHAINED)
    expert, at = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        earlier += (tl.load(chosen + start + at, start + at < pairs, expert) < expert).to(tl.int32)
    # One spare tile for each expert is room for any count, so no program needs another's.
    before = tl.sum(earlier)
    first, count = (before // PAIRS + expert) * PAIRS, 0
    for start in range(0, pairs, BLOCK):
        own = (tl.load(chosen + start + at, start + at < pairs, -1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(own, 0) - 1, start + at, own == 1)
        count += tl.sum(own)
    rest = first + count + tl.arange(0, 2 * PAIRS)
    tl.store(order + rest, -1, rest < ((before + count) // PAIRS + expert + 1) * PAIRS)


@triton.jit
def _tile_pairs(chosen, order, tokens, COUNT: tl.constexpr, PLACES: tl.constexpr, PAIRS: tl.constexpr):
    """This program's expert, or -1 if it has no work, and its pairs, with -1 for none."""
    tile, at = tl.program_id(1), tl.arange(0, PAIRS)
    if order is None:  # All tokens fit one tile. Each pair has a program, and an expert's first does the work.
        place = tl.arange(0, PLACES)[None, :]
        every = at[:, None] * COUNT + place
        expert = tl.load(chosen + tile)
        same = tl.load(chosen + every, (at < tokens)[:, None] & (place < COUNT), -1) == expert
        expert = tl.where(tl.min(tl.where(same, every, tile)) == tile, expert, -1)
        pair = tl.max(tl.where(same, every, -1), 1)
    else:
        pair, lead = tl.load(order + tile * PAIRS + at), tl.load(order + tile * PAIRS)
        expert = tl.load(chosen + lead, lead >= 0, -1)
    return expert, pair


@triton.jit(do_not_specialize=["tokens"])
def _expert_product(
    x, weight, bias, chosen, order, y, tokens, outputs, inputs,
    FIRST: tl.constexpr, HALVES: tl.constexpr, ACTIVATION: tl.constexpr, COUNT: tl.constexpr, PLACES: tl.constexpr,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    expert, pair = _tile_pairs(chosen, order, tokens, COUNT, PLACES, PAIRS)
    if expert < 0:
        return
    index, k, live = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH), pair >= 0
    # Gate and up alternate, and the last row repeats at the edge.
    row = (expert.to(tl.int64) * HALVES + index % HALVES) * outputs + tl.minimum(index // HALVES, outputs - 1)
    source = tl.maximum(pair, 0).to(tl.int64) // (COUNT if FIRST else 1)
    weights, xs = weight + row[:, None] * inputs + k[None, :], x + source[None, :] * inputs + k[:, None]
    sums = tl.zeros((ROWS, PAIRS), tl.float32)
    for start in range(0, inputs, DEPTH):
        some_weights = tl.load(weights + start, (k < inputs - start)[None, :], 0.0)
        some_x = tl.load(xs + start, live[None, :] & (k < inputs - start)[:, None], 0.0)
        sums = tl.dot(some_weights, some_x, sums, input_precision="ieee")

    WIDTH: tl.constexpr = ROWS // HALVES
    result = tl.trans(sums)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
    result = activated_tile(result, HALVES == 2, ACTIVATION)
    output = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(y + pair.to(tl.int64)[:, None] * outputs + output, result, live[:, None] & (output < outputs))


@triton.jit
def _combine(outputs, shares, residual, y, hidden, COUNT: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    take_turn(CHAINED)
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(COUNT):
        pair = token * COUNT + place
        total += tl.load(outputs + pair * hidden + at, at < hidden, 0.0).to(tl.float32) * tl.load(shares + pair)
    if residual is not None:
        total += tl.load(residual + token * hidden + at, at < hidden, 0.0).to(tl.float32)
    tl.store(y + token * hidden + at, total, at < hidden)
