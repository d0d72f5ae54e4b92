"""Mamba as Jamba has it, with norms on the step, B and C."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import hal
from specdec.common import checks
from specdec.models.architecture import Architecture
from specdec.models.layers.recurrent import DUMMY_STEP_BIAS, Recurrent, take_rates
from specdec.models.layers.rotary import Rotation
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch


@dataclass(frozen=True, kw_only=True)
class MambaShape:
    channels: int
    state_size: int
    rank: int
    taps: int
    conv_bias: bool
    bias: bool

    @classmethod
    def read(cls, config: Any) -> "MambaShape":
        return cls(
            channels=checks.integer("mamba_expand", config.mamba_expand, 1, 64) * config.hidden_size,
            state_size=checks.integer("mamba_d_state", config.mamba_d_state, 1, 1024),
            rank=checks.integer("mamba_dt_rank", config.mamba_dt_rank, 1, 4096),
            taps=checks.integer("mamba_d_conv", config.mamba_d_conv, 2, 16),
            conv_bias=config.mamba_conv_bias,
            bias=config.mamba_proj_bias,
        )


class Mamba(Recurrent):
    """Ranks split the channels. The step, B and C depend on all of them, so those are summed over ranks too."""

    def __init__(self, weights: Weights, prefix: str, arch: Architecture, sizes: MambaShape) -> None:
        """`prefix` is the layer's."""
        own, hidden, size = f"{prefix}.mamba", arch.hidden, sizes.state_size
        channels = weights.context.group.heads(sizes.channels, "Mamba channels")
        super().__init__(weights, own, channels, sizes.taps, sizes.conv_bias, (len(channels), size))
        norm = self._take_norm(weights, prefix, arch)
        self._input = weights.linear({f"{own}.in_proj": channels + channels}, hidden, bias=sizes.bias, norm=norm)
        self._select = weights.linear({f"{own}.x_proj": sizes.rank + 2 * size}, channels, rounded=False)
        self._scan = hal.StateSpace(
            (
                weights.norm(f"{own}.dt_layernorm", sizes.rank, arch.eps),
                weights.norm(f"{own}.b_layernorm", size, arch.eps),
                weights.norm(f"{own}.c_layernorm", size, arch.eps),
            ),
            weights.take(f"{own}.dt_proj.weight", channels, sizes.rank),
            weights.take_wide(f"{own}.dt_proj.bias", channels, dummy_mean=DUMMY_STEP_BIAS),
            take_rates(weights, own, channels, size),
            weights.take_wide(f"{own}.D", channels, dummy_mean=1),
        )
        self._output = weights.linear({f"{own}.out_proj": hidden}, channels, bias=sizes.bias)
        self.reads = self._input.reads + self._select.reads + self._output.reads + Reads(self._scan.step_weight.nbytes)

    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        ops, group, state = self._context.ops, self._context.group, self.states[1]
        raw, gate = self._input(x).chunk(2, 1)
        mixed = self._convolve(raw, batch)
        selection = group.summed(self._select, mixed)
        y = batch.recur(ops.selective_scan, [mixed, gate, selection], self._scan, state)
        return group.summed(self._output, y, onto=residual)
