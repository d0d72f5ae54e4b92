"""The conformance cases, and more of their kind for the paths that only these kernels have."""

from dataclasses import replace

import pytest
import torch

import hal
from hal.conformance import CASES, Status, dense, latent, paged, select, tokens
from hal.conformance.case import Case, variants
from hal.conformance.rig import REFERENCE, widened
from hal.ops import sampling

GPU = torch.cuda.is_available()
# The interpreter computes masked lanes with NumPy, which warns of what the kernels then discard.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]


def tiled_linear(rig, **tile):
    """Every tile shape at sizes that end inside a tile, with everything fused."""
    from hal_cuda.kernels import linear

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "choose_tile", lambda *_: linear.Tile(depth=32, stages=3, **tile))
        rig.cleanup.callback(vars(rig.ops).pop, "pack")
        rig.ops.pack = linear.fold
        dense.linear(rig, (1, tile["tokens"]), 200, 37, "norm bias gate residual")


def tied_head_is_not_copied(rig):
    weight = rig.put(rig.randn(8, 16))
    assert rig.ops.pack(hal.Linear(weight)).weight is weight


def noise_is_the_references(rig):
    """With level logits the noise alone decides, here at the far ends of seeds and output indices."""
    state = tokens.random_state(rig, {}, 2500)
    ends = torch.tensor([0, 2**31, 2**32 - 1])
    state = replace(state, seed_low=ends.repeat(3), seed_high=ends.repeat_interleave(3), lengths=state.lengths + 2**20)
    slots, pending = torch.arange(tokens.SLOTS), torch.zeros(tokens.SLOTS, 0, dtype=torch.int64)
    actual = rig.ops.sample(*rig.put((torch.zeros(tokens.SLOTS, 1, 2500), state, slots, pending)))
    index = state.lengths - state.prompt_lengths
    bits = sampling.noise_bits(state.seed_low[:, None], state.seed_high[:, None], index[:, None], torch.arange(2500))
    rig.same("The noisiest token", actual, bits.argmax(1, keepdim=True))


def far_blocks(rig):
    """Blocks more than 2**31 elements into the cache. Only the pages that are touched take host memory."""
    blocks = 2**31 // (16 * 64) + 2
    pages = torch.empty(blocks, 16, 1, 64, dtype=rig.dtype, device=rig.backend.device)
    cache = hal.KVCache(pages[..., :32], pages[..., 32:])
    small = REFERENCE.new_cache((2, 16, 1, 32), torch.float64, "cpu")
    near, far = (paged.batch_of([[block]], [5], 5, 16, 1) for block in (1, blocks - 1))
    qkv, rotary = rig.randn(5, 4 * 32), paged.random_rotary(rig, 5, 32)
    expected = REFERENCE.attention(REFERENCE.rope_cache(widened(qkv), rotary, small, near), small, near, 0.25)
    qkv, rotary, far = rig.put((qkv, rotary, far))
    actual = rig.ops.attention(rig.ops.rope_cache(qkv, rotary, cache, far), cache, far, 0.25)
    rig.close_to("The output", actual, expected)
    rig.close_to("The last block", cache.keys[-1, :5], small.keys[1, :5])


def scene(shape, block_size, lengths, width, **more):
    return {"shape": shape, "block_size": block_size, "lengths": lambda _: lengths, "width": width, **more}


SCENES = {
    "head-8-block-1": scene((2, 1, 8), 1, [3, 70], 3),
    "head-80-group-20": scene((20, 1, 80), 128, [4, 200], 4),
    "head-96-block-5": scene((3, 1, 96), 5, [133], 2),
    "head-256": scene((4, 1, 256), 16, [140], 5),
}
WINDOWS = {
    "empty-splits": scene((4, 1, 16), 16, [2, 600], 2),
    "split-window": scene((4, 1, 32), 4, [600], 4, window=200),
    "window-of-one": scene((1, 1, 32), 4, [90], 40, window=1),
    "split-prompt": scene((1, 1, 32), 16, [300], 150),
    "many-prompt-tiles": scene((8, 2, 32), 16, [170], 150),
}
FILTERS = {"top_k": [2, 5, 300, 0, 8000], "top_p": [0.5, 1, 0.2], "min_p": [0, 0, 0, 0.2]}
REAL_SIZES = [
    *variants(
        "real/linear",
        dense.linear,
        {
            f"{inputs}-{outputs}": {
                "tokens": (1, 4, 7, 16, 30, 33),
                "inputs": inputs,
                "outputs": outputs,
                "fused": fused,
            }
            for inputs, outputs, fused in [
                (4096, 6144, "norm"),
                (2048, 8192, "norm gate"),
                (8192, 2048, "residual"),
                (256, 65541, ""),
            ]
        },
        each_dtype=True,
    ),
    *variants(
        "real/attention",
        paged.attention,
        {"verify": scene((32, 8, 128), 16, [9000], 4), "prompt": scene((32, 8, 128), 16, [700], 600)},
        each_dtype=True,
    ),
    *variants(
        "real/latent_attention",
        latent.latent_attention,
        {
            "verify": scene((128, 512, 64), 16, [5000], 4),
            "sharded-batch": scene((16, 512, 64), 16, [3, 700, 129, 64], 3, padding=2),
            "prompt": scene((128, 512, 64), 16, [150], 100),
        },
        each_dtype=True,
    ),
    *variants("real/sample", tokens.sample, {"mixed": {"options": tokens.MIXED, "size": 151936}}, each_dtype=True),
]
OWN = [
    *variants(
        "linear",
        tiled_linear,
        {f"slices-{slices}": {"rows": 64 // slices, "tokens": 16 // slices, "slices": slices} for slices in (1, 2, 4)},
        each_dtype=True,
    ),
    *variants("rope_cache", paged.rope_cache, {name: {**row, "normed": True} for name, row in SCENES.items()}),
    *variants("attention", paged.attention, SCENES | WINDOWS, each_dtype=True),
    *variants(
        "sample",
        tokens.sample,
        {
            "parts": {"options": FILTERS, "rows": 1, "size": 9001},
            "tied-parts": {"options": FILTERS, "rows": 1, "size": 5000, "tied": True},
            "long-parts": {"options": {"top_k": [9]}, "requests": 1, "rows": 1, "size": 2**17 + 5},
        },
    ),
    *variants(
        "latent_attention",
        latent.latent_attention,
        {"empty-splits": scene((4, 32, 8), 1, [2, 400], 2), "wide-tiles": scene((20, 32, 8), 16, [70], 9)},
        each_dtype=True,
    ),
    Case("pack/tied-head", tied_head_is_not_copied),
    Case("sample/noise", noise_is_the_references),
    Case("attention/far-blocks", far_blocks, torch.float16),
]
DECLARED = [case for case in CASES if {"ragged", "expanded_attention", "fp8_cache"}.issuperset(case.features)]
ALL = [*DECLARED, *select(OWN + REAL_SIZES, "!float64")]
if not GPU:  # The stand-in has no graphs, and is slow: the long attention cases run in float16 alone.
    ALL = [
        *select(DECLARED, "ops/ !bfloat16 !real- !rope_cache/fp8"),  # It rounds to e4m3 wrongly at powers of two.
        *select(OWN, "!attention/ !bfloat16 !float64"),
        *select(OWN, "attention/ /float16"),
        *select(OWN, "attention/far-blocks"),
    ]


@pytest.mark.parametrize("case", ALL, ids=lambda case: case.name)
def test_case(case, create):
    result = case.run(create)
    assert result.status is Status.PASSED, result.trace or result.detail
