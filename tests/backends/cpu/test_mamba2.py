"""Mamba-2's scan trusts no index or shape, since it works on raw memory."""

from dataclasses import replace

import pytest
import torch

import hal

LAYER = hal.Mamba2(torch.zeros(2), -torch.ones(2), torch.ones(2), hal.Norm(torch.ones(6), 1e-6))
INPUTS = {"xbc": torch.ones(4, 14), "gate": torch.ones(4, 6), "steps": torch.ones(4, 2), "layer": LAYER}
STATE = {"state": torch.zeros(2, 2, 3, 4), "slots": torch.tensor([1, 0]), "kept": torch.tensor([2, 0])}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"slots": torch.tensor([1, 2])}, "not all within a state of 2"),
        ({"xbc": torch.ones(4, 30)}, "cannot share the 3 groups"),
        ({"xbc": torch.ones(4, 15)}, "x, B and C"),
        ({"gate": torch.ones(4, 5)}, "the scan's gate"),
        ({"steps": torch.ones(3, 2)}, "the steps"),
        ({"layer": replace(LAYER, skip=torch.ones(1))}, "the skip"),
        ({"layer": replace(LAYER, norm=hal.Norm(torch.ones(3), 1e-6))}, "a norm's weight"),
    ],
)
def test_it_refuses_what_would_leave_its_memory(changes, complaint):
    with pytest.raises(hal.HalError, match=complaint):
        hal.load_backend("cpu").ops.mamba2_scan(**INPUTS | STATE | changes)
