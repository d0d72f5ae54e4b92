"""Paged attention over the real lengths, for decode, verify and prefill alike."""

import math

import torch
from numba import float32
from torch import Tensor

from hal import Batch, HalError, KVCache
from hal_cpu.kernels.cache import pages
from hal_cpu.kernels.launch import Bools, Float32s, Floats, Int32s, Kernel, expect
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.scalars import exp, given, read, skip, write
from hal_cpu.kernels.softmax import exponentiate_below, largest
from hal_cpu.kernels.tile import PANEL, ROWS, by_rows, multiply

# Query rows that share one reading of a head's keys and values.
_TASK_ROWS = 8 * ROWS


def attention(
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    window: int | None,
    bidirectional: bool,
    tree: Tensor | None,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    blocks, block_size, kv_heads, size = cache.keys.shape
    (requests, table_width), width, dtype = batch.block_table.shape, batch.width, cache.keys.dtype
    group = max(1, queries.shape[1] // kv_heads)
    expect("queries", queries, (requests * width, kv_heads * group, size))
    expect("lengths", batch.lengths, (requests,))
    span = width if tree is None else max(width, tree.shape[-1])
    expect("a tree's mask", tree, (requests, width, span))
    expect("sinks", sinks, queries.shape[1:2])
    if softcap is not None and not 0 < softcap < math.inf:
        raise HalError(f"A soft cap must be a positive number or None: {softcap}.")
    if width < 1 or (window is not None and window < 1):
        raise HalError(f"Attention needs a width of at least 1, and a window of that or None: {width} and {window}.")
    capacity = table_width * block_size
    window = min(window or capacity, capacity)

    step = min(width, max(1, _TASK_ROWS // group))
    out = torch.empty(requests * width, kv_heads * group * size, dtype=dtype)
    tensors = out, queries, *pages(cache), batch.block_table, batch.lengths, tree, sinks
    scales = scale, softcap or 0
    sizes = width, step, group, kv_heads, size, blocks, block_size, table_width, window, span, int(bidirectional)
    tasks, work = requests * kv_heads * -(-width // step), 4 * window * out.numel()
    beyond = step if tree is None and not bidirectional else span  # the keys that a task sees beside one window
    scratch = step * group * (1 + 2 * size + 2 * PANEL + window + beyond + 2 * block_size)
    fault = f"Lengths must be from the width, {width}, to the table's {capacity}, and block ids from 0 to {blocks - 1}"
    if not _attend(dtype, *tensors, *scales, *sizes, tasks=tasks, work=work, scratch=scratch, fault=fault):
        low, high = batch.block_table.aminmax()
        raise HalError(f"{fault}: the lengths are {batch.lengths.tolist()}, and the ids run from {low} to {high}.")
    return out


@Kernel
def _attend(
    task: int,
    scratch: Float32s,
    out: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    tables: Int32s,
    lengths: Int32s,
    tree: Bools,
    sinks: Float32s,
    scale: float,
    softcap: float,
    width: int,
    step: int,
    group: int,
    kv_heads: int,
    size: int,
    blocks: int,
    block_size: int,
    table_width: int,
    window: int,
    span: int,
    bidirectional: int,
) -> bool:
    """A task is one KV head for `step` tokens of a request. Its rows are each token's `group` query heads.

    A panel that overhangs a page gives sums that mean nothing. They are overwritten, or land in the rows' slack.
    """
    steps = (width + step - 1) // step
    request, head, token = task // steps // kv_heads, task // steps % kv_heads, task % steps * step
    if not width <= lengths[request] <= table_width * block_size:
        return False
    tokens, index = min(step, width - token), lengths[request] - width + token
    earliest = lengths[request] - span if given(tree) else index  # no row's window ends before this
    rows, first = tokens * group, max(0, earliest + 1 - window) // block_size
    # From here on, positions count from the start of the first block in the window.
    table, index = skip(tables, request * table_width + first), index - first * block_size
    length = lengths[request] - first * block_size
    later = window if bidirectional else 1  # a row sees this many keys from its own on
    end = min(length, index + tokens - 1 + later)
    count, page, padded = (end + block_size - 1) // block_size, block_size * size, size + PANEL
    reach = count * block_size + PANEL
    for at in range(count):
        if not 0 <= table[at] < blocks:
            return False
    keys, values, block = skip(keys, head * page), skip(values, head * page), kv_heads * page
    totals, x, mixed = scratch, skip(scratch, rows), skip(scratch, rows * (1 + size))
    scores = skip(mixed, rows * padded)
    origin, stride = ((request * width + token) * kv_heads + head) * group * size, kv_heads * group * size

    for row in range(rows):
        start = origin + row // group * stride + row % group * size
        for at in range(size):
            x[row * size + at] = read(queries, start + at) * float32(scale)

    for at in range(count):
        here = skip(keys, table[at] * block)
        upcoming = skip(keys, table[at + 1] * block) if at + 1 < count else skip(values, table[0] * block)
        for column in range(0, min(block_size, end - at * block_size), PANEL):
            into, ahead = skip(scores, at * block_size + column), skip(upcoming, column * size)
            multiply(by_rows, into, reach, x, size, rows, skip(here, column), block_size, size, ahead, False)

    for row in range(rows):
        own, weights = index + row // group, skip(scores, row * reach)
        start = own + 1 - window
        if softcap:
            _cap(weights, end, float32(softcap))
        if given(tree):
            marks, base = skip(tree, (request * width + token + row // group) * span), length - span
            start = min(base, base + _hide(weights, marks, base, own + 1) - window)
        sink = sinks[head * group + row % group] if given(sinks) else float32(-math.inf)
        totals[row] = _weigh(weights, max(0, start), min(end, own + later), end, sink)

    for at in range(count):
        here, upcoming = skip(values, table[at] * block), skip(values, table[min(at + 1, count - 1)] * block)
        weights, depth = skip(scores, at * block_size), min(block_size, end - at * block_size)
        for column in range(0, size, PANEL):
            into, ahead = skip(mixed, column), skip(upcoming, column * block_size)
            multiply(by_rows, into, padded, weights, reach, rows, skip(here, column), size, depth, ahead, at > 0)

    for row in range(rows):
        start, inverse = origin + row // group * stride + row % group * size, float32(1) / totals[row]
        for at in range(size):
            write(out, start + at, mixed[row * padded + at] * inverse)
    return True


@jit
def _cap(scores: Float32s, count: int, cap: float) -> None:
    """Each score s becomes cap * tanh(s / cap). Near zero a series is used, since 1 - e**x loses digits there."""
    one, inverse = float32(1), float32(1) / cap
    for at in range(count):
        x = scores[at] * inverse
        square, decay = x * x, exp(float32(-2) * x)
        series = one + square * (float32(-1 / 3) + square * (float32(2 / 15) + square * float32(-17 / 315)))
        scores[at] = scores[at] * series if square < float32(1 / 32) else (one - decay) / (one + decay) * cap


@jit
def _hide(scores: Float32s, marks: Bools, base: int, stop: int) -> int:
    """Drop the scores in [base, stop) that are not marked, and return how many are."""
    marked = 0
    for at in range(max(0, base), stop):
        marked += marks[at - base] != 0
        scores[at] = scores[at] if marks[at - base] else float32(-math.inf)
    return marked


@jit
def _weigh(scores: Float32s, start: int, stop: int, end: int, sink: float) -> float:
    """Turn a row's `end` scores into weights, zero outside [start, stop), and return their sum with the sink's."""
    for at in range(start):
        scores[at] = 0
    for at in range(stop, end):
        scores[at] = 0
    top = largest(skip(scores, start), stop - start)
    return exponentiate_below(skip(scores, start), stop - start, top) + exp(sink - top)
