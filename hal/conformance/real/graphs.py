"""One graph replayed on both sides of the sizes at which a kernel would choose another algorithm."""

from dataclasses import replace
from functools import partial

from hal.conformance.case import real_variants
from hal.conformance.decoder import Step
from hal.conformance.graphs import DRAFT, TARGET, capture, guarded, replays, rewrite
from hal.conformance.masks import CAUSAL, Mask
from hal.conformance.paged import batch_of
from hal.conformance.real.needles import Scene
from hal.conformance.real.pages import Grouped, Latent, Layer, Pages
from hal.conformance.real.tokens import QWEN, WIDE_FILTERS, check_tokens
from hal.conformance.rig import Rig
from hal.conformance.tokens import random_draw

_LENGTHS = [[1023, 9], [1025, 1024], [2047, 2049], [40, 4200], [5, 300]]


def new_lengths(rig: Rig, layer: Layer, width: int, mask: Mask = CAUSAL) -> None:
    """Attention is captured on padding, as an engine does it, and must then see every needle at any length."""
    pages = Pages(rig, layer, [max(column) for column in zip(*_LENGTHS, strict=True)], graphs=1)
    shortest, seen = max(width, mask.span), rig.put(mask.draw(rig, 2, width))
    queries = rig.put(layer.laid_out(rig.randn(2 * width, layer.heads, layer.size)))
    padding = batch_of([[], []], [shortest] * 2, width, pages.block_size, pages.columns)
    mirror = padding.lengths.clone()
    batch = replace(rig.put(padding), mirror=mirror)
    graph = capture(rig, partial(layer.attend, rig.ops, queries, pages.cache, batch, **seen))
    for lengths in _LENGTHS:
        scene = Scene(rig, layer, pages, [max(length, shortest) for length in lengths], width, mask)
        rewrite((queries, batch, seen), rig.put((scene.queries, scene.batch, scene.seen)))
        mirror.copy_(scene.batch.lengths)
        scene.check("The replay's output", rig.get(graph.replay()))


def new_options(rig: Rig) -> None:
    """The sampler is captured with every request greedy, and replayed with filters that keep thousands of tokens."""
    drawn = partial(random_draw, rig, requests=4, rows=2, size=QWEN)
    static = rig.put(drawn({"temperature": [0]}))
    graph = capture(rig, lambda: rig.ops.sample(*static))
    draw = drawn(WIDE_FILTERS)
    rewrite(static, rig.put(draw))
    check_tokens("The replay's choice of tokens", draw, rig.get(graph.replay()))


def _batch(count: int) -> Step:
    return Step(TARGET, 2, {(count + row) % 130: 2 + (count + 37 * row) % 120 for row in range(count)})


_CASES = [
    *real_variants(
        "graphs/lengths",
        new_lengths,
        {
            "decode": {"layer": Grouped(16, 2, 128), "width": 1},
            "verify": {"layer": Grouped(16, 2, 128), "width": 4},
            "window": {"layer": Grouped(4, 2, 64, window=1500), "width": 4},
            "latent": {"layer": Latent(16), "width": 2},
        },
    ),
    *real_variants(
        "graphs/lengths",
        replays,
        {
            # The three passes of one replay cross the edge.
            "draft-steps": {
                "shapes": {DRAFT: [(2, 1)]},
                "steps": [Step(DRAFT, 1, {0: 1023, 2: 5}), Step(DRAFT, 1, {0: 2047, 2: 1024})],
                "longest": 2100,
            }
        },
    ),
    *real_variants(
        "graphs/batches",
        replays,
        {
            "130-requests": {
                "shapes": {TARGET: [(64, 2), (130, 2)]},
                "steps": [_batch(count) for count in (130, 65, 64, 129)],
                "longest": 128,
            }
        },
    ),
    *real_variants("graphs/replay", new_options, {"sample": {}}),
]
CASES = [guarded(case) for case in _CASES]
