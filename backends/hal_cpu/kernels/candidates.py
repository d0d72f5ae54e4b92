"""A row's highest logits, and the likeliest tree through a lattice of such candidates."""

import math

import torch
from numba import float32
from torch import Tensor

from hal import HalError
from hal_cpu.kernels.launch import Bools, Float32s, Floats, Int64s, Kernel, expect
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.scalars import rank, read, skip, unrank
from hal_cpu.kernels.softmax import find, first_best

MOST_LOGITS = 256  # a longer list is too slow to keep in order by insertion
_LOWEST = -1e30


def top_logits(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    if not 1 <= count <= size:
        raise HalError(f"A row of {size} logits has no {count} highest.")
    values, columns = torch.empty(rows, count, dtype=torch.float32), torch.empty(rows, count, dtype=torch.int64)
    _top(logits.dtype, values, columns, logits, size, count, tasks=rows, work=4 * logits.numel(), scratch=size)
    return values, columns


def best_first(tokens: Tensor, logprobs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    requests, levels, count = tokens.shape
    parents = 1 if logprobs.shape[2:3] == (1,) else count
    expect("log-probabilities", logprobs, (requests, levels, parents, count))
    if not 1 <= nodes <= levels * count:
        raise HalError(f"{levels} levels of {count} candidates give 1 to {levels * count} nodes, not {nodes}.")
    chosen = torch.empty(requests, nodes, dtype=torch.int64)
    tree, scratch = torch.empty(requests, 1 + nodes, 1 + nodes, dtype=torch.bool), (1 + nodes) * (1 + count)
    arguments = chosen, tree, tokens, logprobs, levels, parents, count, nodes
    _grow(torch.float32, *arguments, tasks=requests, work=requests * nodes * scratch, scratch=scratch)
    return chosen, tree


@Kernel
def _top(row: int, x: Float32s, values: Float32s, columns: Int64s, logits: Floats, size: int, count: int) -> bool:
    """Keeps the highest so far in order. Few later logits beat the last of them."""
    logits, values, columns = skip(logits, row * size), skip(values, row * count), skip(columns, row * count)
    for at in range(size):
        x[at] = read(logits, at)
    at = 0
    while at < size:
        place = min(at, count - 1)
        while place and values[place - 1] < x[at]:
            values[place], columns[place] = values[place - 1], columns[place - 1]
            place -= 1
        values[place], columns[place] = x[at], at
        at = at + 1 if at + 1 < count else find(x, at + 1, size, unrank(rank(values[count - 1]) + 1))
    return True


@Kernel
def _grow(
    request: int,
    depths: Float32s,
    chosen: Int64s,
    tree: Bools,
    tokens: Int64s,
    logprobs: Float32s,
    levels: int,
    parents: int,
    count: int,
    nodes: int,
) -> bool:
    """`frontier` has the sums of each node's children, and -inf for those that are taken or do not exist."""
    width = 1 + nodes
    frontier, tree = skip(depths, width), skip(tree, request * width * width)
    tokens, logprobs = skip(tokens, request * levels * count), skip(logprobs, request * levels * parents * count)
    for at in range(width):
        tree[at] = at == 0
    depths[0] = 0
    _add_children(frontier, logprobs, count, float32(0))
    for node in range(1, width):
        best = first_best(frontier, node * count)
        parent, candidate = divmod(best, count)
        level, children = int(depths[parent]), skip(frontier, node * count)
        chosen[request * nodes + node - 1], depths[node] = tokens[level * count + candidate], level + 1
        for at in range(width):
            tree[node * width + at] = tree[parent * width + at] | (at == node)
        if level + 1 < levels:
            own = skip(logprobs, ((level + 1) * parents + candidate % parents) * count)
            _add_children(children, own, count, frontier[best])
        else:
            for at in range(count):
                children[at] = -math.inf
        frontier[best] = -math.inf
    return True


@jit
def _add_children(sums: Float32s, logprobs: Float32s, count: int, parent: float) -> None:
    for at in range(count):
        sums[at] = parent + (min(logprobs[at], float32(0)) if logprobs[at] > float32(_LOWEST) else float32(_LOWEST))
