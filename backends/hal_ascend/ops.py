"""Which kernel serves each op. Where there is no override, the reference serves as it is."""

from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

import hal
from hal.ops import quantized, sampling
from hal_ascend import activations, delta, experts, mamba2, w8a8
from hal_ascend.attention_ops import AttentionOps
from hal_ascend.filters import filtered
from hal_ascend.graphs import Recorder
from hal_ascend.limits import MAX_DRAFT_TOKENS
from hal_ascend.noise import choose_noise
from hal_ascend.sampling import sample_from_top

_SILU = hal.Activation("silu")


class AscendOps(AttentionOps):
    def __init__(self, device: torch.device, recorder: Recorder, narrow_state: bool) -> None:
        """`narrow_state` allows a gated delta state in bfloat16."""
        super().__init__(device, recorder)
        self._noise, self._narrow_state = choose_noise(device), narrow_state

    @hal.supports("delta_state")
    def new_delta_state(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        _, heads, key_size, value_size = shape
        sizes, narrow = (heads, key_size, value_size), dtype == torch.bfloat16
        chunks = narrow and not self._trials.delta_chunks(sizes).failure
        steps = narrow and self._narrow_state and not self._trials.delta_steps(sizes).failure
        slow = "the recurrent kernel" if steps else "float32 matrix products"
        self._say(
            f"The gated delta state is {'bfloat16' if steps else 'float32'}. Steps run on {slow}, "
            f"and prompts on {'the chunked kernel' if chunks else slow}."
        )
        return delta.new_state(shape, device) if steps else super().new_delta_state(shape, dtype, device)

    @hal.supports("quantized")
    def quantized_bytes(self, layer: hal.Linear | hal.Experts) -> int | None:
        if not w8a8.fits(layer):
            return None
        try:
            self._trials.quantizers(layer)
        except hal.HalError as error:
            self._say(str(error))
            return None
        dtype = quantized.matrices(layer)[0][1].dtype
        scales = experts.SCALE_DTYPES[dtype] if isinstance(layer, hal.Experts) else torch.float32
        return quantized.packed_bytes(layer, {"int8": 8}, scales.itemsize)

    @hal.supports("quantized", "activation")
    def pack(self, layer: hal.Linear) -> hal.Linear:
        return w8a8.pack(layer, *self._quantizers(layer)) if layer.quantization else layer

    @hal.supports("quantized_experts", "expert_activation", "expert_bias")
    def pack_experts(self, layer: hal.Experts) -> hal.Experts:
        return experts.pack_int8(layer, self._quantizers(layer)) if layer.down_quantization else experts.pack(layer)

    @hal.supports("quantized", "activation")
    def linear(self, x: Tensor, layer: hal.Linear, residual: Tensor | None = None) -> Tensor:
        x = self.rms_norm(x, layer.norm) if layer.norm else x
        y = w8a8.product(x, layer) if isinstance(layer, w8a8.Linear) else functional.linear(x, layer.weight, layer.bias)
        y = self._activate(layer, y)
        return y if residual is None else y + residual

    def rms_norm(self, x: Tensor, norm: hal.Norm) -> Tensor:
        return torch_npu.npu_rms_norm(x, norm.weight, norm.eps)[0]

    @hal.supports("add_rms_norm")
    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: hal.Norm) -> tuple[Tensor, Tensor]:
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, norm.weight, norm.eps)
        return normed, total

    def swiglu(self, x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x)

    @hal.supports("delta_state")
    def gated_delta(
        self, qkv: Tensor, gates: Tensor, layer: hal.DeltaRule, state: Tensor, slots: Tensor, kept: Tensor | None
    ) -> Tensor:
        _, heads, key_size, value_size = state.shape
        # No verify pass is this wide, so the chunked kernel's rounding never decides what a rollback leaves.
        prompt = len(qkv) // len(slots) > 1 + MAX_DRAFT_TOKENS
        if (
            prompt
            and qkv.dtype == torch.bfloat16
            and not self._trials.delta_chunks((heads, key_size, value_size)).failure
        ):
            return delta.chunked(qkv, gates, layer, state, slots, kept)
        run = delta.stepped if state.dtype == torch.bfloat16 else delta.solved
        return run(qkv, gates, layer, state, slots, kept)

    @hal.supports("mamba2")
    def mamba2_scan(
        self,
        xbc: Tensor,
        gate: Tensor,
        steps: Tensor,
        layer: hal.Mamba2,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
    ) -> Tensor:
        return mamba2.scan(xbc, gate, steps, layer, state, slots, kept)

    @hal.supports("router_bias")
    def route(self, x: Tensor, router: hal.Router) -> tuple[Tensor, Tensor]:
        return experts.route(x, router) if experts.can_route(router) else super().route(x, router)

    @hal.supports("quantized_experts", "expert_activation", "expert_bias")
    def experts(
        self, x: Tensor, layer: hal.Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        return experts.experts(x, layer, chosen, shares, residual, partial(self._activate, layer))

    @hal.supports("greedy", "small_top_k")
    def sample(
        self,
        logits: Tensor,
        state: hal.SamplingState,
        slots: Tensor,
        pending: Tensor,
        vocabulary: Tensor | None = None,
        *,
        greedy: bool = False,
        small_top_k: bool = False,
    ) -> Tensor:
        if greedy:
            return super().sample(logits, state, slots, pending, vocabulary, greedy=True)
        if small_top_k:
            return sample_from_top(logits, state, slots, pending, vocabulary, self._noise)
        return sampling.sample(logits, state, slots, pending, vocabulary, filtered, self._noise)

    @hal.supports("candidates")
    def sampling_scores(
        self, logits: Tensor, state: hal.SamplingState, slots: Tensor, vocabulary: Tensor | None = None, ahead: int = 0
    ) -> Tensor:
        return sampling.sampling_scores(logits, state, slots, vocabulary, ahead, filtered, self._noise)

    def _quantizers(self, layer: hal.Linear | hal.Experts) -> tuple[w8a8.Quantizer, ...]:
        if self.quantized_bytes(layer) is None:
            raise hal.HalError("Ascend cannot pack these quantized weights. Expand them, as `quantized_bytes` says.")
        return self._trials.quantizers(layer)

    def _activate(self, layer: hal.Linear | hal.Experts, y: Tensor) -> Tensor:
        activation = layer.activation
        if layer.gated and activation in (None, _SILU):
            return self.swiglu(y)
        if activation is None:
            return y
        if layer.gated and (kernel := activations.fused(activation)):
            if not (failure := self._trials.activation(activation, y.shape[1], y.dtype).failure):
                return kernel(y)
            self._say(f"This CANN has no sound kernel for a gate of {activation.kind}, so torch's ops run. {failure}")
        return activation(y, layer.gated)
