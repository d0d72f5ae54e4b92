"""Cases for `latent_cache` and `latent_attention`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hal.conformance.case import variants
from hal.conformance.dense import random_norm
from hal.conformance.masks import CAUSAL, Mask
from hal.conformance.paged import (
    LONGEST,
    Lengths,
    batch_of,
    edges,
    held_entries,
    past_one_block,
    prepare,
    random_rotary,
)
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.ops.latent import pages_of
from hal.ops.reference import Ops
from hal.ops.types import Batch, LatentCache

Shape = tuple[int, int, int]  # heads, latent size, turning channels


def _scene(
    rig: Rig,
    shape: Shape,
    block_size: int,
    lengths: Lengths,
    width: int,
    padding: int,
    split: bool,
    shared: bool = False,
) -> tuple[Tensor, LatentCache, Batch]:
    """A cache's contents, that cache on the device, and a batch. Every row that no request holds is NaN."""
    block_size = rig.settle(None, block_size, len(lengths(block_size)) + padding, LONGEST)
    held, batch = held_entries(rig, block_size, lengths(block_size), width, padding, shared)
    size = len(held), block_size, shape[1] + shape[2]
    contents = rig.randn(*size).masked_fill(~held[..., None], torch.nan)
    cache = rig.ops.new_latent_cache(size, rig.dtype, rig.backend.device, **({"split": shape[1]} if split else {}))
    if split:
        layout = [(pages.shape[2], pages.is_contiguous()) for pages in pages_of(cache)]
        require(layout == [(shape[1], True), (shape[2], True)], "A split cache is not two contiguous tensors.")
    rig.same("A new cache", _rows(rig, cache), torch.zeros_like(contents))
    _fill(rig, cache, contents)
    return contents, cache, batch


def _rows(rig: Rig, cache: LatentCache) -> Tensor:
    """Whole, on the host."""
    return torch.cat(rig.get(pages_of(cache)), 2)


def _fill(rig: Rig, cache: LatentCache, contents: Tensor) -> None:
    parts = pages_of(cache)
    for pages, own in zip(parts, contents.split([each.shape[2] for each in parts], 2), strict=True):
        pages.copy_(rig.put(own))


def latent_cache(
    rig: Rig,
    shape: Shape,
    block_size: int,
    lengths: Lengths,
    width: int,
    padding: int = 0,
    split: bool = False,
    prepared: bool = False,
) -> None:
    heads, latent, turning = shape
    before, cache, batch = _scene(rig, shape, block_size, lengths, width, padding, split)
    tokens, wanted = len(batch.cache_slots), widened(before)
    queries, rows = rig.randn(tokens, heads, 10 + turning), rig.randn(tokens, latent + turning, scale=2)
    rotary, norm = random_rotary(rig, tokens, turning), random_norm(rig, latent, eps=0.5)

    given, where = rig.input((queries, rows, rotary, norm)), rig.input(batch)
    turned = rig.ops.latent_cache(*given, cache, where, **prepare(rig.ops, prepared, given[2], where, rig.dtype))
    expected = REFERENCE.latent_cache(*widened((queries, rows, rotary, norm)), wanted, batch)
    rig.close_to("The query tensor", rig.result(turned), expected)

    written = batch.cache_slots[: tokens - padding * width]
    got, old, new = (pages.flatten(0, 1) for pages in (_rows(rig, cache), before, wanted))
    spared = torch.arange(len(got)) >= before.shape[1]
    spared[written] = False
    rig.same("The cache outside the written slots", got[spared], old[spared])
    rig.close_to("The cache at the written slots", got[written], new[written])


