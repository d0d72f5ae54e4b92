"""The ops of recurrent layers."""

import torch
from torch import Tensor

from hal import Conv, DeltaRule, Ops, StateSpace
from hal_cuda.kernels import conv, scans
from hal_cuda.kernels.card import Card


class RecurrentOps(Ops):
    _card: Card

    def conv(self, x: Tensor, layer: Conv, state: Tensor, slots: Tensor, kept: Tensor | None) -> Tensor:
        if x.dtype == torch.float64:
            return super().conv(x, layer, state, slots, kept)
        return conv.conv(self._card, x, layer, state, slots, kept)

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
        if x.dtype == torch.float64 or state.shape[2] > scans.MAX_STATE_SIZE:
            return super().selective_scan(x, gate, selection, layer, state, slots, kept)
        return scans.selective_scan(self._card, x, gate, selection, layer, state, slots, kept)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, layer: DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
    ) -> Tensor:
        if qkv.dtype == torch.float64 or max(state.shape[2:]) > scans.MAX_STATE_SIZE:
            return super().gated_delta(qkv, gates, layer, state, slots, kept)
        return scans.gated_delta(self._card, qkv, gates, layer, state, slots, kept)
