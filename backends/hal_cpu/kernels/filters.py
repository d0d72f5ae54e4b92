"""Min-p, top-k and top-p with no sort: each is a level that the kept scores reach, found by bisection."""

import math

from numba import float32, int64

from hal_cpu.kernels.launch import Float32s
from hal_cpu.kernels.native import jit, jit_sum
from hal_cpu.kernels.scalars import exp, rank, skip, unrank
from hal_cpu.kernels.softmax import TILE, largest, reaches


@jit
def least_kept(scores: Float32s, spare: Float32s, size: int, min_p: float, top_k: int, top_p: float) -> float:
    """The least score that the filters keep. `spare` has room for two rows."""
    top, weights, kept = largest(scores, size), spare, skip(spare, size)
    floor = top + math.log(min_p)
    if 0 < top_k < size:
        # Each of `top_k` runs of the row has a largest score, so that many reach the least of those.
        run, level = size // top_k, top
        for at in range(top_k):
            level = min(level, largest(skip(scores, at * run), run))
        scores, size = kept, _keep(kept, scores, size, max(floor, level))
        for at in range(size):
            weights[at] = 1
        floor = _cut(scores, weights, size, floor, top, float32(top_k))
    if top_p < 1:
        _weigh(weights, scores, size, top)
        total = _weight_from(scores, weights, size, floor)
        # All the scores under this level together weigh less than half of what is to be dropped.
        level = top + math.log((float32(1) - top_p) * total / float32(2 * size))
        size = _keep(kept, scores, size, max(floor, level))
        _weigh(weights, kept, size, top)
        floor = _cut(kept, weights, size, floor, top, top_p * total)
    return floor


@jit
def _weigh(weights: Float32s, scores: Float32s, size: int, top: float) -> None:
    for at in range(size):
        weights[at] = exp(scores[at] - top)


@jit
def _keep(kept: Float32s, scores: Float32s, size: int, level: float) -> int:
    """Copy the scores that reach `level`, in place if need be, and return their number."""
    count = 0
    for start in range(0, size, TILE):
        if start + TILE > size or reaches(skip(scores, start), level):
            for at in range(start, min(start + TILE, size)):
                score = kept[count] = scores[at]
                count += score >= level
    return count


@jit
def _cut(scores: Float32s, weights: Float32s, size: int, floor: float, top: float, wanted: float) -> float:
    """The highest level above `floor` that has `wanted` weight at or above it, or else `floor`."""
    low, high = int64(rank(floor)), int64(rank(top))
    while low < high:
        middle = (low + high + 1) // 2
        if _weight_from(scores, weights, size, unrank(middle)) >= wanted:
            low = middle
        else:
            high = middle - 1
    return unrank(low)


@jit_sum
def _weight_from(scores: Float32s, weights: Float32s, size: int, level: float) -> float:
    total = float32(0)
    for at in range(size):
        weight = weights[at]
        total += weight if scores[at] >= level else float32(0)
    return total
