"""The RMS norm, alone and as other kernels read their input."""

import math

import torch
from numba import float32
from torch import Tensor

from hal import Norm
from hal_cpu.kernels.launch import Float32s, Floats, Kernel, expect
from hal_cpu.kernels.native import jit, jit_sum
from hal_cpu.kernels.scalars import given, read, skip, write


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out, size = torch.empty(x.shape, dtype=x.dtype), x.shape[-1]
    _norm(x.dtype, out, x, *norm_arguments(norm, size), size, tasks=x.numel() // size, work=4 * x.numel(), scratch=size)
    return out


def norm_arguments(norm: Norm | None, size: int) -> tuple[Tensor | None, float]:
    """A kernel's `norm` and `eps`, for `widen`."""
    if norm is None:
        return None, 0.0
    expect("a norm's weight", norm.weight, (size,))
    return norm.weight, norm.eps


@jit
def widen(out: Float32s, x: Floats, size: int, norm: Floats, eps: float) -> None:
    """Copy a row as float32, through an RMS norm unless `norm` is null."""
    for at in range(size):
        out[at] = read(x, at)
    if given(norm):
        scale = float32(1 / math.sqrt(_sum_squares(out, size) / size + eps))
        for at in range(size):
            out[at] = out[at] * scale * read(norm, at)


@jit_sum
def _sum_squares(x: Float32s, size: int) -> float:
    total = float32(0)
    for at in range(size):
        total += x[at] * x[at]
    return total


@Kernel
def _norm(row: int, wide: Float32s, out: Floats, x: Floats, norm: Floats, eps: float, size: int) -> bool:
    widen(wide, skip(x, row * size), size, norm, eps)
    for at in range(size):
        write(out, row * size + at, wide[at])
    return True
