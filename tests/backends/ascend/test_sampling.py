"""The sampler's filters and noise, against the reference's."""

import pytest
import torch

import hal
from hal.ops import sampling
from tests.support.published import VOCABULARY

FILTERS = [  # min_p, top_k, top_p
    (0, 0, 1),
    (0, 1, 1),
    (0, 20, 0.95),
    (0, 1025, 1),
    (0, 4097, 0.8),
    (0, 90_000, 0.6),
    (0, 2**40, 0.3),
    (0, 0, 1e-30),
    (0, 0, 0.9),
    (1e-3, 0, 0.99),
    (0.5, 7, 0.5),
]
ROWS = {
    "normal": lambda x: 2 * x,
    "nearly flat": lambda x: x / 100,
    "bfloat16": lambda x: (x + 4).bfloat16().double(),
    "few values": lambda x: x.round(),
    "all equal": torch.zeros_like,
    "falling": lambda x: x.sort(descending=True).values,
    "periodic": lambda x: x + 5 * (torch.arange(len(x)) % 16 == 3),
    "mostly banned": lambda x: x.masked_fill(torch.arange(len(x)) % 8 > 0, -torch.inf),
    "one stands out": lambda x: x.index_fill(0, torch.tensor([len(x) - 1]), 13),
}


@pytest.mark.parametrize(("name", "size"), [*((name, VOCABULARY) for name in ROWS), ("normal", 3), ("normal", 4801)])
def test_the_filters_keep_exactly_the_references_tokens(npu, name, size):
    """On the host in float64, where no rounding hides a miss by one token."""
    from hal_ascend.filters import filtered

    row = ROWS[name](torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(size)))
    scores = row.expand(len(FILTERS), 1, size)
    min_p, top_k, top_p = (torch.tensor(each).view(-1, 1, 1) for each in zip(*FILTERS, strict=True))
    assert torch.equal(filtered(scores, min_p, top_k, top_p), sampling._filter(scores, min_p, top_k, top_p))


def test_narrow_noise_is_the_references(npu):
    from hal_ascend.noise import narrow_noise_bits

    inputs = torch.randint(2**32, (4, 10_000), generator=torch.Generator().manual_seed(0))
    assert torch.equal(narrow_noise_bits(*inputs.to("npu")).cpu().long(), sampling.noise_bits(*inputs))


def test_int32_products_that_saturate_leave_the_noise_in_int64(npu):
    from hal_ascend import noise

    device = hal.load_backend("ascend").device
    assert noise.choose_noise(device) is noise.narrow_noise_bits
    npu.faulty[torch.ops.aten.mul.Tensor] = lambda a, b: (a.long() * b).clamp(max=torch.iinfo(a.dtype).max)
    assert noise.choose_noise(device) is sampling.noise_bits
