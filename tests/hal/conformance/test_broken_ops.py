"""Kernels with one fault each, and the case that catches it."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import hal
from hal.ops import sampling
from tests.support.kit import failures, with_kernel

SOUND = hal.Ops()


def complaint_of(case, kernel):
    """What `case` says of a backend that has `kernel` for the case's op."""
    return failures(with_kernel(case.partition("/")[0], kernel), f"ops/{case}")[f"ops/{case}"]


def no_causal_mask(queries, cache, batch, scale, window):
    table, lengths = (x.repeat_interleave(batch.width, 0) for x in (batch.block_table, batch.lengths))
    return SOUND.attention(queries, cache, replace(batch, width=1, block_table=table, lengths=lengths), scale, window)


def window_one_too_wide(queries, cache, batch, scale, window):
    return SOUND.attention(queries, cache, batch, scale, window and window + 1)


def hidden_values_times_zero(queries, cache, batch, scale, window):
    tails = cache.values[batch.block_table[:, 0]].sum((1, 2, 3)).repeat_interleave(batch.width)
    return SOUND.attention(queries, cache, batch, scale, window) + 0 * tails[:, None]


def turned_channels_ignored(absorbed, turned, *rest):
    return SOUND.latent_attention(absorbed, turned * 0, *rest)


def hidden_latents_times_zero(absorbed, turned, cache, batch, scale):
    tails = cache[batch.block_table[:, 0]].sum((1, 2)).repeat_interleave(batch.width)
    return SOUND.latent_attention(absorbed, turned, cache, batch, scale) + 0 * tails[:, None]


def latent_gain_dropped(queries, rows, rotary, norm, *rest):
    return SOUND.latent_cache(queries, rows, rotary, replace(norm, weight=torch.ones_like(norm.weight)), *rest)


