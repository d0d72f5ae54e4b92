"""The scans and experts trust no index or shape, since they work on raw memory."""

import pytest
import torch

import hal
from hal.conformance import recurrent, routed
from hal.conformance.case import Case, Status

SLOTS, KEPT = torch.tensor([1, 0]), torch.tensor([2, 0])
RULE = hal.DeltaRule(torch.zeros(2), -torch.ones(2), hal.Norm(torch.ones(4), 1e-6))


def create():
    return hal.load_backend("cpu")


@pytest.mark.parametrize(
    "check",
    [
        lambda rig: recurrent.passes(rig, recurrent.selective_scan, **recurrent.PROMPT, channels=150, rank=9, size=16),
        lambda rig: routed.experts(rig, (1, 300), hidden=70, inner=50, experts=9, count=4, residual=True),
    ],
    ids=["scan", "experts"],
)
def test_work_of_several_tasks(check):
    result = Case("tasks", check).run(create)
    assert result.status is Status.PASSED, result.trace


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"slots": torch.tensor([1, 2])}, "not all within a state of 2"),
        ({"slots": torch.tensor([-1, 0])}, "not all within a state of 2"),
        ({"kept": torch.tensor([3, 0])}, r"Cannot keep \[3, 0\] tokens of 2"),
        ({"qkv": torch.ones(3, 16)}, "not equally many"),
        ({"qkv": torch.ones(4, 8)}, "cannot share"),
        ({"gates": torch.ones(4, 8)}, "the gates"),
        ({"state": torch.zeros(2, 2, 4, 4).mT}, "contiguous float32"),
    ],
)
def test_a_scan_refuses_what_would_leave_its_memory(changes, complaint):
    arguments = {"qkv": torch.ones(4, 16), "gates": torch.ones(4, 12), "state": torch.zeros(2, 2, 4, 4)}
    with pytest.raises(hal.HalError, match=complaint):
        create().ops.gated_delta(**arguments | {"layer": RULE, "slots": SLOTS, "kept": KEPT} | changes)


@pytest.mark.parametrize("expert", [-1, 3])
def test_an_expert_out_of_range_is_refused(expert):
    ops = create().ops
    layer = ops.pack_experts(hal.Experts(torch.ones(3, 4, 8), torch.ones(3, 8, 2)))
    with pytest.raises(hal.HalError, match="the layer has 3"):
        ops.experts(torch.ones(1, 8), layer, torch.tensor([[0, expert]], dtype=torch.int32), torch.ones(1, 2))
