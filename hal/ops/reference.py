"""Every op in readable torch, with static shapes and no host read, so that any device can capture it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hal.errors import HalError, unknown
from hal.ops import sampling
from hal.ops.types import Batch, KVCache, Linear, Norm, SamplingState

# The ops that run in a step, as opposed to at load.
KERNELS = ("linear", "rms_norm", "swiglu", "rope_cache", "attention", "sample", "lookup")

_SCORES_AT_ONCE = 2**25


class Ops:
    """The kernels that models call. A backend overrides those that it can do better.

    Inputs are contiguous and left unchanged, and results are new contiguous tensors. No op waits for the device.
    """

    def pack(self, layer: Linear) -> Linear:
        """At load: `layer` in the form that this backend's `linear` wants. The given tensors may be shared."""
        return layer

    def new_cache(self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> KVCache:
        """At load: one layer's zeroed cache of (blocks, block size, KV heads, head size), in any memory layout."""
        return KVCache(*(torch.zeros(shape, dtype=dtype, device=device) for _ in range(2)))

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        """(tokens, inputs) -> (tokens, outputs) by a packed layer: norm, product, bias, gate, then `residual`."""
        y = functional.linear(self.rms_norm(x, layer.norm) if layer.norm else x, layer.weight, layer.bias)
        y = self.swiglu(y) if layer.gated else y
        return y if residual is None else y + residual

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """(tokens, size) -> the same."""
        return _normalise(x, norm)

    def swiglu(self, x: Tensor) -> Tensor:
        """(tokens, [gate ; up]) -> silu(gate) * up."""
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

    def rope_cache(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        """Norm and rotate each query and key head, store keys and values, and return (tokens, heads, head size).

        `qkv` is (tokens, [queries ; keys ; values]). `rotary` is float32 (tokens, [cos ; sin]), r wide: channel j
        turns with channel j + r/2, and channels from r on do not turn. `norms` are the queries' and the keys'.
        """
        _, block_size, kv_heads, size = cache.keys.shape
        heads = qkv.unflatten(1, (-1, size))
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norms:
            queries, keys = _normalise(queries, norms[0]), _normalise(keys, norms[1])
        where = batch.cache_slots // block_size, batch.cache_slots % block_size
        cache.keys[where] = _rotate(keys, rotary)
        cache.values[where] = values
        return _rotate(queries, rotary)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        """Causal paged attention, (tokens, heads, head size) -> (tokens, heads * head size).

        The token at index i sees keys j with i - window < j <= i. Entries from a request's length on may be NaN.
        """
        device, width = queries.device, batch.width
        keys, values = (_wide(pages[batch.block_table].flatten(1, 2)) for pages in (cache.keys, cache.values))
        requests, capacity, kv_heads, size = keys.shape
        at = torch.arange(capacity, device=device)
        values = values.masked_fill((at >= batch.lengths[:, None])[..., None, None], 0)
        grouped = _wide(queries).view(requests, width, kv_heads, -1, size)
        index = batch.lengths[:, None] - width + torch.arange(width, device=device)
        step = max(1, _SCORES_AT_ONCE // (requests * queries.shape[1] * capacity))
        parts = []
        for some, own in zip(grouped.split(step, 1), index[..., None].split(step, 1), strict=True):
            hidden = at > own if window is None else (at > own) | (at <= own - window)
            scores = torch.einsum("bqhgd,bkhd->bhgqk", some, keys) * scale
            weights = scores.masked_fill(hidden[:, None, None], -torch.inf).softmax(-1)
            parts.append(torch.einsum("bhgqk,bkhd->bqhgd", weights, values))
        return torch.cat(parts, 1).reshape(requests * width, -1).to(queries.dtype)

    def sample(
        self, logits: Tensor, state: SamplingState, slots: Tensor, pending: Tensor, vocabulary: Tensor | None = None
    ) -> Tensor:
        """(requests, rows, columns) -> int64 target token ids (requests, rows), in range even for NaN logits.

        `pending` is int64 (requests, p) with p >= rows - 1: uncommitted tokens after each request's history. The
        last row follows all of them, the row before it all but one, and so on. Column c is token `vocabulary[c]`,
        or token c without one. Of equal scores the first column wins.
        """
        return sampling.sample(logits, state, slots, pending, vocabulary)

    def lookup(
        self, tokens: Tensor, lengths: Tensor, slots: Tensor, count: int, shortest: int, longest: int
    ) -> tuple[Tensor, Tensor]:
        """N-gram drafts from the int64 tables `tokens` (slots, capacity) and `lengths` (slots,).

        Finds the longest earlier match of each sequence's last `shortest` to `longest` tokens, the latest of equals.
        Returns the `count` tokens after it, going round again where they reach the end, and how many are drafts:
        `count`, or 0 with no match, when the tokens repeat the last one. Both are int64.
        """
        history, last = tokens[slots], lengths[slots][:, None] - 1
        end = torch.arange(tokens.shape[1], device=tokens.device)
        matching, run = end < last, torch.zeros_like(history)
        for back in range(longest):
            wanted = history.gather(1, (last - back).clamp(min=0))
            matching = matching & (end >= back) & (history[:, (end - back).clamp(min=0)] == wanted)
            run = run + matching
        best = (run * len(end) + end).amax(1, keepdim=True)
        found = best // len(end) >= shortest
        start = torch.where(found, best % len(end) + 1, last)
        following = start + torch.arange(count, device=tokens.device) % (last + 1 - start)
        return history.gather(1, following), found[:, 0] * count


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


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    wide = _wide(x)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype) * norm.weight


def _rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, still = _wide(heads).split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, still], -1).to(heads.dtype)
