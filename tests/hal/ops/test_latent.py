"""The reference latent attention against ordinary attention, and the cost of its form that knows the lengths."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import hal
from hal.conformance.paged import batch_of
from hal.ops import latent

HEADS, LATENT, TURNING, BLOCK = 3, 6, 2, 4


def scene(lengths, width, columns):
    torch.manual_seed(0)
    tables = (torch.randperm(len(lengths) * columns) + 1).view(-1, columns).tolist()
    queries = torch.randn(HEADS, len(lengths) * width, LATENT + TURNING, dtype=torch.float64)
    cache = torch.randn(1 + len(lengths) * columns, BLOCK, LATENT + TURNING, dtype=torch.float64)
    return *queries.split([LATENT, TURNING], 2), cache, batch_of(tables, lengths, width, BLOCK, columns), 0.3


@pytest.mark.parametrize("scores_at_once", [2**25, 1])
def test_it_is_attention_with_one_kv_head_whose_values_are_its_keys(monkeypatch, scores_at_once):
    monkeypatch.setattr(latent, "SCORES_AT_ONCE", scores_at_once)
    absorbed, turned, cache, batch, scale = arguments = scene([3, 12, 5], 3, 3)
    queries, pages = torch.cat([absorbed, turned], 2).transpose(0, 1).contiguous(), cache[:, :, None]
    expected = hal.Ops().attention(queries, hal.KVCache(pages, pages), batch, scale).view(queries.shape)
    assert_close(hal.Ops().latent_attention(*arguments), expected[..., :LATENT].transpose(0, 1))


@pytest.mark.parametrize("lengths", [[8], [4, 4, 200, 4, 4, 4, 4], [40, 44, 36, 4, 200, 196]])
def test_known_lengths_cost_at_most_twice_their_own_products(lengths):
    arguments = scene(lengths, 2, 500)
    with FlopCounterMode(display=False) as counter:
        actual = latent.attention_by_lengths(*arguments, lengths)
    assert_close(actual, latent.latent_attention(*arguments))
    least = 2 * sum(lengths) * 2 * HEADS * (2 * LATENT + TURNING)
    assert least <= counter.get_total_flops() <= 2 * least
