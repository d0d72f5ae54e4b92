"""The kernels of block drafters and trees: the conformance cases, and more for the paths that only they have."""

import pytest
import torch

from hal.conformance import CASES, Case, Status, candidates, latent, paged, select, trees
from hal.conformance.case import variants
from hal.conformance.masks import BIDIRECTIONAL, Mask

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]

FEATURES = {"bidirectional", "tree", "latent_tree", "candidates"}
SPLIT = {"shape": (4, 1, 16), "block_size": 16, "lengths": lambda _: [330], "width": 9}


def exact_attention(rig, **scene):
    rig.ops = rig.ops.exact()
    paged.attention(rig, **scene)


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
