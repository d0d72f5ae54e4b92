"""The gated delta net: linear attention whose state is a matrix for each head."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor

import hal
from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import Architecture
from specdec.models.layers.recurrent import DUMMY_STEP_BIAS, Recurrent, take_rates
from specdec.models.layers.rotary import Rotation
from specdec.models.matrices.packing import project
from specdec.models.sharding import Share
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch

_SIZES = ("linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim")


@dataclass(frozen=True)
class DeltaShape:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    interleaved: bool = False  # on disk, the input projections are two, each in the order of the key heads

    @classmethod
    def read(cls, config: Any, interleaved: bool = False) -> "DeltaShape":
        heads, key_heads, key_size, value_size = (checks.integer(key, getattr(config, key), 1, 1024) for key in _SIZES)
        if heads % key_heads:
            raise SpecdecError(f"linear_num_key_heads {key_heads} must divide linear_num_value_heads {heads}.")
        taps = checks.integer("linear_conv_kernel_dim", config.linear_conv_kernel_dim, 2, 16)
        return cls(heads, key_heads, key_size, value_size, taps, interleaved)


class GatedDelta(Recurrent):
    """Ranks split the value heads. Each also has the queries and keys that its heads use."""

    def __init__(self, weights: Weights, prefix: str, arch: Architecture, sizes: DeltaShape) -> None:
        """`prefix` is the layer's."""
        own, hidden, group = f"{prefix}.linear_attn", arch.hidden, weights.context.group
        heads = group.heads(sizes.heads, "linear attention heads")
        key_heads = group.kv_heads(sizes.key_heads, "linear attention key heads")
        keys, values = key_heads * sizes.key_size, heads * sizes.value_size
        channels = keys + keys + values
        self._channels = len(channels)
        super().__init__(weights, own, channels, sizes.taps, False, (len(heads), sizes.key_size, sizes.value_size))
        if sizes.interleaved:
            parts = [("qkvz", rows) for rows in _interleaved(sizes.key_heads, keys, keys, values, values)]
            parts += [("ba", rows) for rows in _interleaved(sizes.key_heads, heads, heads)]
        else:
            parts = [("qkv", channels), ("z", values), ("b", heads), ("a", heads)]
        matrices = [
            weights.matrix(f"{own}.in_proj_{part}.weight", rows, hidden, rounded=part in ("qkvz", "qkv", "z"))
            for part, rows in parts
        ]
        self._input = project(weights.context, matrices, norm=self._take_norm(weights, prefix, arch))
        self._rule = hal.DeltaRule(
            weights.take_wide(f"{own}.dt_bias", heads, dummy_mean=DUMMY_STEP_BIAS),
            take_rates(weights, own, heads),
            hal.Norm(weights.take(f"{own}.norm.weight", sizes.value_size), arch.eps),  # stored with no offset
        )
        self._output = weights.linear({f"{own}.out_proj": hidden}, values)
        self.reads = self._input.reads + self._output.reads
        self._backends_state = weights.context.features.offers("delta_state")

    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        ops, state = self._context.ops, self.states[1]
        raw, gates = self._input(x).tensor_split([self._channels], 1)
        qkv = self._convolve(raw, batch)
        y = batch.recur(ops.gated_delta, [qkv, gates], self._rule, state)
        return self._context.group.summed(self._output, y, onto=residual)

    def _new_state(self, shape: tuple[int, ...]) -> Tensor:
        context = self._context
        if self._backends_state:
            return context.ops.new_delta_state(shape, context.dtype, context.device)
        return super()._new_state(shape)


def _interleaved(turns: int, *parts: Share) -> list[Share]:
    """Where each of `parts` lies in a tensor that holds a piece of each in turn, `turns` times over."""
    widths = [part.whole // turns for part in parts]
    stride, found = sum(widths), []
    for part, width, offset in zip(parts, widths, accumulate(widths, initial=0), strict=False):
        (own,), runs = part.runs, []
        for turn in part.groups(width).runs[0]:
            piece = range(turn * stride + offset, turn * stride + offset + width)
            runs.append(piece[max(0, own.start - turn * width) : own.stop - turn * width])
        found.append(Share(turns * stride, tuple(runs)))
    return found
