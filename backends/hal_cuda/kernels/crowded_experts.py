"""The experts' products when each has many tokens, so that arithmetic counts as well as reading the weights.

Pairs of a token and an expert are sorted by expert and cut into tiles. A job is one tile by some rows of its expert's
weight. Jobs of one tile, then tiles of one expert, are neighbours, so what they share is read from memory once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hal import Experts
from hal_cuda.kernels.activation import activated, activated_gate
from hal_cuda.kernels.card import Card, take_turn
from hal_cuda.kernels.expert_stage import Stage

_SORTED_AT_ONCE = 1024
_HOPPER_SHARED_BYTES = 200 * 1024  # Cards with more than this also have the tensor copy engine.
_PAIRS_FOR_LARGE_TILES = 48  # an expert, on average


class _Product(NamedTuple):
    rows: int  # of the weight
    warps: int
    stages: int
    depth: int = 64
    resident: int = 0  # programs on each processor, which take jobs in turn; 0 is a program for each job
    copied: bool = True  # by the tensor copy engine, where sizes allow


class _Plan(NamedTuple):
    pairs: int  # a tile
    gate_up: _Product
    down: _Product


class _Sorted(NamedTuple):
    order: Tensor  # the pairs, by expert
    tiles: Tensor  # (room for any routing, [expert ; first place in `order` ; the end of the expert's places])
    total: Tensor  # (1,): the tiles in use


def _plan(card: Card, pairs: int, experts: int) -> _Plan:
    if card.shared_bytes < _HOPPER_SHARED_BYTES:
        return _Plan(64, _Product(128, 4, 4, copied=False), _Product(128, 4, 4, copied=False))
    if pairs <= _PAIRS_FOR_LARGE_TILES * experts:
        return _Plan(64, _Product(128, 4, 4), _Product(128, 4, 4))
    return _Plan(128, _Product(256, 8, 4), _Product(256, 8, 3, resident=1))


def outputs(card: Card, x: Tensor, layer: Experts, chosen: Tensor) -> Tensor:
    """(pairs, hidden): what each token's chosen experts make of it."""
    pairs = Pairs(card, chosen, len(layer.down))
    inner, y = (x.new_empty(chosen.numel(), size) for size in (layer.down.shape[2], x.shape[1]))
    up, down = Stage.both(layer)
    pairs.multiply(x, layer.gate_up, inner, up)
    pairs.multiply(inner, layer.down, y, down)
    return y


class Pairs:
    """Queues the sorting of a call's pairs."""

    def __init__(self, card: Card, chosen: Tensor, experts: int) -> None:
        self._card, self._experts, self._count = card, experts, chosen.shape[1]
        self._plan = _plan(card, chosen.numel(), experts)
        self._sorted = _sort(card, chosen, experts, self._plan.pairs)

    def multiply(self, x: Tensor, weight: Tensor, y: Tensor, stage: Stage, first: int = 0) -> None:
        """From tokens to sorted pairs, or from those to pairs. `weight` starts at expert `first`."""
        pairs = self._sorted if len(weight) == self._experts else self._of_experts(first, len(weight))
        plan, count = (self._plan.gate_up, self._count) if stage.first else (self._plan.down, None)
        stage = stage if stage.bias is None else stage._replace(bias=stage.bias[first:])
        _product(self._card, self._plan.pairs, plan, x, weight, stage, pairs, y, count)

    def _of_experts(self, first: int, count: int) -> _Sorted:
        order, tiles, total = self._sorted
        at = torch.arange(len(tiles), device=tiles.device)
        expert = torch.where(at < total, tiles[:, 0] - first, count)
        start, stop = (expert < 0).sum(), (expert < count).sum()
        own = tiles[(at + start).clamp(max=len(tiles) - 1)]
        own[:, 0] -= first
        return _Sorted(order, own, (stop - start).int()[None])


