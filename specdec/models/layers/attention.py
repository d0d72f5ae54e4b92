"""Grouped-query attention over the paged cache, and the Llama-shaped layer built on it."""

from typing import Any

from torch import Tensor

import hal
from specdec.models.architecture import Architecture
from specdec.models.layers.layer import Layer, Mixer, Mlp
from specdec.models.layers.paged import PagedCache
from specdec.models.layers.rotary import Rotation
from specdec.models.matrices.packing import Projection
from specdec.models.sharding import Share
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch, Segment


class Attention(Mixer, PagedCache):
    def __init__(
        self, weights: Weights, prefix: str, arch: Architecture, window: int | None, bare_inputs: int | None = None
    ) -> None:
        """`prefix` is the layer's. With `bare_inputs`, there is no input norm, and it takes that many channels."""
        self._arch, self._window, self._context = arch, window, weights.context
        inputs, size, own = bare_inputs or arch.hidden, arch.head_size, f"{prefix}.self_attn"
        queries, keys = weights.context.group.heads(arch.heads), weights.context.group.kv_heads(arch.kv_heads)
        heads = {"q": queries, "k": keys, "v": keys}
        self._qkv = self._take_qkv(
            weights,
            {f"{own}.{part}_proj": count * size for part, count in heads.items()},
            inputs,
            None if bare_inputs else self._take_norm(weights, prefix, arch),
        )
        self._norms = (
            (weights.norm(f"{own}.q_norm", size, arch.eps), weights.norm(f"{own}.k_norm", size, arch.eps))
            if arch.qk_norm
            else None
        )
        self._output = weights.linear({f"{own}.o_proj": arch.hidden}, queries * size, bias=arch.output_bias)
        self._kv_heads = len(keys)
        self._plan_cache(weights, own, (len(queries), len(keys), size), window)
        self.reads = self._qkv.reads + self._output.reads + self.cache_reads
        self.activations = (5 * len(queries) + 4 * len(keys)) * size + (bare_inputs or 0)

    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        attended = self._attend(x, rotary, batch)
        return self._context.group.summed(self._output, attended, onto=residual)

    def write_cache(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> Tensor:
        """Write the keys and values of `x`, and return its queries."""
        return self._store(self._project(x), rotary, batch, self._norms)

    def _project(self, x: Tensor) -> Tensor:
        """(tokens, [queries ; keys ; values]), before the heads' norms and rotation."""
        return self._qkv(x)

    def _take_qkv(self, weights: Weights, parts: dict[str, Share], inputs: int, norm: hal.Norm | None) -> Projection:
        return weights.linear(parts, inputs, bias=self._arch.qkv_bias, norm=norm)

    def _attend(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> Tensor:
        """All keys are written first, so a request can share a prefix that another reads in the same pass."""
        return batch.each(self._read, self.write_cache(x, rotary, batch))

    def _read(self, segment: Segment, queries: Tensor) -> Tensor:
        paged, scale = segment.paged[self.group], self._arch.attention_scale or self._arch.head_size**-0.5
        return self._context.ops.attention(queries, self.cache, paged, scale, self._window, **self._mask(segment))

    def _mask(self, segment: Segment) -> dict[str, Any]:
        """The keywords for attention that is not plainly causal. An older backend knows none of them."""
        return {} if segment.tree is None else {"tree": segment.tree}


class SinkAttention(Attention):
    """Each head has a learnt score that takes a share of its softmax, and stands for no token."""

    def __init__(self, weights: Weights, prefix: str, arch: Architecture, window: int | None) -> None:
        super().__init__(weights, prefix, arch, window)
        context = weights.context
        context.features.require("sinks")
        self._sinks = weights.take(f"{prefix}.self_attn.sinks", context.group.heads(arch.heads), dtype=context.wide)

    def _mask(self, segment: Segment) -> dict[str, Any]:
        return super()._mask(segment) | {"sinks": self._sinks}


class GatedAttention(Attention):
    """On disk, each head's query rows are followed by those of a sigmoid gate on its output."""

    def __init__(self, weights: Weights, prefix: str, arch: Architecture, window: int | None) -> None:
        super().__init__(weights, prefix, arch, window)
        self.reads += self._gate.reads

    def _take_qkv(self, weights: Weights, parts: dict[str, Share], inputs: int, norm: hal.Norm | None) -> Projection:
        (query, rows), size = next(iter(parts.items())), self._arch.head_size
        firsts = [2 * row for run in rows.runs for row in run[::size]]
        queries, gates = (
            Share(2 * rows.whole, tuple(range(first + at, first + at + size) for first in firsts)) for at in (0, size)
        )
        self._gate = super()._take_qkv(weights, {query: gates}, inputs, norm)
        return super()._take_qkv(weights, parts | {query: queries}, inputs, norm)

    def _attend(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> Tensor:
        attended = super()._attend(x, rotary, batch)
        return attended * self._gate(x).sigmoid()


def dense_layer(
    weights: Weights, prefix: str, arch: Architecture, window: int | None, bare_inputs: int | None = None
) -> Layer:
    mixer = Attention(weights, prefix, arch, window, bare_inputs)
    norm = weights.norm(f"{prefix}.post_attention_layernorm", arch.hidden, arch.eps)
    return Layer(mixer, Mlp(weights, f"{prefix}.mlp", arch.hidden, arch.intermediate, norm, arch.mlp_bias))
