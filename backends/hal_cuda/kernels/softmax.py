"""What the attention kernels share of the softmax: its scale, its soft cap and its sinks. It is taken to base 2."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hal import KVCache

_LOG2_E = tl.constexpr(math.log2(math.e))


class Softmax(NamedTuple):
    """As `Ops.attention` is given them."""

    scale: float
    sinks: Tensor | None = None
    softcap: float | None = None

    def arguments(self, cache: KVCache) -> tuple[float, float | None, float | None, Tensor | None]:
        """What multiplies the `capped` scores, what multiplies the result, the `slope` of the cap, and the sinks."""
        of_keys, of_values = cache.scales or (1, None)
        scale, slope = self.scale * of_keys * _LOG2_E.value, None
        if self.softcap is not None:
            scale, slope = self.softcap * _LOG2_E.value, 2 * scale / self.softcap
        sinks = None if self.sinks is None else self.sinks.contiguous()
        return scale, None if of_values is None else float(of_values), slope, sinks


@triton.jit
def capped(scores, slope):
    """Their tanh, given a `slope`. The card's own instruction for it has too few bits for a cap of 50."""
    if slope is not None:
        scores = 1 - 2 / (tl.exp2(scores * slope) + 1)
    return scores


@triton.jit
def with_sinks(top, mass, sinks, head, is_first):
    """A running softmax's start. A row's sink counts as a key before all others, so only its first split has it."""
    if sinks is not None:
        top = tl.maximum(tl.load(sinks + head, is_first, -float("inf")) * _LOG2_E, top)
        mass += is_first.to(tl.float32)
    return top, mass
