"""The Llama-shaped decoder, which also serves Mistral, Qwen2 and Qwen3."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

import hal
from specdec.models.architecture import Architecture
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.rows import Span


class Layer:
    """Attention, then an MLP, each added to the residual stream."""

    cache: hal.KVCache

    def __init__(
        self, weights: Weights, prefix: str, shape: Architecture, window: int | None, bare_inputs: int | None = None
    ) -> None:
        """With `bare_inputs`, attention has no norm of its own and takes that many channels."""
        self.shape, self.window, self._site = shape, window, weights.site
        hidden, size, attention, mlp = shape.hidden, shape.head_size, f"{prefix}.self_attn", f"{prefix}.mlp"
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        self._qkv = weights.linear(
            {f"{attention}.{part}_proj": count * size for part, count in heads.items()},
            bare_inputs or hidden,
            bias=shape.qkv_bias,
            norm=None if bare_inputs else weights.norm(f"{prefix}.input_layernorm", hidden, shape.eps),
        )
        self._norms = (
            (weights.norm(f"{attention}.q_norm", size, shape.eps), weights.norm(f"{attention}.k_norm", size, shape.eps))
            if shape.qk_norm
            else None
        )
        self._output = weights.linear({f"{attention}.o_proj": hidden}, shape.heads * size, bias=shape.output_bias)
        self._gate_up = weights.linear(
            {f"{mlp}.gate_proj": shape.intermediate, f"{mlp}.up_proj": shape.intermediate},
            hidden,
            bias=shape.mlp_bias,
            norm=weights.norm(f"{prefix}.post_attention_layernorm", hidden, shape.eps),
            gated=True,
        )
        self._down = weights.linear({f"{mlp}.down_proj": hidden}, shape.intermediate, bias=shape.mlp_bias)
        qkv = sum(heads.values()) * size * (bare_inputs or hidden)
        products = qkv + (shape.heads * size + 3 * shape.intermediate) * hidden
        self.reads = Reads(products, Counter({window: 2 * shape.kv_heads * size}))

    def allocate(self, blocks: int, block_size: int) -> None:
        site, shape = self._site, self.shape
        self.cache = site.ops.new_cache((blocks, block_size, shape.kv_heads, shape.head_size), site.dtype, site.device)

    def __call__(self, x: Tensor, rotary: Tensor, batch: hal.Batch, residual: Tensor | None = None) -> Tensor:
        """`residual` is the stream, where that is not `x` itself."""
        ops = self._site.ops
        queries = ops.rope_cache(ops.linear(x, self._qkv), rotary, self.cache, batch, self._norms)
        attended = ops.attention(queries, self.cache, batch, self.shape.head_size**-0.5, self.window)
        x = ops.linear(attended, self._output, x if residual is None else residual)
        return ops.linear(ops.linear(x, self._gate_up), self._down, x)


class Decoder:
    def __init__(self, weights: Weights, shape: Architecture) -> None:
        site = weights.site
        self.shape, self._ops = shape, site.ops
        self.embedding = weights.take("model.embed_tokens.weight", shape.vocabulary, shape.hidden)
        self.layers = [Layer(weights, f"model.layers.{at}", shape, window) for at, window in enumerate(shape.windows)]
        self.norm = weights.norm("model.norm", shape.hidden, shape.eps)
        if shape.tied and not weights.has("lm_head.weight"):
            self.head = site.ops.pack(hal.Linear(self.embedding))
        else:
            self.head = weights.linear({"lm_head": shape.vocabulary}, shape.hidden)
        self._rotary = site.rotary_table(shape)
        weights.finish()

    def __call__(self, tokens: Tensor, span: Span, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """(requests, width) tokens -> the final, normed hidden state of each, and the stream at each of `taps`.

        Tap j is the residual stream entering layer j. The tap numbered like the layer count is the final state.
        """
        x, rotary = self.embedding[tokens.flatten()], self._rotary[span.index.flatten()]
        tapped = {}
        for at, layer in enumerate(self.layers):
            if at in taps:
                tapped[at] = x
            x = layer(x, rotary, span.batch)
        x = tapped[len(self.layers)] = self._ops.rms_norm(x, self.norm)
        return x, [tapped[at] for at in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self.head)

    def reads(self) -> Reads:
        """What one pass and its logits must read."""
        return sum((layer.reads for layer in self.layers), Reads(self.shape.vocabulary * self.shape.hidden))
