"""What Mamba and the gated delta net share: a short convolution, then a scan, each with a state for every slot."""

import math

import torch
from torch import Tensor

import hal
from specdec.models.layers.layer import Mixer
from specdec.models.weights import Weights
from specdec.state.batch import Span

DUMMY_STEP_BIAS = -4.0  # steps near 0.02, as in trained models, so that a state lasts for dozens of tokens


class Recurrent(Mixer):
    def __init__(
        self, weights: Weights, prefix: str, channels: int, taps: int, bias: bool, state_shape: tuple[int, ...]
    ) -> None:
        self._site, self._shapes = weights.site, ((taps - 1, channels), state_shape)
        self._conv = hal.Conv(
            weights.take(f"{prefix}.conv1d.weight", channels, 1, taps).squeeze(1).T.contiguous(),
            weights.take(f"{prefix}.conv1d.bias", channels) if bias else None,
        )
        self.state_elements = (taps - 1) * channels, math.prod(state_shape)

    def allocate(self, blocks: int, block_size: int, slots: int) -> None:
        site = self._site
        self.states = [
            torch.zeros(slots, *shape, dtype=dtype, device=site.device)
            for shape, dtype in zip(self._shapes, (site.dtype, site.wide), strict=True)
        ]

    def _convolve(self, x: Tensor, span: Span) -> Tensor:
        ops, window = self._site.ops, self.states[0]
        return span.recur(lambda kept: ops.conv(x, self._conv, window, span.state_slots, kept))


def take_rates(weights: Weights, prefix: str, *shape: int) -> Tensor:
    logs = weights.take_wide(f"{prefix}.A_log", *shape)
    return logs if logs.is_meta else -logs.exp()
