"""Grouped-query attention over the paged cache, and the Llama-shaped layer built on it."""

from collections import Counter

from torch import Tensor

import hal
from specdec.models.architecture import Architecture
from specdec.models.caches import CacheSpec
from specdec.models.layers.layer import Layer, Mixer, Mlp
from specdec.models.layers.rotary import Rotation
from specdec.models.reads import Reads
from specdec.models.sharding import Share
from specdec.models.weights import Weights, joined
from specdec.state.batch import ForwardBatch, Segment


class Attention(Mixer):
    cache: hal.KVCache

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
        channels = 2 * len(keys) * size
        self.cache_spec = CacheSpec(
            token_bytes=channels * weights.context.dtype.itemsize,
            window=window,
            attention_op="attention",
            attention_shape=(len(queries), len(keys), size),
        )
        products = (sum(map(len, heads.values())) * inputs + len(queries) * arch.hidden) * size
        self.reads = Reads(products, Counter({window: channels}))
        self.activations = 5 * len(queries) * size + 2 * channels + (bare_inputs or 0)

    def allocate_pages(self, blocks: int, block_size: int) -> None:
        context, arch = self._context, self._arch
        self.cache = context.ops.new_cache(
            (blocks, block_size, self._kv_heads, arch.head_size), context.dtype, context.device
        )
        self.pages = self.cache.keys, self.cache.values

    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        attended = self._attend(x, rotary, batch)
        return self._context.group.summed(self._context.ops.linear, attended, self._output, onto=residual)

    def write_cache(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> Tensor:
        """Write the keys and values of `x`, and return its queries."""
        ops = self._context.ops

        def write(segment: Segment, qkv: Tensor, cos_sin: Tensor) -> Tensor:
            paged = segment.paged[self.group]
            return ops.rope_cache(qkv, cos_sin, self.cache, paged, self._norms, **rotary.keywords(paged))

        return batch.writer.each(write, ops.linear(x, self._qkv), rotary.cos_sin)

    def _take_qkv(self, weights: Weights, parts: dict[str, Share], inputs: int, norm: hal.Norm | None) -> hal.Linear:
        return weights.linear(parts, inputs, bias=self._arch.qkv_bias, norm=norm)

    def _attend(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> Tensor:
        """All keys are written first, so a request can share a prefix that another reads in the same pass."""
        return batch.each(self._read, self.write_cache(x, rotary, batch))

    def _read(self, segment: Segment, queries: Tensor) -> Tensor:
        paged, scale = segment.paged[self.group], self._arch.head_size**-0.5
        return self._context.ops.attention(queries, self.cache, paged, scale, self._window)


class GatedAttention(Attention):
    """On disk, each head's query rows are followed by those of a sigmoid gate on its output."""

    def __init__(self, weights: Weights, prefix: str, arch: Architecture, window: int | None) -> None:
        super().__init__(weights, prefix, arch, window)
        self.reads += Reads(arch.heads * arch.head_size * arch.hidden)

    def _take_qkv(self, weights: Weights, parts: dict[str, Share], inputs: int, norm: hal.Norm | None) -> hal.Linear:
        qkv, gate = self._take_apart(weights, parts, "weight", inputs)
        qkv_bias, gate_bias = self._take_apart(weights, parts, "bias") if self._arch.qkv_bias else (None, None)
        self._gate = self._context.ops.pack(hal.Linear(gate, gate_bias, norm))
        return self._context.ops.pack(hal.Linear(qkv, qkv_bias, norm))

    def _take_apart(self, weights: Weights, parts: dict[str, Share], kind: str, *inputs: int) -> tuple[Tensor, Tensor]:
        (query, rows), *others = parts.items()
        both = weights.take(f"{query}.{kind}", rows * 2, *inputs).unflatten(0, (-1, 2, self._arch.head_size))
        queries, gate = (half.flatten(0, 1).clone() for half in both.unbind(1))
        return joined([queries, *(weights.take(f"{name}.{kind}", count, *inputs) for name, count in others)]), gate

    def _attend(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> Tensor:
        attended = super()._attend(x, rotary, batch)
        return attended * self._context.ops.linear(x, self._gate).sigmoid()


def dense_layer(
    weights: Weights, prefix: str, arch: Architecture, window: int | None, bare_inputs: int | None = None
) -> Layer:
    mixer = Attention(weights, prefix, arch, window, bare_inputs)
    norm = weights.norm(f"{prefix}.post_attention_layernorm", arch.hidden, arch.eps)
    return Layer(mixer, Mlp(weights, f"{prefix}.mlp", arch.hidden, arch.intermediate, norm, arch.mlp_bias))
