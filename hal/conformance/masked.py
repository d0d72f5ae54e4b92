"""Cases for attention that is not causal: over a whole block, and under a tree's mask."""

from hal.conformance import fp8_cache, latent, paged
from hal.conformance.case import Case, Table, real_cases, small_cases, variants
from hal.conformance.graphs import guarded
from hal.conformance.masks import BIDIRECTIONAL, Mask
from hal.conformance.paged import GROUPED, edges, past_one_block
from hal.conformance.real import attention, graphs
from hal.conformance.real.pages import FAR, Grouped, Latent

_ODD = {"shape": (7, 1, 24), "block_size": 4}
_PADDED_TREE = {"lengths": edges(7), "width": 7, "padding": 2, "mask": Mask(span=7)}
_WIDE_SPAN = {"lengths": lambda block: [11, block + 11, 2 * block + 9], "width": 3, "mask": Mask(span=11)}
_DEEP_IN_WINDOW = {"lengths": lambda block: [9, 12, 2 * block + 11], "width": 9, "window": 3, "mask": Mask(span=9)}
_LONG = [3100, 1030, 40]

_BLOCKS: Table = {
    "bidirectional-padded": {"lengths": edges(4), "width": 4, "padding": 2},
    "bidirectional-one-row": {"lengths": edges(1), "width": 1},
    "bidirectional-shared-blocks": {"lengths": past_one_block, "width": 4, "shared": True},
    "bidirectional-17-rows": {"lengths": lambda block: [17, block + 30], "width": 17},
    "bidirectional-window": {"lengths": lambda block: [8, 13, 2 * block + 11], "width": 8, "window": 11, "padding": 1},
    "bidirectional-narrow-window": {"lengths": lambda block: [8, block + 9], "width": 8, "window": 3},
    "bidirectional-odd-head-size": {**_ODD, "lengths": edges(3), "width": 3},
}
_TREES: Table = {
    "tree-padded": _PADDED_TREE,
    "tree-one-row": {"lengths": edges(5), "width": 1, "mask": Mask(span=5)},
    "tree-wide-span": _WIDE_SPAN,
    "tree-70-nodes": {"lengths": lambda block: [70, block + 99], "width": 70, "mask": Mask(span=70)},
    "tree-window": {**_WIDE_SPAN, "window": 13},
    "tree-deeper-than-window": _DEEP_IN_WINDOW,
    "tree-odd-head-size": {**_ODD, **_WIDE_SPAN},
}


def _replays(name: str, feature: str, layer: Grouped | Latent, width: int, mask: Mask) -> list[Case]:
    table = {name: {"layer": layer, "width": width, "mask": mask}}
    return [guarded(case) for case in variants("graphs/lengths", graphs.new_lengths, table, features=(feature,))]


CASES = [
    *small_cases("ops/attention", paged.attention, "bidirectional", _BLOCKS, **GROUPED, mask=BIDIRECTIONAL),
    *small_cases("ops/attention", paged.attention, "tree", _TREES, **GROUPED),
    *small_cases(
        "ops/attention",
        fp8_cache.attention,
        "bidirectional fp8_cache",
        {"bidirectional-fp8": {**GROUPED, "lengths": edges(8), "width": 8, "mask": BIDIRECTIONAL}},
    ),
    *small_cases(
        "ops/attention",
        fp8_cache.attention,
        "tree fp8_cache",
        {"tree-fp8": _WIDE_SPAN, "tree-fp8-window": _DEEP_IN_WINDOW},
        **GROUPED,
    ),
    *small_cases(
        "ops/latent_attention",
        latent.latent_attention,
        "latent_tree",
        {"tree-padded": _PADDED_TREE, "tree-wide-span": _WIDE_SPAN},
        shape=(4, 64, 16),
        block_size=16,
    ),
    *small_cases(
        "ops/latent_attention",
        latent.latent_attention,
        "latent_tree split_latent_cache",
        {"tree-split": {**_PADDED_TREE, "shape": (4, 512, 64), "block_size": 16, "split": True}},
    ),
    *real_cases(
        "ops/attention",
        attention.attention,
        "bidirectional",
        {
            "bidirectional": {"layer": Grouped(32, 8, 128), "lengths": _LONG, "width": 16},
            "bidirectional-window": {"layer": Grouped(8, 2, 128, window=2048), "lengths": [4200, 2055], "width": 16},
            "bidirectional-65-rows": {"layer": Grouped(4, 2, 64), "lengths": [2100, 65], "width": 65},
            "bidirectional-70-requests": {"layer": Grouped(4, 2, 64), "lengths": attention.mixed_lengths(70, 8)},
        },
        width=8,
        mask=BIDIRECTIONAL,
    ),
    *real_cases(
        "ops/attention",
        attention.attention,
        "tree",
        {
            "tree": {"layer": Grouped(32, 8, 128), "lengths": _LONG},
            "tree-window": {"layer": Grouped(8, 2, 128, window=2048), "lengths": [4200, 2070]},
            "tree-129-nodes": {"lengths": [2100, 129], "width": 129, "mask": Mask(span=129)},
            "tree-wide-span": {"lengths": [2100, 300], "width": 8, "mask": Mask(span=264)},
            "tree-70-requests": {"lengths": attention.mixed_lengths(70, 9), "width": 9, "mask": Mask(span=9)},
            "tree-far-slots": {"lengths": [300, 77], "slots": 2 * FAR},
        },
        layer=Grouped(4, 2, 64),
        width=33,
        mask=Mask(span=33),
    ),
    *real_cases(
        "ops/latent_attention",
        attention.attention,
        "latent_tree",
        {"tree": {"layer": Latent(16), "lengths": [2100, 1030], "width": 17, "mask": Mask(span=17)}},
    ),
    *_replays("bidirectional", "bidirectional", Grouped(4, 2, 64), 8, BIDIRECTIONAL),
    *_replays("bidirectional-window", "bidirectional", Grouped(4, 2, 64, window=1500), 8, BIDIRECTIONAL),
    *_replays("tree", "tree", Grouped(4, 2, 64), 9, Mask(span=9)),
    *_replays("tree-window", "tree", Grouped(4, 2, 64, window=1500), 4, Mask(span=12)),
    *_replays("tree-latent", "latent_tree", Latent(4, 64, 32), 5, Mask(span=5)),
]
