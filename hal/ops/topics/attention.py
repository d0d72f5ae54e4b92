"""The ops of attention layers, and their paged caches."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hal.ops import latent, masks, ragged, trees
from hal.ops.arithmetic import SCORES_AT_ONCE, from_cache, normalise, rotate, softmax, to_cache, wide
from hal.ops.types import Batch, KVCache, LatentCache, Norm


class AttentionOps:
    def new_cache(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> KVCache:
        """At load: one layer's zeroed cache of (blocks, block size, KV heads, head size), in any memory layout."""
        return KVCache(*(torch.zeros(shape, dtype=dtype, device=device) for _ in range(2)))

    def new_latent_cache(
        self, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device, *, split: int | None = None
    ) -> LatentCache:
        """At load: one layer's zeroed cache of (blocks, block size, [latent ; turned key]), in any memory layout.

        Given `split`, the latent's size, it is two contiguous tensors: the latents, and the turned keys.
        """
        zeros = partial(torch.zeros, *shape[:2], dtype=dtype, device=device)
        return zeros(shape[2]) if split is None else (zeros(split), zeros(shape[2] - split))

    def prepare_rope(self, rotary: Tensor, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Once a pass: whatever this backend's `rope_cache` and `latent_cache` would compute alike in every layer.

        They get it as `prepared`, beside the same `rotary` and `batch`. `dtype` is the model's.
        """
        return ()

    def rope_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        batch: Batch,
        norms: tuple[Norm, Norm] | None = None,
        *,
        prepared: tuple[Tensor, ...] = (),
    ) -> Tensor:
        """Norm and rotate each query and key head, store keys and values, and return (tokens, heads, head size).

        `qkv` is (tokens, [queries ; keys ; values]). `rotary` is float32 (tokens, [cos ; sin]), r >= 0 wide: channel j
        turns with channel j + r/2, and channels from r on do not turn. `norms` are the queries' and the keys'.
        """
        _, block_size, kv_heads, size = cache.keys.shape
        heads = qkv.unflatten(1, (-1, size))
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norms:
            queries, keys = normalise(queries, norms[0]), normalise(keys, norms[1])
        where = batch.cache_slots // block_size, batch.cache_slots % block_size
        cache.keys[where], cache.values[where] = to_cache(cache, rotate(keys, rotary), values)
        return rotate(queries, rotary)

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None = None,
        *,
        bidirectional: bool = False,
        tree: Tensor | None = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Causal paged attention, (tokens, heads, head size) -> (tokens, heads * head size).

        The token at index i sees keys j with i - window < j <= i. Entries from a request's length on may be NaN.

        A rectangle may have one of the following. With `bidirectional`, a token also sees the call's later tokens, up
        to j < i + window. `tree` is bool (requests, width, span), where span >= width: of a request's last `span` keys,
        each token sees those marked, whatever the window. They are itself and some before it. It sees earlier keys as
        if the marked ones came straight after them.

        With `softcap`, a scaled score s becomes softcap * tanh(s / softcap). `sinks` is wide (heads,): each head's
        softmax has one more score, neither scaled nor capped, whose value is zero.
        """
        if batch.spans:
            attend = partial(AttentionOps.attention, self, scale=scale, window=window, sinks=sinks, softcap=softcap)
            return ragged.attend(lambda rows, rectangle: attend(rows, cache, rectangle), batch, batch.spans, queries)
        device, width = queries.device, batch.width
        keys, values = from_cache(cache, batch.block_table, queries.dtype)
        requests, capacity, kv_heads, size = keys.shape
        at = torch.arange(capacity, device=device)
        unseen = at >= batch.lengths[:, None]
        if window is not None:  # The engine points these places at scratch.
            unseen = unseen | (at <= batch.lengths[:, None] - ((width if tree is None else tree.shape[2]) + window))
        values = values.masked_fill(unseen[..., None, None], 0)
        grouped = wide(queries).view(requests, width, kv_heads, -1, size)
        step = max(1, SCORES_AT_ONCE // (requests * queries.shape[1] * capacity))
        parts = []
        for rows in (slice(first, first + step) for first in range(0, width, step)):
            hidden = masks.unseen(batch, rows, at, window, bidirectional, tree)
            scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped[:, rows], keys) * scale
            scores = scores if softcap is None else (scores / softcap).tanh() * softcap
            weights = softmax(scores.masked_fill(hidden[:, None, None], -torch.inf), sinks)
            parts.append(torch.einsum("bhgqk,bkhd->bqhgd", weights, values))
        return torch.cat(parts, 1).reshape(requests * width, -1).to(queries.dtype)

    def latent_cache(
        self,
        queries: Tensor,
        rows: Tensor,
        rotary: Tensor,
        norm: Norm,
        cache: LatentCache,
        batch: Batch,
        *,
        prepared: tuple[Tensor, ...] = (),
    ) -> Tensor:
        """Store `rows`, (tokens, [latent ; key]), with each latent normed and each key rotated.

        A key is as wide as `rotary`: r > 0, paired as in `rope_cache`. `queries` is (tokens, heads, head size), and
        the result is each one's last r channels rotated, as (heads, tokens, r).
        """
        return latent.latent_cache(queries, rows, rotary, norm, cache, batch)

    def latent_attention(
        self,
        absorbed: Tensor,
        turned: Tensor,
        cache: LatentCache,
        batch: Batch,
        scale: float,
        *,
        tree: Tensor | None = None,
    ) -> Tensor:
        """Causal paged attention in which all heads share one cached row a token -> (heads, tokens, latent size).

        A query is [`absorbed` ; `turned`], a key is a whole row, and a value is its latent. Heads come first, as the
        products on either side have them. Rows from a request's length on may be NaN. `tree` is as for `attention`.
        """
        return latent.latent_attention(absorbed, turned, cache, batch, scale, tree)

    def expanded_attention(
        self,
        queries: Tensor,
        turned: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: LatentCache,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        """`latent_attention` with the products on either side, for prompts -> (tokens, heads * value size).

        `queries` and `turned` are as `latent_cache` takes and gives them. `keys`, (heads, head size - r, latent size),
        and `values`, (heads, value size, latent size), expand a latent to each head's key and value. For many queries,
        that takes less arithmetic than applying them to the queries and the results.
        """
        return latent.expanded_attention(queries, turned, keys, values, cache, batch, scale)

    def move_entries(self, pages: Sequence[Tensor], sources: Tensor, destinations: Tensor) -> None:
        """In each of `pages`, copy the entries at the cache slots `sources` to `destinations`.

        Pages are the tensors of any number of caches, each (blocks, block size, ...) with its own shape, type and
        strides. The slots are int64 (requests, count), and a request's entries may as well be moved all at once as in
        order: no source is an earlier destination. Requests share only the scratch block, which must just stay finite.
        """
        trees.move_entries(pages, sources, destinations)
