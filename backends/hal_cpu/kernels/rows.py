"""Loops over one row that several kernels share."""

import math

from numba import float32

from hal_cpu.kernels.launch import Float32s, Floats, jit, jit_sum
from hal_cpu.kernels.scalars import exp, given, rank, read, unrank


@jit
def widen(out: Float32s, x: Floats, size: int, norm: Floats, eps: float) -> None:
    """Copy a row as float32, through an RMS norm unless `norm` is null."""
    for at in range(size):
        out[at] = read(x, at)
    if given(norm):
        scale = float32(1 / math.sqrt(_sum_squares(out, size) / size + eps))
        for at in range(size):
            out[at] = out[at] * scale * read(norm, at)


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


@jit_sum
def _sum_squares(x: Float32s, size: int) -> float:
    total = float32(0)
    for at in range(size):
        total += x[at] * x[at]
    return total
