"""What the experts' kernels need to know of either of their two products, besides its weight."""

from typing import NamedTuple

from torch import Tensor

from hal import Activation, Experts


class Stage(NamedTuple):
    first: bool  # The first reads a row for each token, and the second a row for each token's expert.
    gated: bool
    activation: Activation | None
    bias: Tensor | None  # (experts, rows of the weight)

    @classmethod
    def both(cls, layer: Experts) -> tuple["Stage", "Stage"]:
        up, down = (None if bias is None else bias.contiguous() for bias in (layer.gate_up_bias, layer.down_bias))
        return cls(True, layer.gated, layer.activation, up), cls(False, False, None, down)
