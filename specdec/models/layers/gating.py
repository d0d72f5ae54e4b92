"""Qwen's sigmoid gates, on attention and on a shared expert, in as few kernels as the ops allow."""

import torch
from torch import Tensor

from specdec.models.layers.attention import Attention, GatedAttention
from specdec.models.layers.rotary import Rotation
from specdec.models.matrices.matrix import Matrix
from specdec.models.matrices.packing import Projection, project
from specdec.models.reads import Reads
from specdec.models.sharding import Share
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch

_SATURATED = 40  # a logit whose sigmoid is one, even in float64
_GAIN = 64.0  # SiLU leaves it unchanged, and scaling by it rounds nothing
_EXTRA_OUTPUTS = 16  # one would do, but would leave the rows of a product unaligned


def sigmoid_gated(x: Tensor, logits: Tensor, slope: float = 1) -> Tensor:
    """x * sigmoid(slope * logits). That is the gradient of softplus, for which torch has a single kernel."""
    return torch.ops.aten.softplus_backward(x, logits.expand_as(x), slope, _SATURATED)


class FusedGateAttention(GatedAttention):
    def _attend(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> Tensor:
        return sigmoid_gated(Attention._attend(self, x, rotary, batch), self._gate(x))


class GatedSwiglu:
    """The first half of an MLP, times the sigmoid of one logit for each token.

    Unless the MLP is quantized, its own product gives the logit too, as one more output: that output's `up` row is the
    logit's, and its `gate` is the constant `_GAIN`.
    """

    _logit: Projection | None = None

    def __init__(self, weights: Weights, prefix: str, gate: str, hidden: int, inner: Share) -> None:
        """`prefix` is the MLP's, and `gate` is the module that gives the logit."""
        context, self._inner = weights.context, len(inner)
        first, second = (weights.matrix(f"{prefix}.{part}_proj.weight", inner, hidden) for part in ("gate", "up"))
        row = weights.take(f"{gate}.weight", 1, hidden)
        if first.scheme or second.scheme:
            self._both = project(context, [first, second], gated=True)
            self._logit = project(context, [Matrix((1, hidden), lambda: row)])
            self.reads = self._both.reads + self._logit.reads
            return
        width = self._inner + _EXTRA_OUTPUTS
        bias = row.new_zeros(2 * width)
        bias[self._inner] = _GAIN

        def zeros(rows: int) -> Matrix:
            return Matrix((rows, hidden), lambda: row.new_zeros(rows, hidden))

        parts = [first, zeros(_EXTRA_OUTPUTS), second, Matrix((1, hidden), lambda: row), zeros(_EXTRA_OUTPUTS - 1)]
        self._both = project(context, parts, bias, gated=True)
        self.reads = Reads((2 * self._inner + 1) * row.nbytes)  # the zeros are no part of the floor

    def __call__(self, x: Tensor) -> Tensor:
        y = self._both(x)
        if self._logit:
            return sigmoid_gated(y, self._logit(x))
        return sigmoid_gated(y[:, : self._inner], y[:, self._inner, None], 1 / _GAIN)