def kv_heads_tiled(queries, cache, batch, scale, window):
    tiled = (pages.repeat(1, 1, queries.shape[1] // pages.shape[2], 1) for pages in (cache.keys, cache.values))
    return SOUND.attention(queries, hal.KVCache(*tiled), batch, scale, window)


def blocks_taken_as_consecutive(queries, cache, batch, scale, window):
    table = (batch.block_table[:, :1] + torch.arange(batch.block_table.shape[1])) % len(cache.keys)
    return SOUND.attention(queries, cache, replace(batch, block_table=table), scale, window)


def turns_backwards(qkv, rotary, cache, batch, norms):
    cos, sin = rotary.chunk(2, -1)
    return SOUND.rope_cache(qkv, torch.cat([cos, -sin], -1), cache, batch, norms)


def partial_rotary_pairs_across_the_head(qkv, rotary, cache, batch, norms):
    cos, sin = rotary.chunk(2, -1)
    spare = (0, cache.keys.shape[-1] // 2 - cos.shape[-1])
    full = torch.cat([functional.pad(cos, spare, value=1), functional.pad(sin, spare)], -1)
    return SOUND.rope_cache(qkv, full, cache, batch, norms)


def keys_get_the_query_norm(qkv, rotary, cache, batch, norms):
    return SOUND.rope_cache(qkv, rotary, cache, batch, norms and (norms[0], norms[0]))


def padding_goes_to_slot_minus_one(qkv, rotary, cache, batch, norms):
    slots = batch.cache_slots.masked_fill(batch.cache_slots < cache.keys.shape[1], -1)
    return SOUND.rope_cache(qkv, rotary, cache, replace(batch, cache_slots=slots), norms)


def adds_into_the_residual(x, layer, residual):
    y = SOUND.linear(x, layer)
    return y if residual is None else residual.add_(y).clone()


def multiplies_in_bfloat16(x, layer, residual):
    return SOUND.linear(x.bfloat16().to(x.dtype), layer, residual)


def squares_in_the_input_dtype(x, norm):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def eps_outside_the_root(x, norm):
    return x / (x.square().mean(-1, keepdim=True).sqrt() + norm.eps) * norm.weight


def overflowing_sigmoid(x):
    gate, up = x.chunk(2, -1)
    return gate * gate.exp() / (1 + gate.exp()) * up


def strided_result(x):
    return SOUND.swiglu(x).T.contiguous().T


def conv_keeps_rejected_tokens(x, layer, state, slots, kept):
    return SOUND.conv(x, layer, state, slots, None if kept is None else (kept > 0) * (len(x) // len(slots)))


def scan_advances_while_verifying(x, gate, selection, layer, state, slots, kept):
    return SOUND.selective_scan(x, gate, selection, layer, state, slots, torch.full_like(slots, len(x) // len(slots)))


def delta_padding_in_the_last_slot(qkv, gates, layer, state, slots, kept):
    return SOUND.gated_delta(qkv, gates, layer, state, slots.where(slots > 0, -1), kept)


def groups_ignored(x, router):
    return SOUND.route(x, replace(router, groups=1, kept_groups=1))


def shares_in_the_wrong_order(x, layer, chosen, shares, residual):
    return SOUND.experts(x, layer, chosen, shares.flip(1), residual)


def pending_tokens_unpenalised(logits, state, slots, pending, vocabulary):
    return SOUND.sample(logits, state, slots, torch.full_like(pending, -1), vocabulary)


def noise_by_column(logits, state, slots, pending, vocabulary):
    if vocabulary is None:
        return SOUND.sample(logits, state, slots, pending)
    tables = {name: getattr(state, name)[:, vocabulary] for name in ("counts", "flags", "bias")}
    columns = (pending[..., None] == vocabulary).int().argmax(-1)
    return vocabulary[SOUND.sample(logits, replace(state, **tables), slots, columns)]


def last_of_equal_scores(logits, state, slots, pending, vocabulary):
    return SOUND.sample(logits.flip(-1), state, slots, pending, torch.arange(logits.shape[-1]).flip(0))


def nan_gives_minus_one(logits, state, slots, pending):
    return SOUND.sample(logits, state, slots, pending).masked_fill(logits.isnan().all(-1), -1)


def matches_too_short(tokens, lengths, slots, count, shortest, longest):
    return SOUND.lookup(tokens, lengths, slots, count, shortest - 1, longest)


def longest_match_not_preferred(tokens, lengths, slots, count, shortest, longest):
    return SOUND.lookup(tokens, lengths, slots, count, shortest, shortest)


@pytest.mark.parametrize(
    ("kernel", "case", "complaint"),
    [
        (no_causal_mask, "attention/verify-padded/bfloat16", "The output of request 0"),
        (window_one_too_wide, "attention/window/bfloat16", "The output of request 1"),
        (hidden_values_times_zero, "attention/decode/float32", "it is nan"),
        (kv_heads_tiled, "attention/decode/bfloat16", "The output of request 0"),
        (blocks_taken_as_consecutive, "attention/decode-long/bfloat16", "The output of request 0"),
        (turns_backwards, "rope_cache/decode-one/bfloat16", "The query tensor"),
        (partial_rotary_pairs_across_the_head, "rope_cache/partial-rotary/bfloat16", "The query tensor"),
        (keys_get_the_query_norm, "rope_cache/prompt-qk-norm/bfloat16", "keys at the written slots"),
        (padding_goes_to_slot_minus_one, "rope_cache/verify-padded/float32", "outside the written slots"),
        (adds_into_the_residual, "linear/residual/float32", "changed its input"),
        (multiplies_in_bfloat16, "linear/plain/float32", "The product"),
        (squares_in_the_input_dtype, "rms_norm/odd-large-values/float16", "The norm"),
        (eps_outside_the_root, "rms_norm/one-row-large-eps/bfloat16", "The norm"),
        (overflowing_sigmoid, "swiglu/odd-large-values/float32", "The activation"),
        (strided_result, "swiglu/odd-large-values/float32", "not contiguous"),
        (conv_keeps_rejected_tokens, "conv/odd-verify/bfloat16", "The state of slot"),
        (scan_advances_while_verifying, "selective_scan/odd-verify/bfloat16", "keeps nothing"),
        (delta_padding_in_the_last_slot, "gated_delta/odd-verify/bfloat16", "The state of slot 5"),
        (turned_channels_ignored, "latent_attention/deepseek-v3/bfloat16", "The output of request 0"),
        (hidden_latents_times_zero, "latent_attention/verify-padded/bfloat16", "nan"),
        (latent_gain_dropped, "latent_cache/verify-padded/bfloat16", "at the written slots"),
        (groups_ignored, "route/groups/bfloat16", "The choice"),
        (shares_in_the_wrong_order, "experts/few-tokens/bfloat16", "The output"),
        (pending_tokens_unpenalised, "sample/frequency-penalty", "The choice of tokens"),
        (noise_by_column, "sample/reduced-vocabulary", "The choice of tokens"),
        (last_of_equal_scores, "sample/greedy-ties/float32", "The choice of tokens"),
        (nan_gives_minus_one, "sample/nan-logits", "out of range"),
        (matches_too_short, "lookup/rare-matches", "The number of drafts"),
        (longest_match_not_preferred, "lookup/short", "The draft"),
    ],
)
def test_a_wrong_kernel_is_caught(kernel, case, complaint):
    assert complaint in complaint_of(case, kernel)


@pytest.mark.parametrize(
    ("table", "off", "case"),
    [
        ("temperature", 1, "temperature"),
        ("seed_low", 0, "temperature"),
        ("seed_high", 0, "temperature"),
        ("prompt_lengths", 0, "temperature"),
        ("top_k", 0, "top-k"),
        ("top_p", 1, "top-p"),
        ("top_p", 1, "top-p-few"),
        ("min_p", 0, "min-p"),
        ("repetition_penalty", 1, "repetition-penalty"),
        ("flags", 0, "repetition-penalty"),
        ("frequency_penalty", 0, "frequency-penalty"),
        ("presence_penalty", 0, "presence-penalty"),
        ("counts", 0, "presence-penalty"),
        ("min_tokens", 0, "min-tokens"),
        ("bias", 0, "bias"),
    ],
)
def test_a_sampler_that_ignores_a_table_is_caught(table, off, case):
    def ignoring(logits, state, *rest):
        return SOUND.sample(logits, replace(state, **{table: torch.full_like(getattr(state, table), off)}), *rest)

    assert "The choice of tokens" in complaint_of(f"sample/{case}", ignoring)


def top_p_before_top_k(sound, scores, min_p, top_k, top_p):
    return sound(sound(scores, min_p, top_k * 0, top_p), min_p * 0, top_k, top_p * 0 + 1)


def top_p_drops_the_token_that_crosses_it(sound, scores, min_p, top_k, top_p):
    kept = sound(scores, min_p, top_k, top_p)
    lowest = kept.nan_to_num(neginf=torch.inf).amin(-1, keepdim=True)
    return kept.masked_fill((kept == lowest) & (lowest < kept.amax(-1, keepdim=True)) & (top_p < 1), -torch.inf)


def top_k_splits_ties(sound, scores, min_p, top_k, top_p):
    return sound(scores - torch.arange(scores.shape[-1]) * 1e-5, min_p, top_k, top_p)


@pytest.mark.parametrize(
    ("wrong", "case"),
    [
        (top_p_before_top_k, "top-p-few"),
        (top_p_drops_the_token_that_crosses_it, "top-p-few"),
        (top_k_splits_ties, "filter-ties"),
    ],
)
def test_a_wrong_filter_is_caught(wrong, case):
    sound = sampling._filter

    def sample(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sampling, "_filter", lambda *given: wrong(sound, *given))
            return SOUND.sample(*arguments)

    assert "The choice of tokens" in complaint_of(f"sample/{case}", sample)
