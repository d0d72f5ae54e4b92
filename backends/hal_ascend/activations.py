"""The kernels that apply an activation and its gate in one launch."""

import math
from collections.abc import Callable

import torch_npu
from torch import Tensor

import hal

# (tokens, outputs), or (tokens, [gate ; up]) in a gated layer -> (tokens, outputs)
Activate = Callable[[Tensor], Tensor]

_TANH = 1  # GELU's approximation


def fused(activation: hal.Activation) -> Activate | None:
    """The kernel for a gated layer, if there is one. `npu_gelu_mul` would stop at 512 outputs."""
    if activation.kind == "silu":
        options = {"alpha": activation.slope, "limit": activation.limit, "bias": activation.shift}
        return lambda y: torch_npu.npu_clipped_swiglu(y, interleaved=False, **options)
    if activation.kind == "gelu_tanh" and activation.limit == math.inf and not activation.shift:
        return lambda y: torch_npu.npu_geglu(y, approximate=_TANH, activate_left=True)[0]
    return None
