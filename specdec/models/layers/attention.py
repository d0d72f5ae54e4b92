"""Grouped-query attention over the paged cache, and the Llama-shaped layer built on it."""

from collections import Counter

from torch import Tensor

import hal
from specdec.models.architecture import Architecture
from specdec.models.layers.layer import Layer, Mixer, Mlp
from specdec.models.reads import Reads
from specdec.models.sharding import Share
from specdec.models.weights import Weights, joined
from specdec.state.batch import Span


class Attention(Mixer):
    attention_op = "attention"
    cache: hal.KVCache

    def __init__(
        self, weights: Weights, prefix: str, shape: Architecture, window: int | None, bare_inputs: int | None = None
    ) -> None:
        """`prefix` is the layer's. With `bare_inputs`, there is no input norm, and it takes that many channels."""
        self._shape, self._window, self._site = shape, window, weights.site
        inputs, size, own = bare_inputs or shape.hidden, shape.head_size, f"{prefix}.self_attn"
        queries, keys = weights.site.group.heads(shape.heads), weights.site.group.kv_heads(shape.kv_heads)
        heads = {"q": queries, "k": keys, "v": keys}
        self._qkv = self._take_qkv(
            weights,
            {f"{own}.{part}_proj": count * size for part, count in heads.items()},
            inputs,
            None if bare_inputs else weights.norm(f"{prefix}.input_layernorm", inputs, shape.eps),
        )
        self._norms = (
            (weights.norm(f"{own}.q_norm", size, shape.eps), weights.norm(f"{own}.k_norm", size, shape.eps))
            if shape.qk_norm
            else None
        )
        self._output = weights.linear({f"{own}.o_proj": shape.hidden}, queries * size, bias=shape.output_bias)
        self._kv_heads = len(keys)
        self.attention_shape = len(queries), len(keys), size
        self.cache_channels = 2 * len(keys) * size
        products = (sum(map(len, heads.values())) * inputs + len(queries) * shape.hidden) * size
        self.reads = Reads(products, Counter({window: self.cache_channels}))

    def allocate(self, blocks: int, block_size: int, slots: int) -> None:
        site, shape = self._site, self._shape
        self.cache = site.ops.new_cache((blocks, block_size, self._kv_heads, shape.head_size), site.dtype, site.device)

    def __call__(self, x: Tensor, rotary: Tensor, span: Span, residual: Tensor) -> Tensor:
        attended = self._attend(x, rotary, span)
        return self._site.group.summed(self._site.ops.linear, attended, self._output, onto=residual)

    def remember(self, x: Tensor, rotary: Tensor, span: Span) -> Tensor:
        """Write the keys and values of `x`, and return its queries."""
        ops = self._site.ops
        return ops.rope_cache(ops.linear(x, self._qkv), rotary, self.cache, span.batch, self._norms)

    def _take_qkv(self, weights: Weights, parts: dict[str, Share], inputs: int, norm: hal.Norm | None) -> hal.Linear:
        return weights.linear(parts, inputs, bias=self._shape.qkv_bias, norm=norm)

    def _attend(self, x: Tensor, rotary: Tensor, span: Span) -> Tensor:
        queries = self.remember(x, rotary, span)
        return self._site.ops.attention(queries, self.cache, span.batch, self._shape.head_size**-0.5, self._window)


class GatedAttention(Attention):
    """On disk, each head's query rows are followed by those of a sigmoid gate on its output."""

    def __init__(self, weights: Weights, prefix: str, shape: Architecture, window: int | None) -> None:
        super().__init__(weights, prefix, shape, window)
        self.reads += Reads(shape.heads * shape.head_size * shape.hidden)

    def _take_qkv(self, weights: Weights, parts: dict[str, Share], inputs: int, norm: hal.Norm | None) -> hal.Linear:
        qkv, gate = self._take_apart(weights, parts, "weight", inputs)
        qkv_bias, gate_bias = self._take_apart(weights, parts, "bias") if self._shape.qkv_bias else (None, None)
        self._gate = self._site.ops.pack(hal.Linear(gate, gate_bias, norm))
        return self._site.ops.pack(hal.Linear(qkv, qkv_bias, norm))

    def _take_apart(self, weights: Weights, parts: dict[str, Share], kind: str, *inputs: int) -> tuple[Tensor, Tensor]:
        (query, rows), *others = parts.items()
        both = weights.take(f"{query}.{kind}", rows * 2, *inputs).unflatten(0, (-1, 2, self._shape.head_size))
        queries, gate = (half.flatten(0, 1).clone() for half in both.unbind(1))
        return joined([queries, *(weights.take(f"{name}.{kind}", count, *inputs) for name, count in others)]), gate

    def _attend(self, x: Tensor, rotary: Tensor, span: Span) -> Tensor:
        attended = super()._attend(x, rotary, span)
        return attended * self._site.ops.linear(x, self._gate).sigmoid()


def dense_layer(
    weights: Weights, prefix: str, shape: Architecture, window: int | None, bare_inputs: int | None = None
) -> Layer:
    mixer = Attention(weights, prefix, shape, window, bare_inputs)
    norm = weights.norm(f"{prefix}.post_attention_layernorm", shape.hidden, shape.eps)
    return Layer(mixer, Mlp(weights, f"{prefix}.mlp", shape.hidden, shape.intermediate, norm, shape.mlp_bias))
