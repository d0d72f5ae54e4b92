"""Kernels whose one fault shows only at real sizes: the case that catches each, and the small cases that do not."""

from dataclasses import replace

import pytest
import torch

import hal
from examples.acme.hal_acme import Acme, AcmeOps
from hal.conformance.real import needles
from hal.ops import sampling
from tests.support.kit import failures, with_kernel

SOUND = hal.Ops()
FILTER = sampling._filter


def slots_in_16_bits(qkv, rotary, cache, batch, norms):
    return SOUND.rope_cache(qkv, rotary, cache, replace(batch, cache_slots=batch.cache_slots % 2**16), norms)


def latent_slots_in_16_bits(queries, rows, rotary, norm, cache, batch):
    return SOUND.latent_cache(queries, rows, rotary, norm, cache, replace(batch, cache_slots=batch.cache_slots % 2**16))


def also_writes_at_16_bits(qkv, rotary, cache, batch, norms):
    slots_in_16_bits(qkv, rotary, cache, batch, norms)
    return SOUND.rope_cache(qkv, rotary, cache, batch, norms)


def last_2048_keys(queries, cache, batch, scale, window):
    return SOUND.attention(queries, cache, batch, scale, window or 2048)


def block_ids_in_16_bits(queries, cache, batch, scale, window):
    return SOUND.attention(queries, cache, replace(batch, block_table=batch.block_table % 2**16), scale, window)


def latent_block_ids_in_16_bits(absorbed, turned, cache, batch, scale):
    return SOUND.latent_attention(absorbed, turned, cache, replace(batch, block_table=batch.block_table % 2**16), scale)


def lengths_in_15_bits(queries, cache, batch, scale, window):
    return SOUND.attention(queries, cache, replace(batch, lengths=batch.lengths % 2**15), scale, window)


def parts_merged_by_their_mean(queries, cache, batch, scale, window):
    """Past 1,024 keys the first 1,024 are a part of their own, and the two parts' softmax sums are ignored."""
    if batch.lengths.min() <= 1024:
        return SOUND.attention(queries, cache, batch, scale, window)
    blocks = 1024 // cache.keys.shape[1]
    early = replace(batch, lengths=torch.full_like(batch.lengths, 1024))
    late = replace(batch, block_table=batch.block_table[:, blocks:], lengths=batch.lengths - 1024)
    return sum(SOUND.attention(queries, cache, part, scale, window) for part in (early, late)) / 2


def requests_past_the_64th_dropped(queries, cache, batch, scale, window):
    output = SOUND.attention(queries, cache, batch, scale, window)
    output[64 * batch.width :] = 0
    return output


def channels_past_128_ignored(queries, cache, batch, scale, window):
    return SOUND.attention(queries * (torch.arange(queries.shape[2]) < 128), cache, batch, scale, window)


def token_ids_in_16_bits(*arguments):
    return SOUND.sample(*arguments) % 2**16


