"""The recurrent and routed kernels on paths that the conformance cases do not reach, and on a card at real sizes."""

import pytest
import torch

import hal
from hal.conformance import Status, recurrent, routed, select
from hal.conformance.case import Case, variants

GPU = torch.cuda.is_available()
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

LAYERS = {
    "conv": {"make": recurrent.conv, "channels": 8192},
    "selective_scan": {"make": recurrent.selective_scan, "channels": 5120, "rank": 160, "size": 16},
    "gated_delta": {"make": recurrent.gated_delta, "heads": 32, "key_heads": 16, "key_size": 128, "value_size": 128},
}
PASSES = {"verify": recurrent.VERIFY, "prompt": {"width": 150, "slots": [2, 5], "kept": [150, 77]}}
DEEPSEEK = {"hidden": 7168, "experts": 256, "count": 8, "groups": 8, "kept_groups": 4, **routed.GROUPED}


def grouping_places_every_pair_once(rig):
    """More pairs than one block of the kernel, with experts of no pair, a whole tile, and most of them."""
    from hal_cuda.kernels import experts

    counts = torch.tensor([0, 16, 1, 0, 2100, 15, 32, 0])
    chosen = torch.arange(8).repeat_interleave(counts)[rig.shuffled(int(counts.sum()))].to(torch.int32)
    order = rig.get(experts.grouped(rig.ops._card, rig.put(chosen), 8, 16))
    live = order >= 0
    rig.same("The pairs", order[live], chosen.argsort(stable=True).int())
    rig.same("Each pair's expert", chosen[order][live], chosen[order[:, :1]].expand_as(order)[live])
    rig.same("Which places are filled", live, live.sort(descending=True).values)


def exact_experts_ignore_other_tokens(rig):
    ops, x = rig.ops.exact(), rig.put(rig.randn(300, 512))
    router = rig.put(hal.Router(rig.randn(8, 512, scale=0.05), 2))
    layer = rig.put(hal.Experts(rig.randn(8, 512, 512, scale=0.05), rig.randn(8, 512, 256, scale=0.05)))
    whole = ops.experts(x, layer, *ops.route(x, router))
    for count in (1, 4, 17):
        part = x[:count]
        rig.same(f"The output of {count} tokens", ops.experts(part, layer, *ops.route(part, router)), whole[:count])


ANYWHERE = [
    Case("experts/grouping", grouping_places_every_pair_once),
    *variants(
        "conv", recurrent.passes, {"ten-taps": {**recurrent.PROMPT, **LAYERS["conv"], "channels": 5, "taps": 10}}
    ),
]
ON_A_CARD = [
    *variants(
        "real",
        recurrent.passes,
        {f"{op}/{name}": sizes | scene for op, sizes in LAYERS.items() for name, scene in PASSES.items()},
        each_dtype=True,
    ),
    *variants(
        "real/route",
        routed.route,
        {"deepseek": {"tokens": 7, **DEEPSEEK}, "prompt": {"tokens": 300, "hidden": 2048, "experts": 70, "count": 2}},
        each_dtype=True,
    ),
    *variants(
        "real/experts",
        routed.experts,
        {"qwen": {"tokens": (1, 16, 17, 70), "hidden": 2048, "inner": 768, "experts": 10, "count": 8}},
        each_dtype=True,
    ),
    Case("exact/experts", exact_experts_ignore_other_tokens, torch.bfloat16),
]


@pytest.mark.parametrize(
    "case", ANYWHERE + (select(ON_A_CARD, "!float64 !/float16") if GPU else []), ids=lambda case: case.name
)
def test_case(case, create):
    result = case.run(create)
    assert result.status is Status.PASSED, result.trace or result.detail