def _sort(card: Card, chosen: Tensor, experts: int, tile: int) -> _Sorted:
    pairs, bins = chosen.numel(), triton.next_power_of_2(experts)
    blocks, sizes = triton.cdiv(pairs, _SORTED_AT_ONCE), {"BINS": bins, "BLOCK": _SORTED_AT_ONCE}
    counts, ranks = chosen.new_empty(blocks, bins), torch.empty_like(chosen)
    result = _Sorted(chosen.new_empty(pairs), chosen.new_empty(pairs // tile + experts, 3), chosen.new_empty(1))
    card.launch(_count_pairs, (blocks,), chosen, counts, ranks, pairs, **sizes, num_warps=8)
    card.launch(_place_pairs, (blocks,), chosen, counts, ranks, *result, pairs, tile, **sizes, num_warps=8)
    return result


def _product(
    card: Card,
    tile: int,
    plan: _Product,
    x: Tensor,
    weight: Tensor,
    stage: Stage,
    pairs: _Sorted,
    y: Tensor,
    count: int | None,
) -> None:
    """The first stage is given the `count` of experts a token."""
    halves, (experts, rows, inputs) = 1 + stage.gated, weight.shape
    jobs = len(pairs.tiles) * triton.cdiv(rows, plan.rows)
    copied = plan.copied and inputs * weight.itemsize % 16 == 0 and weight.data_ptr() % 16 == 0
    parts, block = weight.view(experts * halves, -1, inputs), [halves, plan.rows // halves, plan.depth]
    card.launch(
        _crowded_product,
        (min(jobs, plan.resident * card.processors or jobs),),
        TensorDescriptor.from_tensor(x, [tile, plan.depth]) if copied and not count else x,
        TensorDescriptor.from_tensor(parts, block) if copied else weight,
        *(stage.bias, *pairs, y),
        COUNT=count,
        HALVES=halves,
        ACTIVATION=stage.activation,
        OUTPUTS=y.shape[1],
        INPUTS=inputs,
        PAIRS=tile,
        ROWS=plan.rows,
        DEPTH=plan.depth,
        COPIED=copied,
        RESIDENT=plan.resident > 0,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )


@triton.jit(do_not_specialize=["pairs"])
def _count_pairs(chosen, counts, ranks, pairs, BINS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Number each expert's pairs within a block. The order is arbitrary, and no pair's result depends on it."""
    take_turn(CHAINED)
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    counts += tl.program_id(0) * BINS
    tl.store(counts + tl.arange(0, BINS), 0)
    tl.debug_barrier()
    rank = tl.atomic_add(counts + tl.load(chosen + pair, pair < pairs, 0), 1, pair < pairs, sem="relaxed")
    tl.store(ranks + pair, rank, pair < pairs)


@triton.jit(do_not_specialize=["pairs", "tile"])
def _place_pairs(
    chosen, counts, ranks, order, tiles, total, pairs, tile,
    BINS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    sizes, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for start in range(0, tl.num_programs(0), 32):
        block = start + tl.arange(0, 32)[:, None]
        some = tl.load(counts + block * BINS + tl.arange(0, BINS)[None, :], block < tl.num_programs(0), 0)
        sizes += tl.sum(some, 0)
        earlier += tl.sum(tl.where(block < tl.program_id(0), some, 0), 0)
    needed = (sizes + tile - 1) // tile
    tl.store(total, tl.sum(needed), tl.program_id(0) == 0)

    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(chosen + pair, pair < pairs, 0)
    rank = tl.load(ranks + pair, pair < pairs, 0) + tl.gather(earlier, expert, 0)
    first = tl.gather(tl.cumsum(sizes, 0) - sizes, expert, 0)
    tl.store(order + first + rank, pair, pair < pairs)
    leads = (pair < pairs) & (rank % tile == 0)  # A tile's first pair describes it.
    tiles += (tl.gather(tl.cumsum(needed, 0) - needed, expert, 0) + rank // tile) * 3
    tl.store(tiles, expert, leads)
    tl.store(tiles + 1, first + rank, leads)
    tl.store(tiles + 2, first + tl.gather(sizes, expert, 0), leads)


@triton.jit
def _columns(rows, start, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    k = start + tl.arange(0, DEPTH)[None, :]
    return tl.load(rows[:, None] + k) if INPUTS % DEPTH == 0 else tl.load(rows[:, None] + k, k < INPUTS, 0.0)


@triton.jit
def _crowded_product(
    x, weight, bias, order, tiles, total, y,
    COUNT: tl.constexpr, HALVES: tl.constexpr, ACTIVATION: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, COPIED: tl.constexpr, RESIDENT: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    WIDTH: tl.constexpr = ROWS // HALVES
    JOBS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH  # a tile
    # Flattened, the loops load a job's first inputs while the job before it ends.
    for job in tl.range(tl.program_id(0), tl.load(total) * JOBS, tl.num_programs(0), flatten=RESIDENT):
        tile, output = tiles + job // JOBS * 3, job % JOBS * WIDTH
        expert, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        # Past either edge the last row repeats, so that loads need no mask.
        source = tl.minimum(first + tl.arange(0, PAIRS), end - 1)
        if COUNT is not None:
            source = tl.load(order + source) // COUNT
        index = tl.arange(0, ROWS)
        row = (expert * HALVES + index // WIDTH) * OUTPUTS + tl.minimum(output + index % WIDTH, OUTPUTS - 1)
        sums = tl.zeros((PAIRS, ROWS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            if COPIED and COUNT is None:
                some_x = x.load([first, start])
            else:
                some_x = _columns(x + source.to(tl.int64) * INPUTS, start, INPUTS, DEPTH)
            if COPIED:
                some_weights = weight.load([expert * HALVES, output, start]).reshape(ROWS, DEPTH)
            else:
                some_weights = _columns(weight + row.to(tl.int64) * INPUTS, start, INPUTS, DEPTH)
            sums = tl.dot(some_x, tl.trans(some_weights), sums)

        place, column = first + tl.arange(0, PAIRS), output + tl.arange(0, WIDTH)[None, :]
        if bias is not None:
            sums += tl.load(bias + row).to(tl.float32)[None, :]
        if HALVES == 2:
            gate, up = tl.split(tl.permute(tl.reshape(sums, (PAIRS, 2, WIDTH)), (0, 2, 1)))
            result = activated_gate(gate, up, ACTIVATION)
        else:
            result = activated(sums, ACTIVATION)
        target = tl.load(order + place, place < end, 0) if COUNT is None else place
        cells = y + target.to(tl.int64)[:, None] * OUTPUTS + column
        tl.store(cells, result, (place < end)[:, None] & (column < OUTPUTS))