def latent_attention(
    rig: Rig,
    shape: Shape,
    block_size: int,
    lengths: Lengths,
    width: int,
    padding: int = 0,
    shared: bool = False,
    split: bool = False,
    mask: Mask = CAUSAL,
) -> None:
    heads, latent, turning = shape
    contents, cache, batch = _scene(rig, shape, block_size, lengths, width, padding, split, shared)
    tokens, real = len(batch.cache_slots), len(batch.cache_slots) - padding * width
    queries = rig.randn(heads, tokens, latent), rig.randn(heads, tokens, turning, scale=(latent / turning) ** 0.5)
    scale = torch.tensor(1.2 * latent**-0.5).item()  # exact in float32, as kernels may take it

    seen = mask.draw(rig, len(batch.lengths), width)
    actual = rig.result(
        rig.ops.latent_attention(*rig.input(queries), cache, rig.input(batch), scale, **rig.input(seen))
    )
    expected = REFERENCE.latent_attention(*widened((*queries, contents)), batch, scale, **seen)
    require(actual.shape == expected.shape, f"The output has shape {tuple(actual.shape)}, not {tuple(expected.shape)}.")
    for request, length in enumerate(batch.host_lengths()[: real // width]):
        rows = slice(request * width, (request + 1) * width)
        rig.close_to(f"The output of request {request}, of length {length},", actual[:, rows], expected[:, rows])
    require(actual[:, real:].isfinite().all(), "The output of a padding row is not finite.")
    rig.same("Attention changed the cache, which", _rows(rig, cache), contents)


def new_lengths(rig: Rig) -> None:
    """A graph of both ops, replayed as its requests grow and change places."""
    block_size, width = rig.settle(None, 16, 2, LONGEST, graphs=1), 3
    tables = (rig.shuffled(6) + 1).view(2, 3).tolist()
    contents, norm = rig.randn(7, block_size, 80), random_norm(rig, 64)
    cache = rig.ops.new_latent_cache((7, block_size, 80), rig.dtype, rig.backend.device)
    given = rig.randn(6, 4, 16), rig.randn(6, 80), random_rotary(rig, 6, 16), norm, rig.randn(4, 6, 64)

    def attend(ops: Ops, inputs: tuple[Any, ...], cache: LatentCache, batch: Batch) -> Tensor:
        turned = ops.latent_cache(inputs[0], inputs[1], inputs[2], inputs[3], cache, batch)
        return ops.latent_attention(inputs[4], turned, cache, batch, 0.25)

    inputs, static = rig.put((given, batch_of([[], []], [width, width], width, block_size, 3)))
    graph = rig.backend.capture(partial(attend, rig.ops, inputs, cache, static))
    rig.cleanup.callback(graph.close)
    for lengths in ([block_size + 1, 5], [4, 2 * block_size + min(9, block_size)]):
        tables.reverse()
        batch = batch_of(tables, lengths, width, block_size, 3)
        for name in ("block_table", "lengths", "cache_slots", "mirror"):
            getattr(static, name).copy_(getattr(rig.put(batch), name))
        _fill(rig, cache, contents)
        expected = attend(REFERENCE, widened(given), widened(contents), batch)
        rig.close_to(f"The replay at lengths {lengths}", graph.replay(), expected)


_SMALL: dict[str, object] = {"shape": (4, 64, 16), "block_size": 16}
_BOTH: dict[str, dict[str, object]] = {
    "verify-padded": {**_SMALL, "lengths": edges(3), "width": 3, "padding": 2},
    "odd-prompt": {"shape": (3, 24, 6), "block_size": 5, "lengths": lambda block: [19, block + 45], "width": 19},
    "deepseek-v3": {"shape": (128, 512, 64), "block_size": 16, "lengths": lambda _: [37], "width": 1},
}
CASES = [
    *variants("ops/latent_cache", latent_cache, _BOTH, each_dtype=True),
    *variants(
        "ops/latent_attention",
        latent_attention,
        {
            **_BOTH,
            "decode-long": {**_SMALL, "lengths": lambda _: [300, 1, 2], "width": 1},
            "shared-blocks": {**_SMALL, "lengths": past_one_block, "width": 4, "shared": True},
        },
        each_dtype=True,
    ),
]
