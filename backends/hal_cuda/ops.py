"""Which calls go to the Triton kernels, and which stay with the reference ops."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hal import (
    Batch,
    Experts,
    HalError,
    KVCache,
    Linear,
    Norm,
    Ops,
    Router,
    SamplingState,
    Workload,
    supports,
)
from hal.ops.quantized import matrices
from hal_cuda.kernels import (
    attention,
    expanded,
    experts,
    fp8_attention,
    latent,
    linear,
    mamba2,
    one_wave,
    ragged,
    ragged_latent,
    rope,
    route,
    rowwise,
    sampling,
    scans,
)
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.pieces import Share
from hal_cuda.kernels.quantized import experts as quantized_experts
from hal_cuda.kernels.quantized import layout, native
from hal_cuda.kernels.quantized import linear as quantized_linear
from hal_cuda.kernels.softmax import Softmax
from hal_cuda.lookup_ops import LookupOps
from hal_cuda.recurrent_ops import RecurrentOps
from hal_cuda.tree_ops import TreeOps


def has_prompt_kernels(workload: Workload) -> bool:
    """Whether no ragged call falls to the reference."""
    return (
        workload.dtype != torch.float64
        and workload.state_size <= (mamba2 if "mamba2" in workload.features else scans).MAX_STATE_SIZE
        and all(size <= attention.MAX_HEAD_SIZE for _, _, size in workload.attention_shapes)
        and all(latent.takes(size, turned, workload.dtype) for (_, size, turned), _ in workload.latent_calls)
    )


class CudaOps(RecurrentOps, LookupOps, TreeOps):
    """The kernels accumulate in float32, so float64 is left to the reference."""

    def __init__(self, card: Card) -> None:
        self._card = card

    def workspace_bytes(self, workload: Workload) -> int:
        """The most that a call holds besides its arguments and its result, whatever the context."""
        card, dtype, needs = self._card, workload.dtype, [0]
        for heads, kv_heads, size in workload.attention_shapes:
            if workload.exact:
                needs.append(attention.exact_workspace_bytes(workload.max_num_batched_tokens * heads, size))
                continue
            needs.append(ragged.workspace_bytes(card, kv_heads, size))
        needs += [expanded.workspace_bytes(card, size, dtype) for (_, size, _), _ in workload.latent_calls]
        scratch = {"quantized": quantized_linear.SCRATCH_BYTES, "quantized_experts": quantized_experts.SCRATCH_BYTES}
        needs += [scratch.get(feature, 0) for feature in workload.features]
        return max(needs)

    @supports("quantized")
    def quantized_bytes(self, layer: Linear | Experts) -> int | None:
        if not (layouts := self._layouts(layer)):
            return None
        return sum(each.matrix_bytes for each in layouts) * (len(layer.down) if isinstance(layer, Experts) else 1)

    @supports("quantized_experts", "expert_activation", "expert_bias")
    def pack_experts(self, layer: Experts) -> Experts:
        if not layer.down_quantization:
            return layer
        gate_up, down = self._packed(layer)
        kept = {name: getattr(layer, name) for name in ("activation", "gated", "gate_up_bias", "down_bias")}
        return quantized_experts.PackedExperts(
            gate_up.codes, down.codes, **kept, matrices=(gate_up, down), count=len(layer.down)
        )

    @supports("quantized", "activation")
    def pack(self, layer: Linear) -> Linear:
        if layer.quantization:
            (matrix,) = self._packed(layer)
            return quantized_linear.PackedLinear(
                matrix.codes, layer.bias, layer.norm, layer.gated, activation=layer.activation, matrix=matrix
            )
        # float16 lacks the range: a small gain would push weights into its subnormals.
        return linear.fold(layer) if layer.weight.dtype in (torch.bfloat16, torch.float32) else layer

    def exact(self) -> Ops:
        return ExactOps(self._card)

    @supports("quantized_rows")
    def quantized_rows(self, index: Tensor, layer: Linear) -> Tensor:
        if isinstance(layer, quantized_linear.PackedLinear):
            return native.expanded(self._card, layer.matrix, index)
        return super().quantized_rows(index, layer)

    @supports("quantized", "activation")
    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        if isinstance(layer, quantized_linear.PackedLinear):
            return quantized_linear.linear(self._card, x, layer, residual)
        if bands := one_wave.choose_tile(self._card, len(x), layer):
            return one_wave.linear(self._card, bands, x, layer, residual)
        if tile := linear.choose_tile(self._card, len(x), layer):
            return linear.linear(self._card, tile, x, layer, residual)
        if layer.activation is None or x.dtype == torch.float64:
            return super().linear(x, layer, residual)  # cuBLAS between this class's norm and gate
        sums = functional.linear(self.rms_norm(x, layer.norm) if layer.norm else x, layer.weight, layer.bias)
        return rowwise.finish(self._card, sums, None, replace(layer, bias=None), residual)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        if x.dtype == torch.float64:
            return super().rms_norm(x, norm)
        return rowwise.rms_norm(self._card, x, norm)

    def swiglu(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float64:
            return super().swiglu(x)
        return rowwise.swiglu(self._card, x)

    @supports("ragged", "fp8_cache")
    def rope_cache(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        if qkv.dtype == torch.float64:
            return super().rope_cache(qkv, rotary, cache, batch, norms)
        return rope.rope_cache(self._card, qkv, rotary, cache, batch, norms)

    @supports("ragged", "fp8_cache", "bidirectional", "tree", "sinks", "softcap")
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
        if queries.dtype == torch.float64 or queries.shape[2] > attention.MAX_HEAD_SIZE:
            return super().attention(
                queries,
                cache,
                batch,
                scale,
                window,
                bidirectional=bidirectional,
                tree=tree,
                sinks=sinks,
                softcap=softcap,
            )
        softmax = Softmax(scale, sinks, softcap)
        call = queries, cache, batch, softmax, window
        if bidirectional or tree is not None:
            return attention.attention(self._card, *call, bidirectional=bidirectional, tree=tree)
        if window is None and fp8_attention.takes(self._card, queries, cache, batch, softmax):
            return fp8_attention.attention(self._card, queries, cache, batch, softmax)
        if not batch.spans or scale <= 0:  # The ragged kernels scale a row's highest score, not each score.
            return attention.attention(self._card, *call)
        return ragged.attention(self._card, queries, cache, batch, batch.spans, softmax, window)

    @supports("ragged")
    def latent_cache(
        self, queries: Tensor, rows: Tensor, rotary: Tensor, norm: Norm, cache: Tensor, batch: Batch
    ) -> Tensor:
        if rows.dtype == torch.float64:
            return super().latent_cache(queries, rows, rotary, norm, cache, batch)
        return latent.latent_cache(self._card, queries, rows, rotary, norm, cache, batch)

    @supports("ragged", "latent_tree")
    def latent_attention(
        self, absorbed: Tensor, turned: Tensor, cache: Tensor, batch: Batch, scale: float, *, tree: Tensor | None = None
    ) -> Tensor:
        if not latent.takes(absorbed.shape[2], turned.shape[2], absorbed.dtype):
            return super().latent_attention(absorbed, turned, cache, batch, scale, tree=tree)
        if not batch.spans:
            return latent.latent_attention(self._card, absorbed, turned, cache, batch, scale, tree)
        whole = Share(0, absorbed.shape[1])
        return ragged_latent.latent_attention(self._card, absorbed, turned, cache, batch, batch.spans, scale, whole)[0]

    @supports("expanded_attention", "ragged")
    def expanded_attention(
        self, queries: Tensor, turned: Tensor, keys: Tensor, values: Tensor, cache: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        if not latent.takes(keys.shape[2], turned.shape[2], queries.dtype):
            return super().expanded_attention(queries, turned, keys, values, cache, batch, scale)
        return expanded.expanded_attention(self._card, queries, turned, keys, values, cache, batch, scale)

    @supports("router_bias")
    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        if x.dtype == torch.float64:
            return super().route(x, router)
        return route.route(self._card, x, router)

    @supports("quantized_experts", "expert_activation", "expert_bias")
    def experts(
        self, x: Tensor, layer: Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(layer, quantized_experts.PackedExperts):
            return quantized_experts.experts(self._card, x, layer, chosen, shares, residual)
        if x.dtype == torch.float64:
            return super().experts(x, layer, chosen, shares, residual)
        return experts.experts(self._card, x, layer, chosen, shares, residual)

    @supports("tree")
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
        if logits.dtype == torch.float64:
            return super().sample(logits, state, slots, pending, vocabulary, tree=tree)
        return sampling.sample(self._card, logits, state, slots, pending, vocabulary, tree)

    def _layouts(self, layer: Linear | Experts) -> list[layout.Layout]:
        """One for each of its weights, or none if the kernels cannot serve them all."""
        gated = (layer.gated,) if isinstance(layer, Linear) else (layer.gated, False)
        found = [layout.Layout.of(self._card, *each, own) for each, own in zip(matrices(layer), gated, strict=True)]
        return [] if None in found else [each for each in found if each]

    def _packed(self, layer: Linear | Experts) -> list[layout.Matrix]:
        if not (layouts := self._layouts(layer)):
            raise HalError("These quantized weights cannot be packed: `quantized_bytes` says to expand them.")
        return [layout.pack(own, *each) for own, each in zip(layouts, matrices(layer), strict=True)]


class ExactOps(CudaOps):
    """The norm, the rotation and the sampler already work row by row. Products and attention get one fixed order."""

    @supports("activation")
    def pack(self, layer: Linear) -> Linear:
        if layer.weight.itemsize > 4:
            raise HalError("Exact mode has no float64 kernels. Use bfloat16, float16 or float32.")
        return layer  # unfolded, so the norm is its own kernel at every batch size

    @supports("activation")
    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        tile = linear.exact_tile(self._card, len(x), layer)
        return linear.linear(self._card, tile, x, layer, residual, exact=True)

    @supports("ragged", "bidirectional", "sinks", "softcap")
    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None = None,
        *,
        bidirectional: bool = False,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """It takes no tree, because a node's place among the keys would change the order of its sums."""
        if queries.shape[2] > attention.MAX_HEAD_SIZE:
            raise HalError(f"Exact mode takes heads of up to {attention.MAX_HEAD_SIZE}, not {queries.shape[2]}.")
        call = queries, cache, batch, Softmax(scale, sinks, softcap), window
        return attention.attention(self._card, *call, exact=True, bidirectional=bidirectional)

    @supports("router_bias")
    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        return route.route(self._card, x, router, exact=True)

    @supports("expert_activation", "expert_bias")
    def experts(
        self, x: Tensor, layer: Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        return experts.experts(self._card, x, layer, chosen, shares, residual, exact=True)
