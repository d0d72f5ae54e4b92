"""Steps that several reference ops share."""

import torch
from torch import Tensor

from hal.ops.types import Norm

SCORES_AT_ONCE = 2**25


def wide(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if that is what it has."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalise(x: Tensor, norm: Norm) -> Tensor:
    exact = wide(x)
    return (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype) * norm.weight


def rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, still = wide(heads).split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, still], -1).to(heads.dtype)
