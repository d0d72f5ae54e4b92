"""Latent attention for prompts, which expands latents to keys and values where that takes less arithmetic.

Where the host knows the lengths, a long chunk expands its whole context, a segment at a time, and a short one none of
it. In a graph the pass's own tokens are expanded, and all earlier ones are read in absorbed form.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hal import Batch, Spans
from hal_cuda.kernels import dense, gather, ragged_latent
from hal_cuda.kernels.card import Card
from hal_cuda.kernels.pieces import ALL_KEYS, OWN_KEYS, PAST_KEYS, UNLIMITED, Pieces, Share

_MOST_ABSORBED = 170  # tokens of a chunk. With more, expanding a latent costs less than it saves.
_WORKSPACE_BYTES = 2**28  # for either form, which are never held at once


def workspace_bytes(card: Card, latent: int, dtype: torch.dtype) -> int:
    return _WORKSPACE_BYTES + ragged_latent.workspace_bytes(card, latent, dtype)


def expanded_attention(
    card: Card, queries: Tensor, turned: Tensor, keys: Tensor, values: Tensor, cache: Tensor, batch: Batch, scale: float
) -> Tensor:
    (tokens, heads, _), spans = queries.shape, batch.spans or _as_spans(batch)
    out, masses = (
        queries.new_empty(tokens, heads, values.shape[1]),
        queries.new_empty(tokens, heads, dtype=torch.float32),
    )
    call = _Call(
        card, dense.Rows(queries.contiguous(), turned, out, masses, scale), turned, keys, values, cache, batch, spans
    )
    pays = spans.longest > _MOST_ABSORBED and dense.takes(keys.shape[1], values.shape[1], turned.shape[2])
    pays = pays and scale > 0  # as `weigh` needs
    if pays and spans.host is not None:
        chunks = gather.long_chunks(batch, spans.host, _MOST_ABSORBED)
        call.absorb(_between(chunks.values(), tokens), longest=_MOST_ABSORBED)
        for request, chunk in chunks.items():
            call.expand_context(request, chunk)
    elif pays and tokens <= call.segment:
        call.absorb([(0, tokens)], keys=PAST_KEYS)
        call.expand_own()
    else:
        call.absorb([(0, tokens)])
    return out.flatten(1)


def _as_spans(batch: Batch) -> Spans:
    """A rectangle has a mirror in a graph too, but a replay would not see it change."""
    end, device = (len(batch.lengths) + 1) * batch.width, batch.lengths.device
    known = batch.mirror is not None and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    offsets = torch.arange(0, end, batch.width, dtype=torch.int32, device=device)
    return Spans(offsets, batch.width, tuple(range(0, end, batch.width)) if known else None)


def _between(chunks: Iterable[dense.Chunk], tokens: int) -> list[tuple[int, int]]:
    edges = [0, *(edge for chunk in chunks for edge in (chunk.begin, chunk.begin + chunk.tokens)), tokens]
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


def _covering(ranges: list[tuple[int, int]], most: int) -> Iterator[tuple[int, int]]:
    """Few ranges of at most `most` tokens that cover `ranges`, and maybe some of what lies between them."""
    first = last = 0
    for start, stop in ranges:
        for low in range(start, stop, most):
            high = min(low + most, stop)
            if first == last:
                first = low
            elif high - first > most:
                yield first, last
                first = low
            last = high
    if first < last:
        yield first, last


@dataclass(frozen=True)
class _Call:
    card: Card
    rows: dense.Rows
    turned: Tensor
    keys: Tensor
    values: Tensor
    cache: Tensor
    batch: Batch
    spans: Spans

    @property
    def segment(self) -> int:
        """How many latents can be expanded at once."""
        channels = len(self.keys) * (self.keys.shape[1] + self.values.shape[1]) + self.cache.shape[2]
        fitting = max(1, _WORKSPACE_BYTES // (channels * self.cache.itemsize))
        return fitting // 128 * 128 or fitting  # whole tiles

    def absorb(self, ranges: list[tuple[int, int]], longest: int = UNLIMITED, keys: int = ALL_KEYS) -> None:
        """Write the results of these ranges of tokens. See `Share` for the rest."""
        heads, _, latent = self.keys.shape
        most = max(1, _WORKSPACE_BYTES // (2 * heads * latent * self.cache.itemsize))
        for first, last in _covering(ranges, most):
            self._absorb(Share(first, last - first, longest, keys))

    def expand_context(self, request: int, chunk: dense.Chunk) -> None:
        table, length = self.batch.block_table[request], chunk.past + chunk.tokens
        for low in range(0, length, self.segment):
            high = min(low + self.segment, length)
            stored = (gather.by_index(self.card, pages, table, low, high) for pages in self._pages())
            dense.attend_chunk(self.card, self.rows, self._expanded(*stored), chunk, low)

    def expand_own(self) -> None:
        keys = self._expanded(*(gather.by_slot(self.card, pages, self.batch.cache_slots) for pages in self._pages()))
        tile, share = dense.tile_for(self.card, keys), Share(0, len(self.rows.out), keys=OWN_KEYS)
        pieces = Pieces(self.card, self.batch, self.spans, share, (len(self.keys), 1), (tile.rows, tile.keys))
        dense.attend_own(self.card, self.rows, keys, pieces)

    def _absorb(self, share: Share) -> None:
        rows, own = self.rows, slice(share.first, share.first + share.tokens)
        absorbed = torch.bmm(rows.queries[own, :, : self.keys.shape[1]].transpose(0, 1), self.keys)
        mixed, masses = ragged_latent.latent_attention(
            self.card, absorbed, self.turned, self.cache, self.batch, self.spans, rows.scale, share
        )
        torch.bmm(mixed, self.values.mT, out=rows.out[own].transpose(0, 1))
        if share.keys == PAST_KEYS:
            rows.masses[own] = masses

    def _pages(self) -> tuple[Tensor, ...]:
        """The latents and the turned keys, each as a cache of one head."""
        return self.cache[:, :, None].tensor_split([self.keys.shape[2]], 3)

    def _expanded(self, latents: Tensor, turned: Tensor) -> dense.Keys:
        keys, values = (
            functional.linear(latents[:, 0], weight.flatten(0, 1)).unflatten(1, weight.shape[:2])
            for weight in (self.keys, self.values)
        )
        return dense.Keys(keys, values, turned[:, 0])
