"""The CPU's ops: Numba kernels, and the reference for float64 and for caches that were not made here."""

import torch
from torch import Tensor

from hal import Batch, KVCache, Linear, Norm, Ops, SamplingState
from hal_cpu.kernels.attention import attention
from hal_cpu.kernels.cache import has_layout, new_cache, rope_cache
from hal_cpu.kernels.linear import Panels, linear, pack
from hal_cpu.kernels.lookup import lookup
from hal_cpu.kernels.norm import rms_norm
from hal_cpu.kernels.sampling import sample
from hal_cpu.kernels.scalars import DTYPES


class CpuOps(Ops):
    """Ops that read lengths and slots as they run, so a recording must hold each call as one node."""

    def pack(self, layer: Linear) -> Linear:
        return pack(layer) if layer.weight.dtype in DTYPES else layer

    def new_cache(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> KVCache:
        return new_cache(shape, dtype)

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        return linear(x, layer, residual) if isinstance(layer, Panels) else super().linear(x, layer, residual)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm) if x.dtype in DTYPES else super().rms_norm(x, norm)

    def rope_cache(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        kernel = rope_cache if has_layout(cache) else super().rope_cache
        return kernel(qkv, rotary, cache, batch, norms)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        kernel = attention if has_layout(cache) else super().attention
        return kernel(queries, cache, batch, scale, window)

    def sample(
        self, logits: Tensor, state: SamplingState, slots: Tensor, pending: Tensor, vocabulary: Tensor | None = None
    ) -> Tensor:
        kernel = sample if logits.dtype in DTYPES else super().sample
        return kernel(logits, state, slots, pending, vocabulary)

    def lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
    ) -> tuple[Tensor, Tensor]:
        return lookup(tokens, lengths, slots, count, shortest, longest)
