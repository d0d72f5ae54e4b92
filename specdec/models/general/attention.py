"""Our side of transformers' attention interface: the paged cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from specdec.models.general.survey import AttentionCall
from specdec.models.layers.paged import PagedCache
from specdec.models.layers.rotary import Rotation
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch, Segment

NAME = "specdec"  # with no mask registered under it, transformers makes none

_pass: ContextVar[tuple[Iterator["PagedAttention"], Rotation, ForwardBatch]] = ContextVar("pass")


class PagedAttention(PagedCache):
    """Serves one of a pass's calls. The model has turned its queries and keys, so the ops turn no channel."""

    def __init__(self, weights: Weights, prefix: str, call: AttentionCall) -> None:
        self._call, self._size = call, max(call.key_size, call.value_size)
        self._plan_cache(weights, prefix, (call.heads, call.kv_heads, self._size), call.window)
        for feature in ("sinks", "softcap"):
            if getattr(call, feature):
                weights.context.features.require(feature)
        self.activations = 16 * call.heads * self._size  # the model's own code makes many copies, some in float32

    def __call__(self, heads: Sequence[Tensor], sinks: Tensor | None, rotary: Rotation, batch: ForwardBatch) -> Tensor:
        """Queries, keys and values, each (tokens, heads, 1, size) -> (tokens, 1, heads, value size)."""
        call, context = self._call, self._context
        options: dict[str, Any] = {"softcap": call.softcap} if call.softcap else {}
        if sinks is not None:
            options["sinks"] = sinks.flatten().to(context.wide)

        def read(segment: Segment, queries: Tensor) -> Tensor:
            own = options if segment.tree is None else options | {"tree": segment.tree}
            return context.ops.attention(queries, self.cache, segment.paged[self.group], call.scale, call.window, **own)

        qkv = torch.cat([self._padded(each).flatten(1).to(context.dtype) for each in heads], 1)
        attended = batch.each(read, self._store(qkv, rotary, batch))
        return attended.view(len(qkv), 1, call.heads, -1)[..., : call.value_size].contiguous().to(heads[2].dtype)

    def _padded(self, x: Tensor) -> Tensor:
        return functional.pad(x, (0, missing)) if (missing := self._size - x.shape[-1]) else x


@contextmanager
def attending(layers: Sequence[PagedAttention], rotary: Rotation, batch: ForwardBatch) -> Iterator[None]:
    """Meanwhile, each call of the interface goes to the next of `layers`."""
    token = _pass.set((iter(layers), rotary, batch))
    try:
        yield
    finally:
        _pass.reset(token)


def _attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, s_aux: Tensor | None = None, **__: Any
) -> tuple[Tensor, None]:
    layers, rotary, batch = _pass.get()
    return next(layers)((queries, keys, values), s_aux, rotary, batch), None


transformers.AttentionInterface.register(NAME, _attend)