def last_tile_of_a_long_row_skipped(logits, *rest):
    """Rows past 16,384 columns take another path, which forgets the tile that is not full."""
    size = logits.shape[2]
    skipped = torch.arange(size) >= (size // 128 * 128 if size > 16384 else size)
    return SOUND.sample(logits.masked_fill(skipped, -torch.inf), *rest)


def top_k_capped_at_1024(logits, state, *rest):
    return SOUND.sample(logits, replace(state, top_k=state.top_k.clamp(max=1024)), *rest)


def top_p_among_1024_candidates(*arguments):
    def capped(scores, min_p, top_k, top_p):
        kept = FILTER(scores, min_p, top_k, top_p)
        return FILTER(kept, min_p * 0, torch.where(top_p < 1, 1024, 0), top_p * 0 + 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "_filter", capped)
        return SOUND.sample(*arguments)


def sampler_slots_in_8_bits(logits, state, slots, *rest):
    return SOUND.sample(logits, state, slots % 256, *rest)


def history_in_16_bits(tokens, *rest):
    return SOUND.lookup(tokens % 2**16, *rest)


def expert_ids_in_8_signed_bits(x, router):
    chosen, shares = SOUND.route(x, router)
    return chosen.to(torch.int8).to(torch.int32), shares


def state_advanced_by_one_chunk(qkv, gates, layer, state, slots, kept):
    return SOUND.gated_delta(qkv, gates, layer, state, slots, None if kept is None else kept.clamp(max=64))


def inputs_past_16384_ignored(x, layer, residual):
    return SOUND.linear(x * (torch.arange(x.shape[1]) < 16384), layer, residual)


FAULTS = [
    (slots_in_16_bits, "rope_cache/real-far-slots", "at the written slots"),
    (also_writes_at_16_bits, "rope_cache/real-far-slots", "also wrote to cache slots"),
    (latent_slots_in_16_bits, "latent_cache/real-far-blocks", "at the written slots"),
    (last_2048_keys, "attention/real-decode", "request 0, of length 3100"),
    (block_ids_in_16_bits, "attention/real-far-blocks", "request 0"),
    (latent_block_ids_in_16_bits, "latent_attention/real-far-blocks", "request 0"),
    (lengths_in_15_bits, "attention/real-33k-keys", "request 0, of length 33000"),
    (parts_merged_by_their_mean, "attention/real-decode", "request 0, of length 3100"),
    (requests_past_the_64th_dropped, "attention/real-256-requests", "request 64,"),
    (channels_past_128_ignored, "attention/real-head-256", "request 0"),
    (token_ids_in_16_bits, "sample/real-greedy", "The choice of tokens"),
    (last_tile_of_a_long_row_skipped, "sample/real-greedy", "151664"),
    (top_k_capped_at_1024, "sample/real-top-k", "The choice of tokens"),
    (top_p_among_1024_candidates, "sample/real-top-p", "The choice of tokens"),
    (sampler_slots_in_8_bits, "sample/real-260-requests", "The choice of tokens"),
    (history_in_16_bits, "lookup/real-70k-tokens", "The draft"),
    (expert_ids_in_8_signed_bits, "route/real-256-in-groups", "The choice"),
    (state_advanced_by_one_chunk, "gated_delta/real-prompt", "The output of the kept tokens"),
    (inputs_past_16384_ignored, "linear/real-down", "The product"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "case", "complaint"), FAULTS)
def test_it_is_caught_in_each_dtype_and_by_no_small_case(kernel, case, complaint):
    op = case.partition("/")[0]
    found = failures(with_kernel(op, kernel), f"ops/{case}")
    assert complaint in found[f"ops/{case}"]
    assert op == "lookup" or complaint in found[f"ops/{case}/bfloat16"]
    assert not failures(with_kernel(op, kernel), f"ops/{op}/ !real-")


class AlgorithmChosenAtCapture(Acme):
    """A graph that was captured on short requests keeps a kernel that ends at 1,024 keys."""

    def capture(self, fn, params=None, eager_ops=()):
        def short(queries, cache, batch, scale, window=None):
            return AcmeOps().attention(queries, cache, batch, scale, window or 1024)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.ops, "attention", short)
            return super().capture(fn, params, eager_ops)


@pytest.mark.slow
def test_a_graph_that_keeps_the_short_algorithm_is_caught_and_by_no_small_case():
    found = failures(AlgorithmChosenAtCapture, "graphs/lengths/real- !window !latent")
    assert "of length 1025" in found["graphs/lengths/real-decode/bfloat16"]
    assert "at lengths [1023, 5]" in found["graphs/lengths/real-draft-steps"]
    assert not failures(AlgorithmChosenAtCapture, "graphs/ !real-")


@pytest.mark.parametrize("dropped", [0, 1023, 1024, 16500, 32767, 32768, 32999])
def test_one_wrong_value_among_33000_shows_even_in_bfloat16(dropped):
    def attention(queries, cache, batch, scale, window):
        values = cache.values.clone()
        values[batch.block_table[0, dropped // 16], dropped % 16] = 0
        return SOUND.attention(queries, hal.KVCache(cache.keys, values), batch, scale, window)

    (complaint,) = failures(with_kernel("attention", attention), "ops/attention/real-33k-keys/bfloat16").values()
    assert "request 0, of length 33000" in complaint


def test_needles_lie_on_both_sides_of_a_windows_edge():
    assert {2096, 2097, 2099, 2100} <= set(needles.positions(length=3100, width=4, window=1000))
