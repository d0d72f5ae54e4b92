"""`rope_cache` and `latent_cache` with far slots and blocks, full batches and real heads."""

from dataclasses import replace
from typing import Any

import torch

from hal.conformance.case import real_variants
from hal.conformance.real.attention import mixed_lengths
from hal.conformance.real.pages import FAR, Grouped, Latent, Layer, Pages
from hal.conformance.rig import REFERENCE, Rig, require, widened
from hal.ops.types import Batch

_ELEMENTS_AT_ONCE = 2**22  # of the cache, on the host


def write(rig: Rig, layer: Layer, lengths: list[int], width: int, **cache: int) -> None:
    pages = Pages(rig, layer, lengths, **cache)
    check_write(rig, layer, pages, pages.batch(lengths, width))


def check_write(rig: Rig, layer: Layer, pages: Pages, batch: Batch) -> None:
    """The cache starts as zeros, so any other slot that holds something was written by mistake."""
    count = len(batch.cache_slots)
    tokens = layer.random_tokens(rig, count)
    queries = rig.result(layer.write(rig.ops, rig.input(tokens), pages.cache, rig.input(batch)))

    dense: Any = layer.new_cache(REFERENCE, 1, count, torch.float64, torch.device("cpu"))
    expected = layer.write(REFERENCE, widened(tokens), dense, replace(batch, cache_slots=torch.arange(count)))
    rig.close_to("The query tensor", queries, expected)

    where = rig.put((batch.cache_slots // pages.block_size, batch.cache_slots % pages.block_size))
    for actual, wanted in zip(pages.parts, layer.parts(dense), strict=True):
        rig.close_to("The cache at the written slots", actual[where], wanted[0])
        pieces = actual.split(max(1, _ELEMENTS_AT_ONCE // actual[0].numel()))
        used = torch.cat([rig.get(piece).flatten(2).any(2).flatten() for piece in pieces])
        used[: pages.block_size] = used[batch.cache_slots] = False
        require(not used.any(), f"The op also wrote to cache slots {used.nonzero().flatten()[:8].tolist()}.")


CASES = [
    *real_variants(
        "ops/rope_cache",
        write,
        {
            "verify": {"layer": Grouped(28, 4, 128), "lengths": mixed_lengths(70, 4), "width": 4},
            "chunk": {"layer": Grouped(32, 8, 128), "lengths": [2600], "width": 520},
            "prompt": {"layer": Grouped(4, 2, 64), "lengths": [8200], "width": 8200},
            "head-256": {"layer": Grouped(16, 4, 256, turning=64), "lengths": [300, 77], "width": 4},
            "256-requests": {"layer": Grouped(4, 2, 64), "lengths": mixed_lengths(256, 1), "width": 1},
            "far-slots": {"layer": Grouped(4, 2, 64), "lengths": [300, 77], "width": 70, "slots": 2 * FAR},
            "far-blocks": {
                "layer": Grouped(4, 1, 64),
                "lengths": [300, 77],
                "width": 70,
                "block_size": 4,
                "blocks": FAR,
            },
        },
    ),
    *real_variants(
        "ops/latent_cache",
        write,
        {
            "verify": {"layer": Latent(128), "lengths": mixed_lengths(70, 2), "width": 2},
            "chunk": {"layer": Latent(16), "lengths": [2600], "width": 1100},
            "far-blocks": {
                "layer": Latent(4, 64, 32),
                "lengths": [300, 77],
                "width": 70,
                "block_size": 4,
                "blocks": FAR,
            },
        },
    ),
]
