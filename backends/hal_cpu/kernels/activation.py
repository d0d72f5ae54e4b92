"""A layer's activation and gate, over one row of its sums.

SiLU and GELU's tanh form are both x * sigmoid(slope * x + cubic * x**3), so one loop serves them.
"""

import math
from typing import NamedTuple

from numba import float32

from hal import Activation
from hal_cpu.kernels.launch import Float32s
from hal_cpu.kernels.native import jit
from hal_cpu.kernels.scalars import exp

_NONE, _SIGMOID, _RELU2 = range(3)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
# Below this the sigmoid counts as zero, since denormal results would slow the next product.
_VANISHING = -64.0


class Curve(NamedTuple):
    """An activation as a kernel's arguments."""

    kind: int
    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


_IDENTITY, _SILU = Curve(_NONE), Curve(_SIGMOID)


def curve_of(activation: Activation | None, gated: bool) -> Curve:
    if activation is None:
        return _SILU if gated else _IDENTITY
    gate = (activation.limit, activation.shift) if gated else (math.inf, 0.0)
    curves = {
        "silu": (_SIGMOID, activation.slope, 0.0),
        "gelu_tanh": (_SIGMOID, _GELU_SLOPE, 0.044715 * _GELU_SLOPE),
        "relu2": (_RELU2, 1.0, 0.0),
    }
    return Curve(*curves[activation.kind], *gate)


@jit
def activate(y: Float32s, columns: int, up: int, curve: tuple[int, float, float, float, float]) -> None:
    """In place. Unless `up` is 0, the sums that `y` gates begin there. No comparison here drops a NaN."""
    kind, zero = curve[0], float32(0)
    slope, cubic, limit, shift = float32(curve[1]), float32(curve[2]), float32(curve[3]), float32(curve[4])
    if kind != _NONE:
        for at in range(columns):
            x = limit if y[at] > limit else y[at]
            logit = x * (slope + cubic * x * x if cubic else slope)  # 0 times infinity would be NaN
            smooth = zero if logit < float32(_VANISHING) else x / (float32(1) + exp(-logit))
            y[at] = smooth if kind == _SIGMOID else zero if x < zero else x * x
    if up:
        for at in range(columns):
            x = y[up + at]
            y[at] *= (limit if x > limit else -limit if x < -limit else x) + shift
