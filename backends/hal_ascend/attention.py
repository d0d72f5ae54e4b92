"""One call of the fused attention kernel, in a form that can be issued again with new lengths."""

from collections.abc import Callable, Sequence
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
# Only the kernel's second version takes sinks, and it has other names for these arguments.
_V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
}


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
    sinks: Tensor | None = None  # (heads,), in the queries' dtype
    log_sums: bool = False  # whether the second output is the log of each softmax's sum: float32 (tokens, heads, 1)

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

    def run(self) -> Sequence[Tensor]:
        return self._kernel(**self._keywords(self.lengths()))

    def new_workspace(self, lengths: list[int]) -> Tensor:
        """Scratch memory that is enough for this call at any lengths."""
        if self.sinks is None:
            return torch_npu._npu_fused_infer_attention_score_get_max_workspace(**self._keywords(lengths))
        return torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace(**self._keywords(lengths))

    def new_outputs(self) -> list[Tensor]:
        """The result, and the log-sums or a placeholder for them."""
        (tokens, heads, size), new = self.queries.shape, self.queries.new_empty
        shape = (heads, tokens, size) if self.turned else (tokens, heads, size)
        return [new(shape), new((tokens, heads, 1), dtype=torch.float32) if self.log_sums else new(1)]

    def issue(self, lengths: list[int], workspace: Tensor, outputs: list[Tensor]) -> None:
        """Launch the kernel and nothing else, as a task group requires."""
        self._kernel.out(**self._keywords(lengths), workspace=workspace, out=outputs)

    def by_address(self) -> "AttentionCall":
        """The same call, without a hold on the queries' memory."""
        turned = self.turned and (address_of(self.turned[0]), self.turned[1])
        return replace(self, queries=address_of(self.queries), turned=turned)

    @property
    def _kernel(self) -> Any:
        if self.sinks is None:
            return torch_npu.npu_fused_infer_attention_score
        return torch_npu.npu_fused_infer_attention_score_v2

    def _keywords(self, lengths: list[int]) -> dict[str, Any]:
        keywords = {**self._arguments, "actual_seq_lengths_kv": lengths}
        if self.sinks is None:
            return keywords
        return {_V2_NAMES.get(name, name): value for name, value in keywords.items()} | {"learnable_sink": self.sinks}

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
            **({"softmax_lse_flag": True} if self.log_sums else {}),
        }

    def _masking(self) -> dict[str, Any]:
        if self.window is not None:
            others = self.window - 1  # a window includes the query's own key, and the kernel's counts do not
            band = {"pre_tokens": others, "next_tokens": others if self.bidirectional else 0}
            return {"sparse_mode": _BAND, "atten_mask": self.mask, **band}
        # In the mode for whole sequences, any mask that is given would be applied.
        return {"sparse_mode": _WHOLE} if self.bidirectional else {"sparse_mode": _CAUSAL, "atten_mask": self.mask}


Launch = Callable[[AttentionCall], Sequence[Tensor]]  # runs or records a call, and gives its outputs
SinkForm = Callable[[Launch, AttentionCall, Tensor], Tensor]


def _sinks_in_kernel(launch: Launch, call: AttentionCall, sinks: Tensor) -> Tensor:
    return launch(replace(call, sinks=sinks.to(call.queries.dtype)))[0]


def _sinks_afterwards(launch: Launch, call: AttentionCall, sinks: Tensor) -> Tensor:
    """A sink only adds to the softmax's sum, so it scales the output by sum / (sum + exp(sink))."""
    output, log_sums = launch(replace(call, log_sums=True))
    return output.mul_((log_sums - sinks[:, None]).sigmoid())


# From the fewest launches to the most. The manual allows the first only in bfloat16, for head sizes up to 128.
SINK_FORMS: tuple[SinkForm, ...] = (_sinks_in_kernel, _sinks_afterwards)


def address_of(x: Tensor) -> Tensor:
    """A tensor over `x`'s memory that does not keep it allocated."""
    return torch_npu._C._weak_ref_tensor(x)
