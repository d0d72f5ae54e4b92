"""Every op in readable torch, with static shapes and no host read, so that any device can capture it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hal.errors import HalError, unknown
from hal.ops import experts, latent, lookup, masks, quantized, ragged, recurrent, sampling, trees
from hal.ops.arithmetic import SCORES_AT_ONCE, from_cache, normalise, rotate, softmax, to_cache, wide
from hal.ops.types import (
    Batch,
    Conv,
    DeltaRule,
    Experts,
    KVCache,
    LatentCache,
    Linear,
    Norm,
    Quantization,
    Router,
    SamplingState,
    Spans,
    StateSpace,
)

# The ops that run in a step, as opposed to at load.
KERNELS = (
    "linear",
    "quantized_rows",
    "rms_norm",
    "add_rms_norm",
    "swiglu",
    "prepare_rope",
    "rope_cache",
    "attention",
    "latent_cache",
    "latent_attention",
    "expanded_attention",
    "sample",
    "lookup",
    "suffix_lookup",
    "top_logits",
    "sampling_scores",
    "best_first",
    "move_entries",
    "conv",
    "selective_scan",
    "gated_delta",
    "route",
    "experts",
)


class Ops:
    """The kernels that models call. A backend overrides those that it can do better.

    Inputs are contiguous and left unchanged, and results are new contiguous tensors. No op waits for the device.
    Keyword-only arguments belong to the features in `hal.ops.features`.
    """

    def pack(self, layer: Linear) -> Linear:
        """At load: `layer` in the form that this backend's `linear` wants. The given tensors may be shared."""
        return layer

    def pack_experts(self, layer: Experts) -> Experts:
        """At load: `layer` in the form that this backend's `experts` wants. The given tensors may be shared."""
        return layer

    def quantized_bytes(self, layer: Linear | Experts) -> int | None:
        """At load: about what this quantized layer's weights take once packed, or None to have them expanded instead.

        The tensors are on the meta device.
        """
        return quantized.packed_bytes(layer, dict.fromkeys(Quantization.BITS, 8), 4)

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

    def new_delta_state(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """At load: one layer's zeroed state for `gated_delta`, wide or in the model's `dtype`, in any layout."""
        return torch.zeros(shape, dtype=torch.promote_types(dtype, torch.float32), device=device)

    def exact(self) -> "Ops | None":
        """At load: ops that give a token the same bits whatever else is in its pass, or None if there are none.

        The promise covers `linear`, `rms_norm`, `rope_cache`, `attention`, `route`, `experts` and `sample`.
        """
        return None

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        """(tokens, inputs) -> (tokens, outputs) by a packed layer: norm, product, bias, gate, then `residual`."""
        weight = quantized.expand(layer.weight, layer.quantization, x.dtype)
        y = functional.linear(self.rms_norm(x, layer.norm) if layer.norm else x, weight, layer.bias)
        if layer.activation:
            y = layer.activation(y, layer.gated)
        elif layer.gated:
            y = self.swiglu(y)
        return y if residual is None else y + residual

    def quantized_rows(self, index: Tensor, layer: Linear) -> Tensor:
        """(tokens,) int64 -> those rows of a packed layer's weight, expanded. It has no norm or gate.

        The layer is a quantized model's embedding, which need not be quantized itself.
        """
        return quantized.expand(layer.weight[index], quantized.select(layer.quantization, index))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """(tokens, size) -> the same."""
        return normalise(x, norm)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Two of (tokens, size) -> the norm of their sum, and the sum."""
        total = x + residual
        return normalise(total, norm), total

    def swiglu(self, x: Tensor) -> Tensor:
        """(tokens, [gate ; up]) -> silu(gate) * up."""
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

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
            attend = partial(Ops.attention, self, scale=scale, window=window, sinks=sinks, softcap=softcap)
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

    def conv(
        self, x: Tensor, layer: Conv, state: Tensor, slots: Tensor, kept: Tensor | None, *, spans: Spans | None = None
    ) -> Tensor:
        """(tokens, channels) -> SiLU of their convolution. `state` is (slots, taps - 1, channels): the last inputs.

        This holds for the two scans too. Tokens are a rectangle, equally many for each of the int64 `slots`, and
        their rows may be any distance apart. With no `kept`, `state` stays as it is. With int64 (requests,) counts,
        each request's state advances by exactly its first `kept` tokens, and its later outputs are merely finite.
        A slot that repeats is scratch: its state and outputs need only stay finite. With `spans` the tokens are ragged,
        and `kept` is each request's whole count.
        """
        if spans:
            return ragged.recur(partial(recurrent.conv, layer=layer, state=state), spans, slots, kept, x)
        return recurrent.conv(x, layer, state, slots, kept)

    def selective_scan(
        self,
        x: Tensor,
        gate: Tensor,
        selection: Tensor,
        layer: StateSpace,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
        *,
        spans: Spans | None = None,
    ) -> Tensor:
        """Mamba's scan of (tokens, channels), times SiLU of `gate`. `state` is wide (slots, channels, state size).

        `selection` is (tokens, [low-rank step ; B ; C]), before their norms. See `conv` for the others.
        """
        if spans:
            scan = partial(recurrent.selective_scan, layer=layer, state=state)
            return ragged.recur(scan, spans, slots, kept, x, gate, selection)
        return recurrent.selective_scan(x, gate, selection, layer, state, slots, kept)

    def gated_delta(
        self,
        qkv: Tensor,
        gates: Tensor,
        layer: DeltaRule,
        state: Tensor,
        slots: Tensor,
        kept: Tensor | None,
        *,
        spans: Spans | None = None,
    ) -> Tensor:
        """The gated delta rule, normed and gated -> (tokens, heads * value size).

        `state` is (slots, heads, key size, value size): wide, or else from `new_delta_state`. `qkv` is (tokens,
        [queries ; keys ; values]), where neighbouring heads may share a query and a key. `gates` is (tokens, [output
        gate ; each head's strength ; each head's step]), before their SiLU, sigmoid and softplus. See `conv` for
        the others.
        """
        if spans:
            rule = partial(recurrent.gated_delta, layer=layer, state=state)
            return ragged.recur(rule, spans, slots, kept, qkv, gates)
        return recurrent.gated_delta(qkv, gates, layer, state, slots, kept)

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """(tokens, hidden) -> each token's int32 experts and their wide shares, both (tokens, count), best first.

        A token's experts are distinct and in range, even for NaN. Equal scores may go either way.
        """
        return experts.route(x, router)

    def experts(
        self, x: Tensor, layer: Experts, chosen: Tensor, shares: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """(tokens, hidden) -> the outputs of each token's `chosen` experts, summed by `shares`, plus `residual`."""
        return experts.experts(x, layer, chosen, shares, residual)

    def sample(
        self,
        logits: Tensor,
        state: SamplingState,
        slots: Tensor,
        pending: Tensor,
        vocabulary: Tensor | None = None,
        *,
        greedy: bool = False,
        small_top_k: bool = False,
        tree: Tensor | None = None,
    ) -> Tensor:
        """(requests, rows, columns) -> int64 target token ids (requests, rows), in range even for NaN logits.

        `pending` is int64 (requests, p) with p >= rows - 1: uncommitted tokens after each request's history. The
        last row follows all of them, the row before it all but one, and so on. Column c is token `vocabulary[c]`,
        or token c without one. Of equal scores the first column wins. Given `tree`, bool (requests, rows, p), each row
        follows the pending tokens that it marks instead.

        `greedy` promises that these slots have a temperature of 0, and no penalty, bias or `min_tokens`.
        `small_top_k` promises the same, but allows any temperature beside a `top_k` from 1 to `SMALL_TOP_K`. A kernel
        may then look at a row's 1,024 highest logits alone, which matters only if ties make top-k keep more.
        """
        if greedy:
            columns = logits.argmax(-1)
            return columns if vocabulary is None else vocabulary[columns]
        return sampling.sample(logits, state, slots, pending, vocabulary, tree=tree)

    def top_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """(rows, columns) -> each row's `count` highest, wide and falling, and their int64 columns.

        A row's columns are distinct and in range, even for NaN. Equal logits may go either way.
        """
        values, columns = logits.topk(count)
        return wide(values), columns

    def sampling_scores(
        self, logits: Tensor, state: SamplingState, slots: Tensor, vocabulary: Tensor | None = None, ahead: int = 0
    ) -> Tensor:
        """What `sample` ranks columns by -> wide: processed logits + temperature * noise, or -inf where filters drop.

        `logits` is (requests, levels, rows, columns). Level d is for the token that follows each request's history
        after `ahead` + d more, which penalties do not count.
        """
        return sampling.sampling_scores(logits, state, slots, vocabulary, ahead)

    def best_first(self, tokens: Tensor, logprobs: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        """The `nodes` likeliest paths' ends, best first -> their tokens (requests, nodes), and their `tree` mask.

        `tokens` is int64 (requests, levels, candidates), with nodes <= levels * candidates. `logprobs` is wide
        (requests, levels, parents, candidates): of each candidate after each one of the level before. `parents` is 1
        where that makes no difference, and the root is parent 0. They are summed in float32, from -1e30 to 0, with NaN
        as the lowest. Of equal sums, the earlier node's child wins, and then the earlier candidate.

        The mask is bool (requests, 1 + nodes, 1 + nodes), the root first: each row marks itself and its ancestors.
        """
        return trees.best_first(tokens, logprobs, nodes)

    def move_entries(self, pages: Sequence[Tensor], sources: Tensor, destinations: Tensor) -> None:
        """In each of `pages`, copy the entries at the cache slots `sources` to `destinations`.

        Pages are the tensors of any number of caches, each (blocks, block size, ...) with its own shape, type and
        strides. The slots are int64 (requests, count), and a request's entries may as well be moved all at once as in
        order: no source is an earlier destination. Requests share only the scratch block, which must just stay finite.
        """
        trees.move_entries(pages, sources, destinations)

    def lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
    ) -> tuple[Tensor, Tensor]:
        """N-gram drafts from the int64 tables `tokens` (slots, capacity) and `lengths` (slots,).

        Finds the longest earlier match of each sequence's last `shortest` to `longest` tokens, the latest of equals.
        Returns the `count` tokens after it, going round again where they reach the end, and how many are drafts:
        `count`, or 0 with no match, when the tokens repeat the last one. Both are int64.
        """
        return lookup.ngram_lookup(tokens, lengths, slots, count, shortest, longest)

    def suffix_lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, store: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Drafts by a vote among the places where each sequence's end occurs earlier in it, or in `store`.

        The tables are as for `lookup`, and `store` is int32 (size,): other text, with -1 between its pieces. Returns
        `count` int64 tokens for each request, and the float32 chance that each is accepted with all before it, which is
        0 where there is no draft. `hal.ops.lookup` defines the vote.
        """
        return lookup.suffix_lookup(tokens, lengths, slots, count, store)


@contextmanager
def intercept(ops: Ops, names: Iterable[str], handler: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, send calls of these kernels to `handler(kernel, *args, **kwargs)`. Costs nothing outside."""
    before = {name: vars(ops).get(name) for name in check_kernels(names)}
    try:
        for name in before:
            setattr(ops, name, partial(handler, getattr(ops, name)))
        yield
    finally:
        for name, outer in before.items():
            if outer is None:
                vars(ops).pop(name, None)
            else:
                setattr(ops, name, outer)


def check_kernels(names: Iterable[str]) -> frozenset[str]:
    names = list(names)
    for name in names:
        if name not in KERNELS:
            raise HalError(unknown("op", name, KERNELS))
    return frozenset(names)
