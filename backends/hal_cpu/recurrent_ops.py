"""The scans of recurrent layers."""

from torch import Tensor

from hal import DeltaRule, Ops, StateSpace
from hal_cpu.kernels.scalars import DTYPES
from hal_cpu.kernels.scans import gated_delta, selective_scan


class RecurrentOps(Ops):
    def selective_scan(
        self,
        x: Tensor,
        gate: Tensor,
        selection: Tensor,
        layer: StateSpace,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
    ) -> Tensor:
        kernel = selective_scan if x.dtype in DTYPES else super().selective_scan
        return kernel(x, gate, selection, layer, state, slots, kept)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, layer: DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
    ) -> Tensor:
        kernel = gated_delta if qkv.dtype in DTYPES else super().gated_delta
        return kernel(qkv, gates, layer, state, slots, kept)
