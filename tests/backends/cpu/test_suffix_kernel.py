"""What the conformance cases leave out of the CPU's suffix lookup."""

import pytest
import torch

import hal


@pytest.mark.parametrize(("slot", "length"), [(-1, 3), (2, 3), (0, 0), (0, 9)])
def test_an_index_outside_the_tables_is_refused(slot, length):
    tables = torch.zeros(2, 8, dtype=torch.int64), torch.tensor([length] * 2), torch.tensor([slot])
    with pytest.raises(hal.HalError, match="Slots must be among the token table's 2 rows"):
        hal.load_backend("cpu").ops.suffix_lookup(*tables, 3)
