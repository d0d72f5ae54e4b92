"""A large paged cache, of either kind. The host never holds a copy of the whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from hal.conformance.dense import random_norm
from hal.conformance.masks import PLAIN, Softmax
from hal.conformance.paged import batch_of, prepare, random_rotary
from hal.conformance.rig import Rig
from hal.ops.latent import pages_of
from hal.ops.reference import Ops
from hal.ops.types import Batch, KVCache, LatentCache

FAR = 2**16 + 64  # blocks or slots, so that the last ids need more than 16 bits
_MOST_BYTES = 270 * 10**6


@dataclass(frozen=True)
class Grouped:
    """A layer of `rope_cache` and `attention`."""

    PARTS: ClassVar[int] = 2  # keys and values

    heads: int
    kv_heads: int
    size: int
    turning: int | None = None  # channels, if not all
    window: int | None = None
    prepared: bool = False  # by `prepare_rope`
    softmax: Softmax = PLAIN

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.heads, self.kv_heads, self.size

    @property
    def entry(self) -> tuple[int, ...]:
        """The shape of one token in each part of the cache."""
        return self.kv_heads, self.size

    def new_cache(self, ops: Ops, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device) -> KVCache:
        return ops.new_cache((blocks, block_size, self.kv_heads, self.size), dtype, device)

    def parts(self, cache: KVCache) -> tuple[Tensor, ...]:
        return cache.keys, cache.values

    def by_part(self, entries: Sequence[Tensor]) -> Sequence[Tensor]:
        """`PARTS` tensors of entries, as one for each of `parts`."""
        return entries

    def joined(self, parts: Sequence[Tensor]) -> KVCache:
        return KVCache(*parts)

    def random_tokens(self, rig: Rig, tokens: int) -> tuple[Any, ...]:
        qkv = rig.randn(tokens, (self.heads + 2 * self.kv_heads) * self.size, scale=2)
        norms = random_norm(rig, self.size), random_norm(rig, self.size)
        return qkv, random_rotary(rig, tokens, self.turning or self.size), norms

    def write(self, ops: Ops, tokens: tuple[Any, ...], cache: KVCache, batch: Batch) -> Tensor:
        qkv, rotary, norms = tokens
        return ops.rope_cache(qkv, rotary, cache, batch, norms, **prepare(ops, self.prepared, rotary, batch, qkv.dtype))

    def laid_out(self, queries: Tensor) -> tuple[Tensor, ...]:
        """(tokens, heads, size) as `attend` takes it. Any sinks go with it."""
        return (queries, self.softmax.keywords(queries)["sinks"]) if self.softmax.sinks else (queries,)

    def attend(self, ops: Ops, queries: tuple[Tensor, ...], cache: KVCache, batch: Batch, **keywords: Any) -> Tensor:
        if self.softmax.sinks:
            keywords["sinks"] = queries[1]
        if self.softmax.softcap:
            keywords["softcap"] = self.softmax.softcap
        return ops.attention(queries[0], cache, batch, _scale(self.size), self.window, **keywords)

    def by_token(self, output: Tensor) -> Tensor:
        return output


@dataclass(frozen=True)
class Latent:
    """A layer of `latent_cache` and `latent_attention`, by default DeepSeek's. See `Grouped` for the methods."""

    PARTS: ClassVar[int] = 1
    shape: ClassVar[None] = None  # `settle` is not told of it
    window: ClassVar[None] = None

    heads: int
    latent: int = 512
    turning: int = 64
    split: bool = False
    prepared: bool = False

    @property
    def size(self) -> int:
        return self.latent + self.turning

    @property
    def entry(self) -> tuple[int, ...]:
        return (self.size,)

    def new_cache(
        self, ops: Ops, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> LatentCache:
        keywords = {"split": self.latent} if self.split else {}
        return ops.new_latent_cache((blocks, block_size, self.size), dtype, device, **keywords)

    def parts(self, cache: LatentCache) -> tuple[Tensor, ...]:
        return pages_of(cache)

    def by_part(self, entries: Sequence[Tensor]) -> Sequence[Tensor]:
        return entries[0].split([self.latent, self.turning], -1) if self.split else entries

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def random_tokens(self, rig: Rig, tokens: int) -> tuple[Any, ...]:
        queries, rows = rig.randn(tokens, self.heads, 128 + self.turning), rig.randn(tokens, self.size, scale=2)
        return queries, rows, random_rotary(rig, tokens, self.turning), random_norm(rig, self.latent)

    def write(self, ops: Ops, tokens: tuple[Any, ...], cache: LatentCache, batch: Batch) -> Tensor:
        queries, rows, rotary, norm = tokens
        return ops.latent_cache(
            queries, rows, rotary, norm, cache, batch, **prepare(ops, self.prepared, rotary, batch, rows.dtype)
        )

    def laid_out(self, queries: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.contiguous() for part in queries.transpose(0, 1).split([self.latent, self.turning], 2))

    def attend(self, ops: Ops, queries: tuple[Tensor, ...], cache: LatentCache, batch: Batch, **mask: Any) -> Tensor:
        return ops.latent_attention(queries[0], queries[1], cache, batch, _scale(self.size), **mask)

    def by_token(self, output: Tensor) -> Tensor:
        return output.transpose(0, 1)


@dataclass(frozen=True)
class Expanded(Latent):
    """A layer of `expanded_attention`. Its weights go with its queries."""

    unturned: int = 128  # channels of a head's key
    value: int = 128

    def laid_out(self, queries: Tensor) -> tuple[Tensor, ...]:
        own, turned = queries[..., : self.unturned], queries[..., self.latent :]
        weights = _weights(self.heads, self.unturned + self.value, self.latent).split([self.unturned, self.value], 1)
        # The last channels of a query are as they were before they turned, so they must not be used.
        parts = torch.cat([own, -turned], 2), turned.transpose(0, 1), *weights
        return tuple(part.to(queries.dtype).contiguous() for part in parts)

    def attend(self, ops: Ops, queries: tuple[Tensor, ...], cache: LatentCache, batch: Batch, **mask: Any) -> Tensor:
        own, turned, keys, values = queries
        return ops.expanded_attention(own, turned, keys, values, cache, batch, _scale(self.size), **mask)

    def by_token(self, output: Tensor) -> Tensor:
        return output


Layer = Grouped | Latent


@lru_cache(1)
def _weights(*shape: int) -> Tensor:
    """The same values in every dtype."""
    return torch.randint(-15, 16, shape, generator=torch.Generator().manual_seed(0), dtype=torch.float16) / 128


def _scale(size: int) -> float:
    return round(2**20 / size**0.5) / 2**20  # exact in float32, as kernels may take it


class Pages:
    """A cache on the device, with room for requests of these `lengths`.

    It has at least `slots` slots and `blocks` blocks, as far as that takes no more than `_MOST_BYTES`.
    """

    def __init__(
        self,
        rig: Rig,
        layer: Layer,
        lengths: Sequence[int],
        block_size: int = 16,
        slots: int = 0,
        blocks: int = 0,
        graphs: int = 0,
    ) -> None:
        self._rig, self._layer = rig, layer
        self.block_size = rig.settle(layer.shape, block_size, len(lengths), max(lengths), graphs)
        self.columns = max(self._needs(lengths))
        block_bytes = layer.PARTS * self.block_size * math.prod(layer.entry) * rig.dtype.itemsize
        wanted = min(max(blocks, slots // self.block_size + 2), _MOST_BYTES // block_bytes)
        self.blocks = max(wanted, 1 + sum(self._needs(lengths)))
        cache: Any = layer.new_cache(rig.ops, self.blocks, self.block_size, rig.dtype, rig.backend.device)
        self.cache, self.parts = cache, layer.parts(cache)

    def batch(self, lengths: Sequence[int], width: int) -> Batch:
        """Requests in blocks from all over the cache. The first ends in its last block."""
        needs = self._needs(lengths)
        ids = torch.cat([torch.tensor([self.blocks - 1]), self._rig.shuffled(self.blocks - 2) + 1])
        tables = [table.flip(0).tolist() for table in ids[: sum(needs)].split(needs)]
        return batch_of(tables, lengths, width, self.block_size, self.columns)

    def store(self, table: Tensor, entries: Sequence[Tensor]) -> None:
        """Put one request's entries, (length, ...) for each part, in its blocks. NaN fills up the last."""
        for pages, own in zip(self.parts, self._layer.by_part(entries), strict=True):
            rest = own.new_full((-len(own) % self.block_size, *own.shape[1:]), torch.nan)
            blocks = torch.cat([own, rest]).unflatten(0, (-1, self.block_size))
            pages[self._rig.put(table[: len(blocks)].long())] = self._rig.put(blocks)

    def _needs(self, lengths: Sequence[int]) -> list[int]:
        return [-(-length // self.block_size) for length in lengths]
