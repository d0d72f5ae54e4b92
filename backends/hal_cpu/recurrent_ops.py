"""The scans of recurrent layers."""

from torch import Tensor

import hal
from hal import DeltaRule, Mamba2, Ops, StateSpace
from hal_cpu.kernels.mamba2 import mamba2_scan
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

    @hal.supports("mamba2")
    def mamba2_scan(
        self, xbc: Tensor, gate: Tensor, steps: Tensor, layer: Mamba2, state: Tensor, slots: Tensor, kept: Tensor | None
    ) -> Tensor:
        kernel = mamba2_scan if xbc.dtype in DTYPES else super().mamba2_scan
        return kernel(xbc, gate, steps, layer, state, slots, kept)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, layer: DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
    ) -> Tensor:
        kernel = gated_delta if qkv.dtype in DTYPES else super().gated_delta
        return kernel(qkv, gates, layer, state, slots, kept)
