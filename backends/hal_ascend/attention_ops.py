"""Which kernel serves each op on the paged caches."""

# An op takes only the arguments of the features that it declares.
# mypy: disable-error-code="override"

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hal
from hal.ops.latent import attention_by_lengths
from hal.ops.types import LatentCache
from hal_ascend import rope, unfused
from hal_ascend.attention import AttentionCall, causal_mask
from hal_ascend.graphs import Recorder
from hal_ascend.limits import BLOCK_SIZE, DTYPES, check_heads
from hal_ascend.trials import Shape, Trials

log = logging.getLogger("hal.ascend")


class AttentionOps(hal.Ops):
    def __init__(self, device: torch.device, recorder: Recorder) -> None:
        self._mask, self._recorder = causal_mask(device), recorder
        self._trials = Trials(self._mask)
        self._said: set[str] = set()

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

    def check_softmax(self, shape: Shape, workload: hal.Workload) -> int:
        """The same for `attention` with the workload's sinks and soft cap."""
        if "softcap" in workload.features:
            self._say(
                "Ascend's attention kernel has no soft cap, so the reference op runs. In a graph it reads "
                "max_model_len keys for each request: lower that, or use graph mode 'piecewise'."
            )
        sinks = self._trials.sinks(shape, workload.dtype)[1] if "sinks" in workload.features else 0
        return max(sinks, unfused.working_bytes(shape, workload) if "softcap" in workload.features else 0)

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

    @hal.supports("bidirectional", "sinks", "softcap")
    def attention(
        self,
        queries: Tensor,
        cache: hal.KVCache,
        batch: hal.Batch,
        scale: float,
        window: int | None = None,
        *,
        bidirectional: bool = False,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        shape = queries.shape[1], cache.keys.shape[2], queries.shape[2]
        self.check_attention(shape, queries.dtype)
        bidirectional = bidirectional and batch.width > 1
        if softcap is not None or (bidirectional and not self._has_block_attention(shape, queries.dtype, window)):
            options: dict[str, Any] = {"bidirectional": bidirectional, "sinks": sinks, "softcap": softcap}
            reference = partial(super().attention, scale=scale, window=window, **options)
            return unfused.attention(reference, queries, cache, batch, window, self._recorder.active is not None)
        call = AttentionCall(queries, cache, batch, self._mask, scale, window, bidirectional)
        if sinks is None:
            return self._attend(call)[0].flatten(1)
        with_sinks, _ = self._trials.sinks(shape, queries.dtype)
        return with_sinks(self._attend, call, sinks).flatten(1)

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
        call = AttentionCall.latent(absorbed, turned, cache, batch, self._mask, scale)
        return self._attend(call)[0][: len(absorbed)]

    def _has_block_attention(self, shape: Shape, dtype: torch.dtype, window: int | None) -> bool:
        failure = self._trials.block_attention(shape, dtype, bool(window)).failure
        if failure and window is None:
            raise hal.HalError(
                "This CANN's attention kernel cannot run the bidirectional attention of a block drafter. "
                f"Update CANN, or use another drafter. {failure}"
            )
        if failure:
            self._say(f"This CANN's attention kernel has no bidirectional window, so the reference op runs. {failure}")
        return not failure

    def _attend(self, call: AttentionCall) -> Sequence[Tensor]:
        recording = self._recorder.active
        return recording.attention(call) if recording else call.run()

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
