"""Rounding as weights load, against what each kind of code can hold."""

import pytest
import torch

from hal.ops.quantized import narrowed
from specdec.models.checkpoint.codes import Scheme
from specdec.models.matrices import quantizers
from specdec.models.matrices.quantizers import quantize, scheme_for


def weight(*shape):
    """Its rows differ a thousandfold in size."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.logspace(-3, 0, shape[-2])[:, None]


@pytest.mark.parametrize(
    ("scheme", "most"),
    [
        (scheme_for("int8", 256), 0.011),
        (scheme_for("fp8", 256), 0.032),
        (scheme_for("int4", 256), 0.14),
        (Scheme("int5", 32, offsets=True), 0.05),
        (Scheme("int6", 16), 0.025),
        (Scheme("e2m1", 16), 0.12),
        (Scheme("e4m3", 100), 0.032),
    ],
)
def test_every_rows_error_is_that_of_its_bits(scheme, most):
    original = weight(2, 24, 256)
    error = (quantize(original, scheme).expanded(scheme) - original).norm(dim=-1) / original.norm(dim=-1)
    assert most / 3 < error.min() <= error.max() < most


@pytest.mark.parametrize(("inputs", "group"), [(4096, 128), (576, 64), (96, 32), (48, None)])
def test_int4_takes_the_largest_group_that_divides_the_inputs(inputs, group):
    assert scheme_for("int4", inputs) == (group and Scheme("int4", group))


def test_int4_scales_fit_16_bits_and_each_groups_largest_weight_is_kept():
    original, scheme = weight(64, 512), scheme_for("int4", 512)
    codes = quantize(original, scheme)
    factors, scales, _ = narrowed(codes.quantization(scheme, torch.float16))
    assert torch.equal(factors * scales, codes.scales)
    assert (codes.codes.min(), codes.codes.max()) == (-8, 7)
    largest = [each.unflatten(1, (-1, 128)).abs().amax(-1) for each in (codes.expanded(scheme), original)]
    torch.testing.assert_close(*largest, rtol=2**-8, atol=0)


@pytest.mark.parametrize("mode", quantizers.MODES)
def test_a_rows_codes_depend_on_no_other_row(mode, monkeypatch):
    original, scheme = weight(24, 128), scheme_for(mode, 128)
    whole = quantize(original, scheme)
    monkeypatch.setattr(quantizers, "_AT_ONCE_ON_HOST", 3 * 128)
    part = quantize(original[7:], scheme)
    assert torch.equal(part.codes, whole.codes[7:])
    assert torch.equal(part.scales, whole.scales[7:])


@pytest.mark.parametrize("mode", quantizers.MODES)
def test_zeros_stay_zeros_and_damage_is_not_hidden(mode):
    original, scheme = torch.zeros(3, 32), scheme_for(mode, 32)
    original[1, 5], original[2, 5] = torch.nan, torch.inf
    zeros, *damaged = quantize(original, scheme).expanded(scheme)
    assert not zeros.any()
    assert not any(row[5].isfinite() for row in damaged)
