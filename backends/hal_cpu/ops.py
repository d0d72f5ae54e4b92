"""The CPU's ops: Numba kernels, and the reference for float64 and for caches that were not made here."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hal import Batch, Experts, KVCache, Linear, Norm, SamplingState, supports
from hal.ops.latent import attention_by_lengths
from hal.ops.quantized import matrices
from hal_cpu.kernels.attention import attention
from hal_cpu.kernels.cache import has_layout, new_cache, rope_cache, untouched_zeros
from hal_cpu.kernels.candidates import MOST_LOGITS, best_first, top_logits
from hal_cpu.kernels.experts import CodedExperts, PanelledExperts, experts, pack_experts
from hal_cpu.kernels.linear import Panels, linear, pack, panel_rows
from hal_cpu.kernels.moves import can_move, move_entries
from hal_cpu.kernels.norm import rms_norm
from hal_cpu.kernels.quantized import linear as quantized
from hal_cpu.kernels.quantized.layout import packed_bytes
from hal_cpu.kernels.quantized.rows import rows
from hal_cpu.kernels.sampling import sample, sampling_scores
from hal_cpu.kernels.scalars import DTYPES
from hal_cpu.lookup_ops import LookupOps
from hal_cpu.recording import recordable
from hal_cpu.recurrent_ops import RecurrentOps


class CpuOps(RecurrentOps, LookupOps):
    @supports("quantized")
    def quantized_bytes(self, layer: Linear | Experts) -> int | None:
        gates = [layer.gated] if isinstance(layer, Linear) else [layer.gated, False]
        sizes = [packed_bytes(*matrix, gated) for matrix, gated in zip(matrices(layer), gates, strict=True)]
        return None if None in sizes else sum(filter(None, sizes))

    @supports("quantized", "activation")
    def pack(self, layer: Linear) -> Linear:
        if layer.quantization:
            return quantized.pack(layer, layer.quantization)
        return pack(layer) if layer.weight.dtype in DTYPES else layer

    @supports("quantized_experts", "expert_activation", "expert_bias")
    def pack_experts(self, layer: Experts) -> Experts:
        return pack_experts(layer) if layer.down_quantization or layer.down.dtype in DTYPES else layer

    def new_cache(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> KVCache:
        return new_cache(shape, dtype)

    def new_latent_cache(self, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return untouched_zeros(math.prod(shape), dtype).view(shape)

    @supports("quantized", "activation")
    @recordable
    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        if isinstance(layer, quantized.CodedLinear):
            return quantized.linear(x, layer, residual)
        return linear(x, layer, residual) if isinstance(layer, Panels) else super().linear(x, layer, residual)

    @supports("quantized_rows")
    @recordable
    def quantized_rows(self, index: Tensor, layer: Linear) -> Tensor:
        if isinstance(layer, quantized.CodedLinear):
            return rows(index, layer.coded)
        return panel_rows(index, layer) if isinstance(layer, Panels) else super().quantized_rows(index, layer)

    @recordable
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm) if x.dtype in DTYPES else super().rms_norm(x, norm)

    @recordable
    def rope_cache(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        kernel = rope_cache if has_layout(cache) else super().rope_cache
        return kernel(qkv, rotary, cache, batch, norms)

    @supports("bidirectional", "tree", "sinks", "softcap")
    @recordable
    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None = None,
        *,
        bidirectional: bool = False,
        tree: Tensor | None = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        kernel = attention if has_layout(cache) else super().attention
        return kernel(
            queries, cache, batch, scale, window, bidirectional=bidirectional, tree=tree, sinks=sinks, softcap=softcap
        )

    @supports("latent_tree")
    def latent_attention(
        self, absorbed: Tensor, turned: Tensor, cache: Tensor, batch: Batch, scale: float, *, tree: Tensor | None = None
    ) -> Tensor:
        return attention_by_lengths(absorbed, turned, cache, batch, scale, batch.lengths.tolist(), tree)

    @supports("tree")
    @recordable
    def move_entries(self, pages: Sequence[Tensor], sources: Tensor, destinations: Tensor) -> None:
        for each in pages:
            if can_move(each):
                move_entries(each, sources, destinations)
            else:
                super().move_entries([each], sources, destinations)

    @supports("quantized_experts", "expert_activation", "expert_bias")
    def experts(
        self, x: Tensor, layer: Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(layer, PanelledExperts | CodedExperts):
            return experts(x, layer, chosen, shares, residual)
        return super().experts(x, layer, chosen, shares, residual)

    @supports("tree")
    @recordable
    def sample(
        self,
        logits: Tensor,
        state: SamplingState,
        slots: Tensor,
        pending: Tensor,
        vocabulary: Tensor | None = None,
        *,
        tree: Tensor | None = None,
    ) -> Tensor:
        kernel = sample if logits.dtype in DTYPES else super().sample
        return kernel(logits, state, slots, pending, vocabulary, tree=tree)

    @supports("candidates")
    @recordable
    def top_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        kernel = top_logits if logits.dtype in DTYPES and count <= MOST_LOGITS else super().top_logits
        return kernel(logits, count)

    @supports("candidates")
    @recordable
    def sampling_scores(
        self, logits: Tensor, state: SamplingState, slots: Tensor, vocabulary: Tensor | None = None, ahead: int = 0
    ) -> Tensor:
        kernel = sampling_scores if logits.dtype in DTYPES else super().sampling_scores
        return kernel(logits, state, slots, vocabulary, ahead)

    @supports("candidates")
    @recordable
    def best_first(self, tokens: Tensor, logprobs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        return best_first(tokens, logprobs, nodes)
