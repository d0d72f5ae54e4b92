"""One call of the fused attention kernel, in a form that can be issued again with new lengths."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch_npu
from torch import Tensor

import hal
from hal_ascend.limits import BLOCK_SIZE

_CAUSAL, _BAND = 3, 4  # sparse modes; both put the diagonal at the bottom right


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
    window: int | None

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

    def issue(self, lengths: list[int], workspace: Tensor, outputs: list[Tensor]) -> None:
        """Launch the kernel and nothing else, as a task group requires."""
        torch_npu.npu_fused_infer_attention_score.out(
            **self._arguments, actual_seq_lengths_kv=lengths, workspace=workspace, out=outputs
        )

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        tokens, heads, _ = self.queries.shape
        width = self.batch.width
        # pre_tokens counts the keys before a query, while a window includes the query's own.
        band = {} if self.window is None else {"pre_tokens": self.window - 1, "next_tokens": 0}
        return {
            "query": self.queries,
            "key": self.cache.keys.flatten(2),
            "value": self.cache.values.flatten(2),
            "atten_mask": self.mask,
            "block_table": self.batch.block_table,
            "actual_seq_lengths": list(range(width, tokens + 1, width)),
            "num_heads": heads,
            "num_key_value_heads": self.cache.keys.shape[2],
            "scale": self.scale,
            "input_layout": "TND",
            "block_size": BLOCK_SIZE,
            "sparse_mode": _BAND if band else _CAUSAL,
            **band,
        }
