"""Reductions over one row: its largest number, and the parts of a softmax."""

from numba import float32, int32

from hal_cpu.kernels.launch import Float32s
from hal_cpu.kernels.native import jit, jit_sum
from hal_cpu.kernels.scalars import exp, rank, skip, unrank

TILE = 64


@jit
def largest(x: Float32s, size: int) -> float:
    best = rank(x[0])  # a maximum of integers is vectorised, and one of floats is not
    for at in range(size):
        best = max(best, rank(x[at]))
    return unrank(best)


@jit
def find(x: Float32s, at: int, size: int, level: float) -> int:
    """The first place from `at` whose number reaches `level`, or `size`."""
    while at + TILE <= size and not reaches(skip(x, at), level):
        at += TILE
    while at < size and not x[at] >= level:
        at += 1
    return at


@jit
def first_best(x: Float32s, size: int) -> int:
    """The first place of the largest number. It is in range even for NaN."""
    return find(x, 0, size, largest(x, size)) % size


@jit
def reaches(x: Float32s, level: float) -> bool:
    """Whether any of the next `TILE` numbers does."""
    found = int32(0)
    for at in range(TILE):  # with no early exit, so that it is vectorised
        found = int32(found + (x[at] >= level))
    return found > 0


@jit
def exponentiate(x: Float32s, size: int) -> float:
    """Turn scores into a softmax's numerators, and return its denominator."""
    return exponentiate_below(x, size, largest(x, size))


@jit
def exponentiate_below(x: Float32s, size: int, top: float) -> float:
    """The same, given the largest score."""
    for at in range(size):
        x[at] = exp(x[at] - top)
    return _sum(x, size)


@jit_sum
def _sum(x: Float32s, size: int) -> float:
    total = float32(0)
    for at in range(size):
        total += x[at]
    return total
