"""Multi-head latent attention, with only the compressed latent in the cache.

In decoding, keys and values are not expanded. Each head's key projection is applied to its query instead, and its
value projection to its mixture of latents. For prompts a backend may expand them, which takes less arithmetic.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hal
from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.architecture import Architecture
from specdec.models.caches import CacheSpec
from specdec.models.layers.layer import Mixer
from specdec.models.layers.rotary import Rotation
from specdec.models.matrices.packing import Projection, project
from specdec.models.reads import Reads
from specdec.models.sharding import Size
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch, Segment

_EPS = 1e-6  # of the two inner norms, whatever the config's is


@dataclass(frozen=True, kw_only=True)
class LatentShape:
    query_rank: int | None
    latent: int
    nope: int  # channels of a query or key head that RoPE leaves alone
    rope: int  # and those that it rotates
    value: int
    interleaved: bool  # on disk, neighbouring channels turn together
    scale: float

    @classmethod
    def read(cls, config: Any) -> "LatentShape":
        keys = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        latent, nope, rope, value = (checks.integer(key, getattr(config, key), 1, 2**16) for key in keys)
        rank = config.q_lora_rank
        return cls(
            query_rank=None if rank is None else checks.integer("q_lora_rank", rank, 1, 2**24),
            latent=latent,
            nope=nope,
            rope=rope,
            value=value,
            interleaved=bool(config.rope_interleave),
            scale=(nope + rope) ** -0.5 * _yarn_gain(config.rope_parameters) ** 2,
        )


class LatentAttention(Mixer):
    """Ranks split the heads. Each has the whole latent, and so the whole cache."""

    cache: Tensor | tuple[Tensor, Tensor]

    def __init__(self, weights: Weights, prefix: str, arch: Architecture, sizes: LatentShape) -> None:
        if weights.context.fp8_cache:
            raise SpecdecError("kv_cache_dtype fp8 cannot be used with latent attention. Leave it out.")
        self._context, self._sizes = weights.context, sizes
        own, hidden, heads = f"{prefix}.self_attn", arch.hidden, weights.context.group.heads(arch.heads)
        self._channels, size = sizes.latent + sizes.rope, sizes.nope + sizes.rope
        norm, bias = self._take_norm(weights, prefix, arch), arch.qkv_bias

        self._compress = self._take(weights, f"{own}.kv_a_proj_with_mqa", 1, self._channels, hidden, norm, bias)
        self._norm = weights.norm(f"{own}.kv_a_layernorm", sizes.latent, _EPS)
        self._query_down = None
        if rank := sizes.query_rank:
            self._query_down = weights.linear({f"{own}.q_a_proj": rank}, hidden, bias=bias, norm=norm)
            norm = weights.norm(f"{own}.q_a_layernorm", rank, _EPS)
        query = f"{own}.q_b_proj" if rank else f"{own}.q_proj"
        self._query = self._take(weights, query, heads, size, rank or hidden, norm)
        expand = weights.take(f"{own}.kv_b_proj.weight", heads * (sizes.nope + sizes.value), sizes.latent)
        keys, values = expand.unflatten(0, (len(heads), -1)).split([sizes.nope, sizes.value], 1)
        self._keys, self._values = keys.contiguous(), values.contiguous()
        self._output = weights.linear({f"{own}.o_proj": hidden}, heads * sizes.value, bias=arch.output_bias)

        token_bytes = self._channels * weights.context.dtype.itemsize
        self.cache_spec = CacheSpec(
            token_bytes=token_bytes,
            attention_op="latent_attention",
            latent_shape=(len(heads), sizes.latent, sizes.rope),
        )
        self._split = {"split": sizes.latent} if weights.context.features.offers("split_latent_cache") else {}
        self.reads = sum(
            (each.reads for each in (self._compress, self._query_down, self._query, self._output) if each),
            Reads(expand.nbytes, Counter({None: token_bytes})),
        )
        self._expands = weights.context.features.offers("expanded_attention")
        self.activations = len(heads) * (size + 2 * (sizes.rope + sizes.latent + sizes.value)) + 2 * self._channels

    def allocate_pages(self, blocks: int, block_size: int) -> None:
        context, shape = self._context, (blocks, block_size, self._channels)
        self.cache = context.ops.new_latent_cache(shape, context.dtype, context.device, **self._split)
        self.pages = [self.cache] if isinstance(self.cache, Tensor) else self.cache

    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        queries, turned = self.write_cache(x, rotary, batch)
        attended = batch.each(self._read, queries, turned.transpose(0, 1))
        return self._context.group.summed(self._output, attended, onto=residual)

    def write_cache(self, x: Tensor, rotary: Rotation, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Write the latents of `x`, and return its queries and their turned channels."""
        ops = self._context.ops
        queries = self._query(self._query_down(x) if self._query_down else x)
        queries = queries.unflatten(1, (len(self._keys), -1))

        def write(segment: Segment, own: Tensor, rows: Tensor, cos_sin: Tensor) -> Tensor:
            paged = segment.paged[self.group]
            return ops.latent_cache(own, rows, cos_sin, self._norm, self.cache, paged, **rotary.keywords(paged))

        return queries, batch.writer.each(write, queries, self._compress(x), rotary.cos_sin, axis=1)

    def _read(self, segment: Segment, queries: Tensor, turned: Tensor) -> Tensor:
        ops, sizes, paged = self._context.ops, self._sizes, segment.paged[self.group]
        turned = turned.transpose(0, 1).contiguous()
        if segment.prompt and self._expands:
            return ops.expanded_attention(queries, turned, self._keys, self._values, self.cache, paged, sizes.scale)
        absorbed = torch.bmm(queries[..., : sizes.nope].transpose(0, 1), self._keys)
        tree = {} if segment.tree is None else {"tree": segment.tree}
        mixed = ops.latent_attention(absorbed, turned, self.cache, paged, sizes.scale, **tree)
        return torch.bmm(mixed, self._values.mT).transpose(0, 1).contiguous().flatten(1)

    def _take(
        self,
        weights: Weights,
        name: str,
        heads: Size,
        size: int,
        inputs: int,
        norm: hal.Norm | None,
        bias: bool = False,
    ) -> Projection:
        """A projection to heads whose last channels turn, with those in the order that the ops pair them."""
        matrix = weights.matrix(f"{name}.weight", heads * size, inputs).reordered(partial(self._paired, size=size))
        offset = self._paired(weights.take(f"{name}.bias", heads * size), size) if bias else None
        return project(self._context, [matrix], offset, norm)

    def _paired(self, rows: Tensor, size: int) -> Tensor:
        if not self._sizes.interleaved or rows.is_meta:
            return rows
        still, rope = rows.unflatten(0, (-1, size)).tensor_split([size - self._sizes.rope], 1)
        return torch.cat([still, rope[:, ::2], rope[:, 1::2]], 1).flatten(0, 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    """What YaRN multiplies every channel of a query and of a key by, beside the rotary table's own factor."""
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1
    return 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))
