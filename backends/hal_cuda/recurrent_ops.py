"""The ops of recurrent layers. Prompts go to kernels that take chunks of tokens, and steps to those that take one."""

import torch
from torch import Tensor

import hal
from hal import Conv, DeltaRule, Mamba2, Ops, Spans, StateSpace
from hal_cuda.kernels import chunked_delta, chunked_scan, conv, mamba2, scans
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.chunks import Requests

_WIDE = 64  # tokens a request, past which a rectangle is taken in chunks too


class RecurrentOps(Ops):
    _card: Card

    @hal.supports("ragged")
    def conv(
        self, x: Tensor, layer: Conv, state: Tensor, slots: Tensor, kept: Tensor | None, *, spans: Spans | None = None
    ) -> Tensor:
        if _has_no_kernel(x, 0, kept, spans):
            return super().conv(x, layer, state, slots, kept, spans=spans)
        if spans and kept is not None:
            return conv.ragged_conv(self._card, x, layer, state, Requests(spans.offsets, slots, kept))
        return conv.conv(self._card, x, layer, state, slots, kept)

    @hal.supports("ragged")
    def selective_scan(
        self,
        x: Tensor,
        gate: Tensor,
        selection: Tensor,
        layer: StateSpace,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
        *,
        spans: Spans | None = None,
    ) -> Tensor:
        if _has_no_kernel(x, state.shape[2], kept, spans):
            return super().selective_scan(x, gate, selection, layer, state, slots, kept, spans=spans)
        if prompts := _prompts(len(x), slots, kept, spans):
            return chunked_scan.selective_scan(self._card, x, gate, selection, layer, state, prompts)
        return scans.selective_scan(self._card, x, gate, selection, layer, state, slots, kept)

    @hal.supports("mamba2", "ragged")
    def mamba2_scan(
        self,
        xbc: Tensor,
        gate: Tensor,
        steps: Tensor,
        layer: Mamba2,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
        *,
        spans: Spans | None = None,
    ) -> Tensor:
        if _has_no_kernel(xbc, 0, kept, spans) or state.shape[3] > mamba2.MAX_STATE_SIZE:
            return super().mamba2_scan(xbc, gate, steps, layer, state, slots, kept, spans=spans)
        if prompts := _prompts(len(xbc), slots, kept, spans):
            return mamba2.scan_chunks(self._card, xbc, gate, steps, layer, state, prompts)
        return mamba2.scan_steps(self._card, xbc, gate, steps, layer, state, slots, kept)

    @hal.supports("ragged")
    def gated_delta(
        self,
        qkv: Tensor,
        gates: Tensor,
        layer: DeltaRule,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
        *,
        spans: Spans | None = None,
    ) -> Tensor:
        if _has_no_kernel(qkv, max(state.shape[2:]), kept, spans):
            return super().gated_delta(qkv, gates, layer, state, slots, kept, spans=spans)
        if prompts := _prompts(len(qkv), slots, kept, spans):
            return chunked_delta.gated_delta(self._card, qkv, gates, layer, state, prompts)
        return scans.gated_delta(self._card, qkv, gates, layer, state, slots, kept)


def _has_no_kernel(x: Tensor, state_size: int, kept: Tensor | None, spans: Spans | None) -> bool:
    """The ragged kernels always advance the state."""
    return x.dtype == torch.float64 or state_size > scans.MAX_STATE_SIZE or (spans is not None and kept is None)


def _prompts(tokens: int, slots: Tensor, kept: Tensor | None, spans: Spans | None) -> Requests | None:
    """The call as the chunked kernels take it, if it is one for them."""
    if kept is None:
        return None
    if spans:
        return Requests(spans.offsets, slots, kept)
    if (width := tokens // len(slots)) <= _WIDE:
        return None
    return Requests(torch.arange(0, tokens + 1, width, dtype=torch.int32, device=slots.device), slots, kept, gaps=True)
