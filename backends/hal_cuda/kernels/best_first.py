"""Choosing a tree: one warp grows each request's, a node at a time.

Every node offers its cheapest child that is not yet in the tree, and the cheapest offer is taken. A path's cost is
minus its log-probability. Costs are compared as int32, which orders floats from zero up and reduces faster.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hal_cuda.kernels.card import Card, take_turn

_NONE = tl.constexpr(2**31 - 1)  # the cost of no offer
_MOST = tl.constexpr(1e30)  # of one candidate


def best_first(card: Card, tokens: Tensor, logprobs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    requests, levels, parents, count = logprobs.shape
    chosen, mask = tokens.new_empty(requests, nodes), tokens.new_empty(requests, 1 + nodes, 1 + nodes, dtype=torch.int8)
    card.launch(
        _best_first,
        (requests,),
        *(tokens.contiguous(), logprobs.contiguous(), chosen, mask, nodes, levels, parents, count),
        NODES=max(32, triton.next_power_of_2(1 + nodes)),
        COUNT=max(32, triton.next_power_of_2(count)),
        num_warps=1,
    )
    return chosen, mask.view(torch.bool)


@triton.jit
def _costs(logprobs, row, base, count, exists, COUNT: tl.constexpr):
    """Of the paths through a node that costs `base`, to each candidate in its `row`."""
    candidate = tl.arange(0, COUNT)
    live = exists & (candidate < count)
    logprob = tl.load(logprobs + row * count + candidate, live, 0.0).to(tl.float32)
    cost = tl.where(logprob > -_MOST, tl.where(logprob < 0, -logprob, 0.0), _MOST)
    return tl.where(live, (cost + base.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True), _NONE)


@triton.jit
def _cheapest(costs, places):
    least = tl.min(costs)
    return least, tl.min(tl.where(costs == least, places, _NONE))


@triton.jit
def _of(values, which):
    return tl.max(tl.where(which, values, 0))


@triton.jit(do_not_specialize=["nodes", "levels", "parents", "count"])
def _best_first(
    tokens, logprobs, chosen, mask, nodes, levels, parents, count,
    NODES: tl.constexpr, COUNT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    take_turn(CHAINED)
    request, node, candidate = tl.program_id(0).to(tl.int64), tl.arange(0, NODES), tl.arange(0, COUNT)
    logprobs, size = logprobs + request * levels * parents * count, 1 + nodes
    mask += request * size * size
    for start in range(0, size * size, 256):
        cell = start + tl.arange(0, 256)
        tl.store(mask + cell, 0, cell < size * size)

    # For each node: its parent, its depth, which candidate it is, its cost, and its children's row of `logprobs`.
    zeros = tl.zeros((NODES,), tl.int32)
    above, depths, picks, bases, rows = zeros, zeros, zeros, zeros, zeros
    least, first = _cheapest(_costs(logprobs, 0, tl.zeros((), tl.int32), count, levels > 0, COUNT), candidate)
    offers, offered = tl.where(node == 0, least, _NONE), zeros + first
    for new in range(1, size):
        cost, parent = _cheapest(offers, node)
        is_parent, is_new = node == parent, node == new
        pick, depth = _of(offered, is_parent), _of(depths, is_parent) + 1
        row = depth * parents + pick % parents
        children = _costs(logprobs, row, cost, count, depth < levels, COUNT)
        siblings = _costs(logprobs, _of(rows, is_parent), _of(bases, is_parent), count, levels > 0, COUNT)
        left = (siblings > cost) | ((siblings == cost) & (candidate > pick))
        sibling_cost, sibling = _cheapest(tl.where(left, siblings, _NONE), candidate)
        child_cost, child = _cheapest(children, candidate)
        offers = tl.where(is_new, child_cost, tl.where(is_parent, sibling_cost, offers))
        offered = tl.where(is_new, child, tl.where(is_parent, sibling, offered))
        above, depths = tl.where(is_new, parent, above), tl.where(is_new, depth, depths)
        picks, bases, rows = tl.where(is_new, pick, picks), tl.where(is_new, cost, bases), tl.where(is_new, row, rows)

    drafted = (node > 0) & (node < size)
    token = tl.load(tokens + (request * levels + depths - 1) * count + picks, drafted)
    tl.store(chosen + request * nodes + node - 1, token, drafted)
    tl.debug_barrier()  # The zeros come first.
    ancestor = node
    for _ in range(tl.max(depths) + 1):
        tl.store(mask + node * size + ancestor, 1, node < size)
        ancestor = tl.gather(above, ancestor, 0)
