"""Steps that several reference ops share."""

import torch
from torch import Tensor

from hal.ops.types import Norm


def wide(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if that is what it has."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalise(x: Tensor, norm: Norm) -> Tensor:
    exact = wide(x)
    return (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype) * norm.weight
