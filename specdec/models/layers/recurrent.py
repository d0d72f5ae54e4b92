"""What Mamba and the gated delta net share: a short convolution, then a scan, each with a state for every slot."""

import math

import torch
from torch import Tensor

import hal
from specdec.models.caches import CacheSpec
from specdec.models.layers.layer import Mixer
from specdec.models.sharding import Share, Size
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch

DUMMY_STEP_BIAS = -4.0  # steps near 0.02, as in trained models, so that a state lasts for dozens of tokens


class Recurrent(Mixer):
    def __init__(
        self, weights: Weights, prefix: str, channels: Size, taps: int, bias: bool, state_shape: tuple[int, ...]
    ) -> None:
        """`channels` and `state_shape` are this rank's."""
        self._conv = hal.Conv(
            weights.take(f"{prefix}.conv1d.weight", channels, 1, taps).squeeze(1).T.contiguous(),
            weights.take(f"{prefix}.conv1d.bias", channels) if bias else None,
        )
        channels = len(Share.of(channels))
        self._context, self._shapes = weights.context, ((taps - 1, channels), state_shape)
        item, wide = weights.context.dtype.itemsize, weights.context.wide.itemsize
        self.cache_spec = CacheSpec(
            state_bytes=(taps - 1) * channels * item + math.prod(state_shape) * wide,
            state_size=max(state_shape[1:]),
            pending_bytes=4 * channels * item,  # the convolution's inputs and the scan's
        )
        self.activations = 8 * channels  # those, the gates, and what a chunked scan works in

    def allocate_states(self, rows: int) -> None:
        context, (window, state) = self._context, self._shapes
        inputs = torch.zeros(rows, *window, dtype=context.dtype, device=context.device)
        self.states = [inputs, self._new_state((rows, *state))]

    def _new_state(self, shape: tuple[int, ...]) -> Tensor:
        """The scan's."""
        return torch.zeros(shape, dtype=self._context.wide, device=self._context.device)

    def _convolve(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        ops, window = self._context.ops, self.states[0]
        return batch.recur(ops.conv, [x], self._conv, window)


def take_rates(weights: Weights, prefix: str, *shape: Size) -> Tensor:
    logs = weights.take_wide(f"{prefix}.A_log", *shape)
    return logs if logs.is_meta else -logs.exp()
