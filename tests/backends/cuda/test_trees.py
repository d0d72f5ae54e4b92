"""The kernels of block drafters and trees: the conformance cases, and more for the paths that only they have."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from hal.conformance import CASES, Case, Status, candidates, dense, latent, paged, select, trees
from hal.conformance.case import variants
from hal.conformance.masks import BIDIRECTIONAL, Mask

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]

FEATURES = {"bidirectional", "tree", "latent_tree", "candidates"}
SPLIT = {"shape": (4, 1, 16), "block_size": 16, "lengths": lambda _: [330], "width": 9}
ONE_REQUEST = {
    "shape": (32, 8, 128) if GPU else (16, 8, 16),
    "block_size": 16,
    "lengths": lambda _: [700 if GPU else 70],
}
FILTERS = {"temperature": [1, 0.7, 2, 1, 0], "top_p": [0.9, 0.3, 1], "top_k": [0, 40], "min_p": [0, 0, 0, 0.01]}


def exact_attention(rig, **scene):
    rig.ops = rig.ops.exact()
    paged.attention(rig, **scene)


def few_requests(rig, **scene):
    """On a large card they get a tile of their own."""
    rig.ops = type(rig.ops)(replace(rig.ops._card, processors=132))
    paged.attention(rig, **scene)


def one_wave(rig, outputs, fused):
    """Three programs fill this card, and the last one's rows end inside a band."""
    from hal_cuda.kernels import linear

    rig.ops = type(rig.ops)(replace(rig.ops._card, processors=3, hopper=True))
    rig.ops.pack = linear.fold
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(linear, "choose_tile")
        dense.linear(rig, (17, 33, 64), 1000 if GPU else 200, outputs, fused)


def long_rows(rig, **scene):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hal_cuda.kernels.sampling_scores._LONG_ROW", 0)
        candidates.eager(candidates.sampling_scores, rig, **scene)


def a_launch_for_each_layout(rig):
    launches, launch = [], type(rig.ops._card).launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(rig.ops._card), "launch", lambda *args, **more: launches.append(launch(*args, **more)))
        patch.setattr("hal_cuda.kernels.move_entries._MOST_PAGES", 4)
        trees.move_entries(rig, ["grouped", "latent", "grouped", "grouped"], requests=2)
    assert len(launches) == 3  # four and two of the grouped pages, and the latents


OWN = [
    *variants(
        "attention",
        paged.attention,
        {
            "tree-across-splits": {**SPLIT, "mask": Mask(span=80)},
            "tree-window-across-splits": {**SPLIT, "window": 150, "mask": Mask(span=20)},
            "bidirectional-across-splits": {**SPLIT, "width": 20, "window": 140, "mask": BIDIRECTIONAL},
        },
    ),
    *variants("exact", exact_attention, {"bidirectional": {**SPLIT, "window": 100, "mask": BIDIRECTIONAL}}),
    *variants(
        "latent_attention",
        latent.latent_attention,
        {"tree-across-splits": {**SPLIT, "shape": (2, 32, 8), "lengths": lambda _: [100], "mask": Mask(span=40)}},
    ),
    *(
        Case(f"{check.__name__}/{name}", partial(check, **arguments), torch.float16)
        for check, name, arguments in [
            (few_requests, "tree", {**ONE_REQUEST, "width": 33, "mask": Mask(span=33)}),
            (few_requests, "chain", {**ONE_REQUEST, "width": 9}),
            (one_wave, "one-band", {"outputs": 150, "fused": "norm"}),
            (one_wave, "two-bands", {"outputs": 270, "fused": "norm bias gate residual"}),
            (long_rows, "filters", {"options": FILTERS, "shape": (5, 1, 1, 1500)}),
            (long_rows, "ties", {"options": FILTERS, "shape": (3, 1, 1, 90), "kind": "tied"}),
            (long_rows, "nan", {"options": FILTERS, "shape": (2, 2, 1, 90), "kind": "nan"}),
        ]
    ),
    Case("move_entries/launches", a_launch_for_each_layout),
    Case("top_logits/few-chunks", lambda rig: candidates.eager(candidates.top_logits, rig, rows=2, size=90, count=40)),
]
KIT = [case for case in CASES if FEATURES & set(case.features) and FEATURES | {"fp8_cache"} >= set(case.features)]
if not GPU:  # The stand-in has no graphs or bfloat16, and is slow: attention runs in float16 alone.
    SMALL = select(KIT, "ops/ !bfloat16 !float64 !real-")
    KIT = [*select(SMALL, "attention/ !float32 !70-nodes"), *select(SMALL, "!attention/ !/float16")]


@pytest.mark.parametrize("case", KIT + OWN, ids=lambda case: case.name)
def test_case(case, create):
    result = case.run(create)
    assert result.status is Status.PASSED, result.trace or result.detail


def test_exact_mode_drafts_blocks_but_verifies_no_tree(create):
    backend = create()
    assert backend.negotiate_ops(optional=FEATURES)[1] == FEATURES
    assert backend.negotiate_ops(optional=FEATURES, exact=True)[1] & {"bidirectional", "tree"} == {"bidirectional"}
