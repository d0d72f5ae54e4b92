"""Kernels that declare an op feature and get it wrong."""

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
