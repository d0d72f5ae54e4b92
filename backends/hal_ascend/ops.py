"""Which kernel serves each op. Where there is no override, the reference serves as it is."""

import logging

import torch
import torch_npu
from torch import Tensor

import hal
from hal.ops import quantized, sampling
from hal.ops.latent import attention_by_lengths
from hal.ops.types import LatentCache
from hal_ascend import delta, experts, rope, w8a8
from hal_ascend.attention import AttentionCall, causal_mask, window_alone
from hal_ascend.filters import filtered
from hal_ascend.graphs import Recorder
from hal_ascend.limits import BLOCK_SIZE, DTYPES, MAX_DRAFT_TOKENS, check_heads
from hal_ascend.noise import choose_noise
from hal_ascend.sampling import sample_from_top
from hal_ascend.trials import Shape, Trials

log = logging.getLogger("hal.ascend")


class AscendOps(hal.Ops):
    def __init__(self, device: torch.device, recorder: Recorder, narrow_state: bool) -> None:
        """`narrow_state` allows a gated delta state in bfloat16."""
        self._noise, self._mask = choose_noise(device), causal_mask(device)
        self._recorder, self._narrow_state = recorder, narrow_state
        self._said: set[str] = set()
        self._trials = Trials(self._mask)

    def check_attention(self, shape: Shape, dtype: torch.dtype) -> int:
        """The bytes of workspace that `attention` needs at these heads, KV heads and head size, if it can run."""
        check_heads(*shape[:2])
        failure, workspace_bytes = self._trials.attention(shape, dtype)
        if failure:
            raise hal.HalError(
                f"This CANN's attention kernel cannot run a head size of {shape[2]}. Every version takes 64, 128 and "
                f"192, and newer ones any size up to 256. Update CANN, or use another model or backend. {failure}"
            )
        return workspace_bytes

    def check_latent_attention(self, shape: Shape, dtype: torch.dtype) -> int | None:
        """The same for `latent_attention`, or None if it has to run between graph pieces."""
        failure, workspace_bytes = self._trials.latent_attention(shape, dtype)
        if failure:
            self._say(
                f"This CANN's attention kernel does not take {shape[0]} latent heads of size {shape[1]} + {shape[2]}, "
                f"so the reference op runs between graph pieces. {failure}"
            )
        return None if failure else workspace_bytes

    def new_cache(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> hal.KVCache:
        _check_pages(shape[1], dtype)
        return super().new_cache(shape, dtype, device)

    @hal.supports("split_latent_cache")
    def new_latent_cache(
        self, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device, *, split: int | None = None
    ) -> LatentCache:
        if split is not None:
            _check_pages(shape[1], dtype)
        return super().new_latent_cache(shape, dtype, device, split=split)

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

    @hal.supports("quantized")
    def pack(self, layer: hal.Linear) -> hal.Linear:
        return w8a8.pack(layer, *self._quantizers(layer)) if layer.quantization else layer

    @hal.supports("quantized_experts")
    def pack_experts(self, layer: hal.Experts) -> hal.Experts:
        return experts.pack_int8(layer, self._quantizers(layer)) if layer.down_quantization else experts.pack(layer)

    @hal.supports("quantized")
    def linear(self, x: Tensor, layer: hal.Linear, residual: Tensor | None = None) -> Tensor:
        if not isinstance(layer, w8a8.Linear):
            return super().linear(x, layer, residual)
        y = w8a8.product(self.rms_norm(x, layer.norm) if layer.norm else x, layer)
        y = self.swiglu(y) if layer.gated else y
        return y if residual is None else y + residual

    def rms_norm(self, x: Tensor, norm: hal.Norm) -> Tensor:
        return torch_npu.npu_rms_norm(x, norm.weight, norm.eps)[0]

    @hal.supports("add_rms_norm")
    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: hal.Norm) -> tuple[Tensor, Tensor]:
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, norm.weight, norm.eps)
        return normed, total

    def swiglu(self, x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x)

    @hal.supports("prepared_rope")
    def prepare_rope(self, rotary: Tensor, batch: hal.Batch, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return tuple(rope.prepare(rotary, batch, dtype))

    @hal.supports("prepared_rope")
    def rope_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: hal.KVCache,
        batch: hal.Batch,
        norms: tuple[hal.Norm, hal.Norm] | None = None,
        *,
        prepared: tuple[Tensor, ...] = (),
    ) -> Tensor:
        return rope.rope_cache(qkv, cache, norms, rope.Prepared(*prepared or rope.prepare(rotary, batch, qkv.dtype)))

    @hal.supports("bidirectional")
    def attention(
        self,
        queries: Tensor,
        cache: hal.KVCache,
        batch: hal.Batch,
        scale: float,
        window: int | None = None,
        *,
        bidirectional: bool = False,
    ) -> Tensor:
        shape = queries.shape[1], cache.keys.shape[2], queries.shape[2]
        self.check_attention(shape, queries.dtype)
        bidirectional = bidirectional and batch.width > 1
        if bidirectional and (failure := self._trials.block_attention(shape, queries.dtype, bool(window)).failure):
            if window is None:
                raise hal.HalError(
                    "This CANN's attention kernel cannot run the bidirectional attention of a block drafter. "
                    f"Update CANN, or use another drafter. {failure}"
                )
            self._say(f"This CANN's attention kernel has no bidirectional window, so the reference op runs. {failure}")
            return super().attention(queries, cache, window_alone(batch, window), scale, window, bidirectional=True)
        return self._attend(AttentionCall(queries, cache, batch, self._mask, scale, window, bidirectional)).flatten(1)

    @hal.supports("prepared_rope", "split_latent_cache")
    def latent_cache(
        self,
        queries: Tensor,
        rows: Tensor,
        rotary: Tensor,
        norm: hal.Norm,
        cache: LatentCache,
        batch: hal.Batch,
        *,
        prepared: tuple[Tensor, ...] = (),
    ) -> Tensor:
        if isinstance(cache, Tensor):
            return super().latent_cache(queries, rows, rotary, norm, cache, batch)
        shared = rope.Prepared(*prepared or rope.prepare(rotary, batch, rows.dtype))
        return rope.latent_cache(queries, rows, norm, cache, shared)

    @hal.supports("split_latent_cache")
    def latent_attention(
        self, absorbed: Tensor, turned: Tensor, cache: LatentCache, batch: hal.Batch, scale: float
    ) -> Tensor:
        shape = len(absorbed), absorbed.shape[2], turned.shape[2]
        if isinstance(cache, Tensor) or self._trials.latent_attention(shape, absorbed.dtype, batch.width).failure:
            return _unfused_latent_attention(absorbed, turned, cache, batch, scale)
        return self._attend(AttentionCall.latent(absorbed, turned, cache, batch, self._mask, scale))[: len(absorbed)]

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

    def route(self, x: Tensor, router: hal.Router) -> tuple[Tensor, Tensor]:
        return experts.route(x, router) if experts.can_route(router) else super().route(x, router)

    @hal.supports("quantized_experts")
    def experts(
        self, x: Tensor, layer: hal.Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        return experts.experts(x, layer, chosen, shares, residual)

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

    def _attend(self, call: AttentionCall) -> Tensor:
        recording = self._recorder.active
        return recording.attention(call) if recording else call.run()

    def _quantizers(self, layer: hal.Linear | hal.Experts) -> tuple[w8a8.Quantizer, ...]:
        if self.quantized_bytes(layer) is None:
            raise hal.HalError("Ascend cannot pack these quantized weights. Expand them, as `quantized_bytes` says.")
        return self._trials.quantizers(layer)

    def _say(self, news: str) -> None:
        """Once, not for each layer."""
        if news not in self._said:
            self._said.add(news)
            log.info("%s", news)


@hal.eager
def _unfused_latent_attention(
    absorbed: Tensor, turned: Tensor, cache: LatentCache, batch: hal.Batch, scale: float
) -> Tensor:
    return attention_by_lengths(absorbed, turned, cache, batch, scale, batch.host_lengths())


def _check_pages(block_size: int, dtype: torch.dtype) -> None:
    if block_size != BLOCK_SIZE or dtype not in DTYPES:
        raise hal.HalError(
            f"Ascend's cache has blocks of {BLOCK_SIZE} tokens in a 16-bit type, not {block_size} in {dtype}. "
            "`Backend.settle` gives values that work."
        )
