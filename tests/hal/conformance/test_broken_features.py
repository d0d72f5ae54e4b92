"""Kernels that declare an op feature and get it wrong."""

from dataclasses import replace

import pytest
import torch

import hal
from hal.ops.features import FEATURES
from tests.support.kit import failures, with_kernel

OPS = hal.Ops()


def norm_of_x_alone(x, residual, norm):
    return OPS.rms_norm(x, norm), x + residual


def sum_in_place(x, residual, norm):
    return OPS.rms_norm(x + residual, norm), residual.add_(x)


def halves_of_one_tensor(shape, dtype, device, *, split=None):
    return OPS.new_latent_cache(shape, dtype, device).tensor_split([split], 2)


def turned_keys_ignored(absorbed, turned, cache, batch, scale):
    return OPS.latent_attention(absorbed, turned, (cache[0], torch.zeros_like(cache[1])), batch, scale)


def state_in_another_dtype(shape, dtype, device):
    return torch.zeros(shape, dtype=torch.float16)


def last_of_equals(logits, state, slots, pending, vocabulary=None, *, greedy=False):
    return logits.shape[2] - 1 - logits.flip(2).argmax(2)


def only_64_candidates(logits, *arguments, small_top_k=False):
    return OPS.sample(logits.masked_fill(logits < logits.topk(64).values[..., -1:], -torch.inf), *arguments)


def outside_rows_left_alone(queries, cache, batch, *arguments):
    out, first = OPS.attention(queries, cache, batch, *arguments), batch.spans.offsets[0]
    out[:first] = queries[:first].flatten(1)
    return out


def offsets_taken_to_start_at_zero(absorbed, turned, cache, batch, scale):
    spans = replace(batch.spans, offsets=batch.spans.offsets - batch.spans.offsets[0], host=None)
    return OPS.latent_attention(absorbed, turned, cache, replace(batch, spans=spans), scale)


def window_ignored(queries, cache, batch, scale, window=None):
    return OPS.attention(queries, cache, batch, scale)


def outside_rows_not_written(qkv, rotary, cache, batch, norms=None):
    slots = batch.cache_slots.clone()
    slots[: batch.spans.offsets[0]] = 0
    return OPS.rope_cache(qkv, rotary, cache, replace(batch, cache_slots=slots), norms)


def needs_host_offsets(queries, cache, batch, *arguments):
    spans = replace(batch.spans, offsets=torch.tensor(batch.spans.host or [0] * len(batch.spans.offsets)))
    return OPS.attention(queries, cache, replace(batch, spans=spans), *arguments)


def queries_not_turned(queries, turned, keys, *arguments):
    return OPS.expanded_attention(queries, queries[..., keys.shape[1] :].transpose(0, 1), keys, *arguments)


def expands_only_1024_latents(queries, turned, keys, values, cache, batch, scale):
    skipped = max(0, int(batch.lengths.max()) - 1024) // cache.shape[1]
    late = replace(batch, block_table=batch.block_table[:, skipped:], lengths=batch.lengths - skipped * cache.shape[1])
    return OPS.expanded_attention(queries, turned, keys, values, cache, late, scale)


@pytest.mark.parametrize(
    ("op", "kernel", "words", "complaint"),
    [
        ("add_rms_norm", norm_of_x_alone, "add_rms_norm/odd float32", "The norm differs"),
        ("add_rms_norm", sum_in_place, "add_rms_norm/odd float32", "changed its input"),
        ("new_latent_cache", halves_of_one_tensor, "latent_cache/split-padded float32", "two contiguous"),
        ("latent_attention", turned_keys_ignored, "latent_attention/split-padded float32", "The output of request"),
        ("new_delta_state", state_in_another_dtype, "own-state-step float32", "neither wide nor"),
        ("sample", last_of_equals, "promised-greedy-ties float32", "The choice of tokens"),
        ("sample", only_64_candidates, "promised-small-top-k-draft float32", "The choice of tokens"),
        ("attention", outside_rows_left_alone, "ops/attention/ragged-mixed float32", "outside the offsets"),
        ("attention", window_ignored, "ops/attention/ragged-sliding float32", "The output of request"),
        ("attention", needs_host_offsets, "ops/attention/ragged-in-graph float32", "The output of request"),
        ("latent_attention", offsets_taken_to_start_at_zero, "latent_attention/ragged-mixed float32", "of request"),
        ("rope_cache", outside_rows_not_written, "rope_cache/ragged-mixed float32", "at the written slots"),
        ("expanded_attention", queries_not_turned, "expanded_attention/chunks float32", "The output of request"),
        ("expanded_attention", expands_only_1024_latents, "expanded_attention/real-chunk bfloat16", "of request"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_kernel_is_caught(op, kernel, words, complaint):
    (found,) = failures(with_kernel(op, hal.supports(*FEATURES)(kernel)), words).values()
    assert complaint in found


def test_a_layer_that_spoils_what_was_prepared_is_caught():
    class Ops(hal.Ops):
        @hal.supports("prepared_rope")
        def prepare_rope(self, rotary, batch, dtype):
            return (rotary.clone(),)

        @hal.supports("prepared_rope")
        def rope_cache(self, qkv, rotary, cache, batch, norms=None, *, prepared=()):
            queries = super().rope_cache(qkv, prepared[0], cache, batch, norms)
            prepared[0].neg_()
            return queries

    assert failures(type("Broken", (hal.Backend,), {"ops": Ops()}), "prepare_rope/padded float32")
