"""One call of the fused attention kernel, in a form that can be issued again with new lengths."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

import hal
from hal_ascend.limits import BLOCK_SIZE

_WHOLE, _CAUSAL, _BAND = 0, 3, 4  # sparse modes; the diagonal is at the bottom right


def causal_mask(device: torch.device) -> Tensor:
    """The one mask that the kernel takes for causal attention, whatever the lengths. 1 hides a key."""
    return torch.ones(2048, 2048, dtype=torch.int8).triu_(1).to(device)


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """Everything but the KV lengths, which the kernel takes as a host list and so a graph would freeze."""

    queries: Tensor  # (tokens, heads, head size)
    cache: hal.KVCache
    batch: hal.Batch
    mask: Tensor
    scale: float
    window: int | None = None
    bidirectional: bool = False
    # Latent attention's turned channels, of the queries and of the cached keys. Its output has heads first.
    turned: tuple[Tensor, Tensor] | None = None

    @classmethod
    def latent(
        cls,
        absorbed: Tensor,
        turned: Tensor,
        cache: tuple[Tensor, Tensor],
        batch: hal.Batch,
        mask: Tensor,
        scale: float,
    ) -> "AttentionCall":
        """From the arguments of `latent_attention`. The kernel's heads are a power of two, so zeros are added."""
        spare = (1 << (len(absorbed) - 1).bit_length()) - len(absorbed)
        absorbed, turned = (
            (functional.pad(x, (0, 0, 0, 0, 0, spare)) if spare else x).transpose(0, 1).contiguous()
            for x in (absorbed, turned)
        )
        latents = cache[0][:, :, None]
        return cls(absorbed, hal.KVCache(latents, latents), batch, mask, scale, turned=(turned, cache[1]))

    def lengths(self) -> list[int]:
        """The batch's lengths as they now stand, refused here if the kernel would refuse or misread them."""
        lengths, width, blocks = self.batch.host_lengths(), self.batch.width, self.cache.keys.shape[0]
        requests, columns = self.batch.block_table.shape
        if len(lengths) != requests or min(lengths) < width or max(lengths) > columns * BLOCK_SIZE:
            raise hal.HalError(
                f"Attention needs {requests} host lengths from {width} to {columns * BLOCK_SIZE}, not {lengths}. "
                "Rewrite the batch's mirror, padding included, before each pass."
            )
        if (named := sum(-(-length // BLOCK_SIZE) for length in lengths)) > blocks:
            raise hal.HalError(
                f"This batch's lengths add up to {named} blocks, and Ascend's attention kernel takes no more than "
                f"the cache's {blocks}, even if they are shared or scratch. Make the cache larger."
            )
        return lengths

    def run(self) -> Tensor:
        return torch_npu.npu_fused_infer_attention_score(**self._arguments, actual_seq_lengths_kv=self.lengths())[0]

    def new_workspace(self, lengths: list[int]) -> Tensor:
        """Scratch memory that is enough for this call at any lengths."""
        return torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            **self._arguments, actual_seq_lengths_kv=lengths
        )

    def new_outputs(self) -> list[Tensor]:
        """The result, and a placeholder for the softmax's log-sum."""
        tokens, heads, size = self.queries.shape
        shape = (heads, tokens, size) if self.turned else (tokens, heads, size)
        return [self.queries.new_empty(shape), self.queries.new_empty(1)]

    def issue(self, lengths: list[int], workspace: Tensor, outputs: list[Tensor]) -> None:
        """Launch the kernel and nothing else, as a task group requires."""
        torch_npu.npu_fused_infer_attention_score.out(
            **self._arguments, actual_seq_lengths_kv=lengths, workspace=workspace, out=outputs
        )

    def by_address(self) -> "AttentionCall":
        """The same call, without a hold on the queries' memory."""
        turned = self.turned and (address_of(self.turned[0]), self.turned[1])
        return replace(self, queries=address_of(self.queries), turned=turned)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        tokens, heads, _ = self.queries.shape
        width = self.batch.width
        rope = {"query_rope": self.turned[0], "key_rope": self.turned[1]} if self.turned else {}
        return {
            "query": self.queries,
            "key": self.cache.keys.flatten(2),
            "value": self.cache.values.flatten(2),
            "block_table": self.batch.block_table,
            "actual_seq_lengths": list(range(width, tokens + 1, width)),
            "num_heads": heads,
            "num_key_value_heads": self.cache.keys.shape[2],
            "scale": self.scale,
            "input_layout": "TND_NTD" if rope else "TND",
            "block_size": BLOCK_SIZE,
            **self._masking(),
            **rope,
        }

    def _masking(self) -> dict[str, Any]:
        if self.window is not None:
            others = self.window - 1  # a window includes the query's own key, and the kernel's counts do not
            band = {"pre_tokens": others, "next_tokens": others if self.bidirectional else 0}
            return {"sparse_mode": _BAND, "atten_mask": self.mask, **band}
        # In the mode for whole sequences, any mask that is given would be applied.
        return {"sparse_mode": _WHOLE} if self.bidirectional else {"sparse_mode": _CAUSAL, "atten_mask": self.mask}


def window_alone(batch: hal.Batch, window: int) -> hal.Batch:
    """`batch` with only the blocks that its windows reach, so that the reference op need not read whole tables."""
    table, reach = batch.block_table, window + batch.width - 1
    first = (batch.lengths - reach).clamp(min=0) // BLOCK_SIZE
    columns = first[:, None] + torch.arange(min(table.shape[1], -(-reach // BLOCK_SIZE) + 1), device=table.device)
    table = table.gather(1, columns.clamp(max=table.shape[1] - 1))
    return hal.Batch(batch.width, table, batch.lengths - first * BLOCK_SIZE, batch.cache_slots)


def address_of(x: Tensor) -> Tensor:
    """A tensor over `x`'s memory that does not keep it allocated."""
    return torch_npu._C._weak_ref_tensor(x)
