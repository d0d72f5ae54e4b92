"""Attention kernels that declare sinks or a soft cap, and get them wrong."""

import math

import pytest
import torch

import hal
from hal.ops.features import FEATURES
from tests.support.kit import failures, with_kernel

OPS = hal.Ops()


def misreading(keyword, misread, when=lambda cache, batch, keywords: True):
    """The reference, given `misread(value, scale, cache)` for a keyword in the calls for which `when` holds."""

    def kernel(queries, cache, batch, scale, window=None, **keywords):
        if when(cache, batch, keywords):
            keywords[keyword] = misread(keywords[keyword], scale, cache)
        return OPS.attention(queries, cache, batch, scale, window, **keywords)

    return kernel


def by_kv_head(sinks, scale, cache):
    return sinks[: cache.keys.shape[2]].repeat_interleave(len(sinks) // cache.keys.shape[2])


def once_for_each_part(queries, cache, batch, scale, window=None, *, sinks):
    """As a split-KV kernel does that adds the sink to each part of 1,024 keys."""
    parts = -(-int(batch.lengths.max()) // 1024)
    return OPS.attention(queries, cache, batch, scale, window, sinks=sinks + math.log(parts))


def with_weights(weigh):
    """A kernel for causal rectangles whose softmax is `weigh(scores, hidden, **keywords)`."""

    def kernel(queries, cache, batch, scale, window=None, **keywords):
        outputs, group = [], queries.shape[1] // cache.keys.shape[2]
        for own, table, length in zip(queries.split(batch.width), batch.block_table, batch.lengths, strict=True):
            keys, values = (
                pages[table].flatten(0, 1)[:length].repeat_interleave(group, 1) for pages in (cache.keys, cache.values)
            )
            behind = torch.arange(length - batch.width, length)[:, None] - torch.arange(length)
            hidden = (behind < 0) | (behind >= (window or length))
            weights = weigh(torch.einsum("qhd,khd->hqk", own.float(), keys.float()) * scale, hidden, **keywords)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values.float()).flatten(1))
        return torch.cat(outputs).to(queries.dtype)

    return kernel


def capped_after_the_mask(scores, hidden, softcap):
    return ((scores.masked_fill(hidden, -math.inf) / softcap).tanh() * softcap).softmax(-1)


def clamped(scores, hidden, softcap):
    return scores.clamp(-softcap, softcap).masked_fill(hidden, -math.inf).softmax(-1)


def tanh_overflows(scores, hidden, softcap):
    growth = (2 * scores / softcap).exp()
    return (softcap * (growth - 1) / (growth + 1)).masked_fill(hidden, -math.inf).softmax(-1)


def sink_overflows(scores, hidden, sinks):
    odds = (sinks[:, None, None] - scores.masked_fill(hidden, -math.inf).logsumexp(-1, keepdim=True)).exp()
    return scores.masked_fill(hidden, -math.inf).softmax(-1) * (1 - odds / (1 + odds))


def sinks_capped(queries, cache, batch, scale, window=None, *, sinks, softcap):
    return OPS.attention(
        queries, cache, batch, scale, window, sinks=softcap * (sinks / softcap).tanh(), softcap=softcap
    )


def found_in(kernel, variant):
    return list(
        failures(with_kernel("attention", hal.supports(*FEATURES)(kernel)), f"ops/attention/{variant}").values()
    )


@pytest.mark.parametrize("feature", ["sinks", "softcap"])
@pytest.mark.parametrize(
    ("variant", "when"),
    [
        ("{}-decode", lambda cache, batch, keywords: batch.width == 1),
        ("{}-verify-window", lambda cache, batch, keywords: 1 < batch.width <= 16),
        ("{}-prompt", lambda cache, batch, keywords: batch.width > 16),
        ("{}-tree", lambda cache, batch, keywords: "tree" in keywords),
        ("{}-bidirectional", lambda cache, batch, keywords: "bidirectional" in keywords),
        ("{}-fp8", lambda cache, batch, keywords: cache.scales),
        ("{}-ragged", lambda cache, batch, keywords: batch.spans),
        pytest.param(
            "real-{}-chunk", lambda cache, batch, keywords: batch.lengths.max() > 1024, marks=pytest.mark.slow
        ),
    ],
    ids=lambda value: value.replace("{}-", "") if isinstance(value, str) else "",
)
def test_a_path_that_ignores_the_feature_is_caught_even_in_bfloat16(feature, variant, when):
    (found,) = found_in(misreading(feature, lambda *_: None, when), f"{variant.format(feature)}/bfloat16")
    assert "differs" in found


FAULTS = {
    "sinks scaled": (misreading("sinks", lambda sinks, scale, cache: sinks * scale), "sinks-decode"),
    "sinks in base 2": (misreading("sinks", lambda sinks, *_: sinks * math.log(2)), "sinks-decode"),
    "sinks by KV head": (misreading("sinks", by_kv_head), "sinks-decode"),
    "sinks capped": (sinks_capped, "sinks-softcap"),
    "cap before the scale": (misreading("softcap", lambda cap, scale, cache: cap * scale), "softcap-decode"),
    "cap in base 2": (misreading("softcap", lambda cap, *_: cap * math.log(2)), "softcap-prompt"),
    "cap after the mask": (with_weights(capped_after_the_mask), "softcap-verify-window"),
    "a hard cap": (with_weights(clamped), "softcap-decode"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_misreading_is_caught_even_in_bfloat16(fault):
    kernel, variant = FAULTS[fault]
    (found,) = found_in(kernel, f"{variant}/bfloat16")
    assert "differs" in found


@pytest.mark.parametrize(
    ("kernel", "passes", "fails"),
    [
        (with_weights(sink_overflows), "sinks-verify-window/float32", "sinks-extreme/float32"),
        (with_weights(tanh_overflows), "softcap-verify-window/float32", "softcap-saturated/float32"),
        pytest.param(once_for_each_part, "sinks-decode/float32", "real-sinks-decode/bfloat16", marks=pytest.mark.slow),
    ],
    ids=["sink overflows", "tanh overflows", "a sink for each part"],
)
def test_a_fault_that_ordinary_inputs_miss_has_its_case(kernel, passes, fails):
    assert not found_in(kernel, passes)
    (found,) = found_in(kernel, fails)
    assert "differs" in found
