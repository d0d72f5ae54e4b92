"""The parts of a softmax over one row."""

from numba import float32

from hal_cpu.kernels.launch import Float32s
from hal_cpu.kernels.native import jit, jit_sum
from hal_cpu.kernels.scalars import exp, rank, unrank


@jit
def largest(x: Float32s, size: int) -> float:
    best = rank(x[0])  # a maximum of integers is vectorised, and one of floats is not
    for at in range(size):
        best = max(best, rank(x[at]))
    return unrank(best)


@jit
def exponentiate(x: Float32s, size: int) -> float:
    """Turn scores into a softmax's numerators, and return its denominator."""
    top = largest(x, size)
    for at in range(size):
        x[at] = exp(x[at] - top)
    return _sum(x, size)


@jit_sum
def _sum(x: Float32s, size: int) -> float:
    total = float32(0)
    for at in range(size):
        total += x[at]
    return total
