"""Mamba-2's mixer: a scan with one decay for each head, where groups of heads share B, C and a norm."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import hal
from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import Architecture
from specdec.models.layers.recurrent import DUMMY_STEP_BIAS, Recurrent, take_rates
from specdec.models.layers.rotary import Rotation
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch

_SIZES = ("mamba_num_heads", "n_groups", "mamba_head_dim", "ssm_state_size")
_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True, kw_only=True)
class Mamba2Shape:
    heads: int
    groups: int
    head_size: int
    state_size: int
    taps: int
    step_limits: tuple[float, float]
    bias: bool
    conv_bias: bool

    @classmethod
    def read(cls, config: Any) -> "Mamba2Shape":
        heads, groups, head_size, state_size = (checks.integer(key, getattr(config, key), 1, 1024) for key in _SIZES)
        if heads % groups:
            raise SpecdecError(f"n_groups {groups} must divide mamba_num_heads {heads}.")
        checks.choice("mamba_hidden_act", config.mamba_hidden_act, ["silu", "swish"])
        limits = [checks.number("time_step_limit", each, 0, math.inf) for each in config.time_step_limit]
        limits = [math.inf if each > _LARGEST else each for each in limits]  # some configs write 1e308 for no limit
        if len(limits) != 2 or limits[0] > limits[1] or limits[0] == math.inf:
            raise checks.refuse("time_step_limit", "the shortest step and then the longest", config.time_step_limit)
        return cls(
            heads=heads,
            groups=groups,
            head_size=head_size,
            state_size=state_size,
            taps=checks.integer("conv_kernel", config.conv_kernel, 2, 16),
            step_limits=(limits[0], limits[1]),
            bias=config.use_bias,
            conv_bias=config.use_conv_bias,
        )


class Mamba2(Recurrent):
    """Each rank holds whole groups, so the norm needs nothing from the others."""

    def __init__(self, weights: Weights, prefix: str, arch: Architecture, sizes: Mamba2Shape) -> None:
        """`prefix` is the layer's."""
        weights.context.features.require("mamba2")
        own, groups = f"{prefix}.mixer", weights.context.group.heads(sizes.groups, "Mamba groups")
        heads, shared = groups * (sizes.heads // sizes.groups), groups * sizes.state_size
        channels = heads * sizes.head_size
        xbc, state_shape = channels + shared + shared, (len(heads), sizes.head_size, sizes.state_size)
        super().__init__(weights, own, xbc, sizes.taps, sizes.conv_bias, state_shape)
        self._columns = [len(channels), len(xbc), len(heads)]
        norm = self._take_norm(weights, prefix, arch)
        self._input = weights.linear(
            {f"{own}.in_proj": channels + xbc + heads}, arch.hidden, bias=sizes.bias, norm=norm
        )
        self._scan = hal.Mamba2(
            weights.take_wide(f"{own}.dt_bias", heads, dummy_mean=DUMMY_STEP_BIAS),
            take_rates(weights, own, heads),
            weights.take_wide(f"{own}.D", heads, dummy_mean=1),
            hal.Norm(weights.take(f"{own}.norm.weight", channels), arch.eps),
            sizes.step_limits,
        )
        self._output = weights.linear({f"{own}.out_proj": arch.hidden}, channels, bias=sizes.bias)
        self.reads = self._input.reads + self._output.reads

    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        context, state = self._context, self.states[1]
        gate, raw, steps = self._input(x).split(self._columns, 1)
        xbc = self._convolve(raw, batch)
        y = batch.recur(context.ops.mamba2_scan, [xbc, gate, steps], self._scan, state)
        return context.group.summed(self._output, y, onto=residual)
