"""The ops for which torch_npu has fused kernels. The reference `linear`, `sample` and `lookup` serve as they are."""

import torch
import torch_npu
from torch import Tensor

import hal
from hal.ops.latent import attention_by_lengths
from hal_ascend.attention import AttentionCall, causal_mask
from hal_ascend.graphs import Recorder
from hal_ascend.limits import BLOCK_SIZE, DTYPES, MAX_EXPERTS, check_heads


class AscendOps(hal.Ops):
    def __init__(self, device: torch.device, recorder: Recorder) -> None:
        self._mask = causal_mask(device)
        self._recorder = recorder

    def new_cache(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> hal.KVCache:
        if shape[1] != BLOCK_SIZE or dtype not in DTYPES:
            raise hal.HalError(
                f"Ascend's cache has blocks of {BLOCK_SIZE} tokens in a 16-bit type, not {shape[1]} in {dtype}. "
                "`Backend.settle` gives values that work."
            )
        return super().new_cache(shape, dtype, device)

    def pack_experts(self, layer: hal.Experts) -> hal.Experts:
        if not 2 <= len(layer.down) <= MAX_EXPERTS:
            raise hal.HalError(f"Ascend's grouped product takes 2 to {MAX_EXPERTS} experts, not {len(layer.down)}.")
        return hal.Experts(layer.gate_up.mT.contiguous(), layer.down.mT.contiguous())

    def rms_norm(self, x: Tensor, norm: hal.Norm) -> Tensor:
        return torch_npu.npu_rms_norm(x, norm.weight, norm.eps)[0]

    def swiglu(self, x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x)

    def rope_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: hal.KVCache,
        batch: hal.Batch,
        norms: tuple[hal.Norm, hal.Norm] | None = None,
    ) -> Tensor:
        _, _, kv_heads, size = cache.keys.shape
        heads = qkv.unflatten(1, (-1, size))
        parts = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        queries, keys, values = (part.contiguous() for part in parts)
        if norms:
            queries = torch_npu.npu_rms_norm(queries, norms[0].weight, norms[0].eps)[0]
            keys = torch_npu.npu_rms_norm(keys, norms[1].weight, norms[1].eps)[0]
        cos, sin = (torch.cat([half, half], -1)[None, :, None] for half in rotary.to(qkv.dtype).chunk(2, -1))
        # The kernel forbids repeated slots, which only the scratch block has, and skips negative ones.
        # `masked_fill` on int64 would run on the AI CPU.
        slots = torch.where(batch.cache_slots < BLOCK_SIZE, -1, batch.cache_slots)
        keys = _rotate(keys, cos, sin)
        torch_npu.npu_scatter_pa_kv_cache(keys, values, cache.keys, cache.values, slots, cache_mode="Norm")
        return _rotate(queries, cos, sin)

    def attention(
        self, queries: Tensor, cache: hal.KVCache, batch: hal.Batch, scale: float, window: int | None = None
    ) -> Tensor:
        check_heads(queries.shape[1], *cache.keys.shape[2:])
        call = AttentionCall(queries, cache, batch, self._mask, scale, window)
        recording = self._recorder.active
        return (recording.attention(call) if recording else call.run()).flatten(1)

    def latent_attention(
        self, absorbed: Tensor, turned: Tensor, cache: Tensor, batch: hal.Batch, scale: float
    ) -> Tensor:
        """The reference, between graph pieces: the fused kernel's manual settles neither prompts nor few heads."""
        return attention_by_lengths(absorbed, turned, cache, batch, scale, batch.host_lengths())

    def experts(
        self, x: Tensor, layer: hal.Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        grouped, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
            x,
            chosen,
            active_num=chosen.numel(),
            expert_num=len(layer.down),
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[0, len(layer.down)],
        )
        inner = torch_npu.npu_swiglu(_grouped_product(grouped, layer.gate_up, counts))
        # `npu_moe_token_unpermute` is documented for bfloat16 alone, and would round the shares.
        outputs = _grouped_product(inner, layer.down, counts).index_select(0, places)
        total = (outputs.view(*shares.shape, -1) * shares[..., None]).sum(1)
        return (total if residual is None else total + residual).to(x.dtype)


def _grouped_product(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Each run of `counts` rows times its own (inputs, outputs) weight."""
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1}
    return torch_npu.npu_grouped_matmul([x], [weights], group_list=counts, **options)[0]


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the leading channels of (tokens, heads, head size) by angles of shape (1, tokens, 1, channels)."""
    channels = cos.shape[-1]
    if not channels:
        return heads
    turned = torch_npu.npu_rotary_mul(heads[None, ..., :channels].contiguous(), cos, sin)[0]
    return turned if channels == heads.shape[-1] else torch.cat([turned, heads[..., channels:]], -1)
