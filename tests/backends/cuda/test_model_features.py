"""Sinks, soft caps, heads of 512, activations and biases: the kit's cases, and the paths that those do not reach."""

from functools import partial

import pytest
import torch

import hal
from hal.conformance import Case, Status, activations, dense, fp8_cache, paged, quantized, ragged, routed, select
from hal.conformance import softmax as softmax_cases
from hal.conformance.masks import Mask, Softmax
from hal.conformance.quantized import FORMATS
from hal.conformance.ragged import Call
from hal.conformance.real.pages import Grouped

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]

FEATURES = {"sinks", "softcap", "activation", "expert_activation", "expert_bias", "router_bias"}
BOTH = Softmax((6.0, 2.0, 7.5), 4.0)
CLAMPED, GELU = hal.Activation("silu", slope=1.702, limit=1.25, shift=1.0), hal.Activation("gelu_tanh")
GPT_OSS, UNGATED = {"activation": CLAMPED, "biased": True}, {"activation": hal.Activation("relu2"), "gated": False}


def exact(check):
    def in_exact_mode(rig, **keywords):
        rig.ops = rig.ops.exact()
        check(rig, **keywords)

    return in_exact_mode


def patched(check, constants):
    def with_constants(rig, **keywords):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in constants.items():
                patch.setattr(f"hal_cuda.kernels.{name}", value)
            check(rig, **keywords)

    return with_constants


def one_wave(rig, **keywords):
    from hal_cuda.kernels import linear, one_wave

    rig.cleanup.callback(vars(rig.ops).pop, "pack")
    rig.ops.pack = linear.fold
    patched(dense.linear, {"one_wave.choose_tile": lambda *_: one_wave.Tile(128, 64, 3)})(rig, **keywords)


def cases(table, dtypes):
    return [
        Case(f"{name}/{str(dtype).removeprefix('torch.')}", partial(check, **keywords), dtype)
        for name, (check, keywords) in table.items()
        for dtype in dtypes
    ]


SPLIT = {"shape": (3, 1, 32), "block_size": 16, "lengths": lambda _: [2, 400], "width": 2, "softmax": BOTH}
WIDE = {"shape": (2, 1, 512), "block_size": 16, "lengths": lambda _: [3, 70], "width": 3}
SPLIT_CHUNKS = patched(ragged.attention, {"pieces._FEWEST_KEYS": 64})
CHUNKS = Call([(3, 300), (20, 30)], (3, 2))
CROWD = {"tokens": (50,), "hidden": 72, "inner": 40, "experts": 4, "count": 2}
IN_PARTS = {"quantized.experts.SCRATCH_BYTES": 2 * 2 * 32 * 128, "quantized.experts._MOST_UNEXPANDED": 0}
ANYWHERE = {
    "attention/splits": (paged.attention, SPLIT),
    "attention/exact-first-split-empty": (exact(paged.attention), {**SPLIT, "window": 100}),
    "attention/ragged-splits": (SPLIT_CHUNKS, {"layer": Grouped(3, 1, 64, softmax=BOTH), "call": CHUNKS}),
    "attention/512-tree": (paged.attention, {**WIDE, "mask": Mask(span=3)}),
    "attention/320-ragged": (SPLIT_CHUNKS, {"layer": Grouped(2, 1, 320, softmax=BOTH), "call": CHUNKS}),
    "rope_cache/512": (paged.rope_cache, {**WIDE, "normed": True}),
    "linear/one-wave": (
        one_wave,
        {"tokens": (17,), "inputs": 128, "outputs": 110, "fused": "norm bias gate", "activation": CLAMPED},
    ),
    "linear/exact": (exact(dense.linear), {"tokens": (3,), "inputs": 64, "outputs": 40, "activation": GELU}),
    "experts/crowded-ungated": (routed.experts, {**CROWD, **UNGATED, "biased": True}),
    "experts/expanded-in-parts": (
        patched(quantized.experts, IN_PARTS),
        {"weights": FORMATS["mxfp4"], "tokens": (9,), "hidden": 128, "inner": 32, "experts": 5, **GPT_OSS},
    ),
}
MANY = {"tokens": (1, 3, 20, 400), "experts": 4}
LONG_CHUNKS = Call([(300, 300), (7, 5000), (200, 900)], (3, 2))
ON_A_CARD = {
    **{
        f"attention/ragged-{size}": (
            ragged.attention,
            {"layer": Grouped(8, 2, size, softmax=BOTH), "call": LONG_CHUNKS},
        )
        for size in (64, 128, 256, 512)
    },
    "attention/512-exact": (exact(paged.attention), {**WIDE, "softmax": BOTH}),
    "attention/512-fp8": (fp8_cache.attention, WIDE),
    "attention/512-fp8-ragged": (fp8_cache.attention, {**WIDE, "ragged": True, "softmax": BOTH}),
    "route/22-of-512": (routed.route, {"tokens": 5, "hidden": 64, "experts": 512, "count": 22, "sigmoid": True}),
    "experts/exact": (exact(routed.experts), {**CROWD, **GPT_OSS}),
    "experts/gemma": (routed.experts, {**MANY, "hidden": 2816, "inner": 704, "count": 2, "activation": GELU}),
    "experts/nemotron": (routed.experts, {**MANY, "hidden": 2688, "inner": 1856, "count": 2, **UNGATED}),
    **{
        f"experts/{name}-{inner}": (
            quantized.experts,
            {**MANY, "weights": FORMATS[name], "hidden": hidden, "inner": inner, **keywords},
        )
        for name, hidden, inner, keywords in [
            ("mxfp4", 2880, 1440, GPT_OSS),
            ("mxfp4", 2880, 720, GPT_OSS),
            ("nvfp4", 2688, 1856, UNGATED),
            ("fp8", 2688, 1856, UNGATED),
            ("nvfp4", 2816, 704, {"activation": GELU}),
        ]
    },
}
KIT = softmax_cases.CASES + activations.CASES
if GPU:  # Codes are expanded for the other dtypes.
    KIT = [case for case in KIT if "quantized" not in case.features or case.dtype in (torch.float16, torch.bfloat16)]
    ALL = select(KIT, "!float64") + cases(ANYWHERE | ON_A_CARD, [torch.float16, torch.bfloat16])
else:  # The stand-in is slow, and each variant of the C++ kernels takes g++ a second.
    SMALL = select(KIT, "ops/ /float16 !-ragged !-bidirectional !-window !experts/bias/ !-decode")
    ALL = [case for case in SMALL if "quantized" not in case.features] + cases(ANYWHERE, [torch.float16])
    ALL += cases(
        {
            f"experts/{name}": (
                quantized.experts,
                {"tokens": (1,), "hidden": 32, "inner": 32, "experts": 3, **keywords},
            )
            for name, keywords in {
                "mxfp4-clamped": {"weights": FORMATS["mxfp4"], **GPT_OSS},
                "nvfp4-ungated": {"weights": FORMATS["nvfp4"], **UNGATED},
            }.items()
        },
        [torch.float16],
    )


@pytest.mark.parametrize("case", ALL, ids=lambda case: case.name)
def test_case(case, create):
    result = case.run(create)
    if result.status is Status.UNSUPPORTED and "g++" in result.detail:
        pytest.skip(result.detail)
    assert result.status is Status.PASSED, result.trace or result.detail


@pytest.mark.parametrize("is_exact", [False, True])
def test_no_feature_falls_to_the_reference(create, is_exact):
    from hal.ops.features import lacking

    ops = create().ops
    assert lacking(ops.exact() if is_exact else ops, FEATURES) == {}
