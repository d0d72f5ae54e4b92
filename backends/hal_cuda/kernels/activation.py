"""A layer's activation inside a kernel. `ACTIVATION` is a `hal.Activation`, or None for a gate's SiLU."""

import math

import triton
import triton.language as tl

_NO_LIMIT = tl.constexpr(math.inf)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))  # since (1 + tanh(x)) / 2 is sigmoid(2 * x)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    """The result of a layer that is not gated. Here and below, a NaN stays one."""
    if ACTIVATION is None:
        y = x
    elif ACTIVATION.kind == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION.kind == "gelu_tanh":
        y = x * tl.sigmoid(_GELU_SLOPE * (x + 0.044715 * x * x * x))
    else:
        y = x * tl.sigmoid(ACTIVATION.slope * x)
    return y


@triton.jit
def activated_gate(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION is None:
        y = gate * tl.sigmoid(gate) * up
    else:
        LIMIT: tl.constexpr = ACTIVATION.limit
        if LIMIT != _NO_LIMIT:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        y = activated(gate, ACTIVATION) * (up + ACTIVATION.shift)
    return y


@triton.jit
def activated_tile(tile, GATED: tl.constexpr, ACTIVATION: tl.constexpr):
    """Of (tokens, outputs). If `GATED`, gate and up alternate, and the result is half as wide."""
    if GATED:
        gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        y = activated_gate(gate, up, ACTIVATION)
    else:
        y = activated(tile, ACTIVATION)
    return y
