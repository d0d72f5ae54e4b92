"""Sinks, soft caps, activations and experts' biases in the CPU's kernels, recordings and sanitizer."""

from dataclasses import replace

import pytest
import torch

import hal
from hal.conformance import paged, quantized, routed
from hal.conformance.case import Case, Status
from hal.conformance.masks import Softmax
from hal_cpu.kernels import jobs

FEATURES = ("sinks", "softcap", "activation", "expert_activation", "expert_bias", "router_bias")
CLAMPED = hal.Activation("silu", slope=1.702, limit=1.25, shift=1.0)
SIZE = 32
pytestmark = pytest.mark.usefixtures("seeded_on_two_threads")
with_and_without_the_sanitizer = pytest.mark.parametrize("sanitize", [False, True], ids=["kernels", "sanitizer"])


def create():
    return hal.load_backend("cpu")


def attend(ops, queries, **keywords):
    """A function of no arguments: one token of two heads attends to three keys."""
    cache = ops.new_cache((2, 4, 1, SIZE), torch.float32, torch.device("cpu"))
    cache.keys.normal_(), cache.values.normal_()
    batch = hal.Batch(1, torch.tensor([[1]]).int(), torch.tensor([3]).int(), torch.tensor([6]))
    return lambda **more: ops.attention(queries, cache, batch, 0.5, **keywords, **more)


def biased_experts():
    weights = torch.randn(3, 16, 2 * SIZE), torch.randn(3, 2 * SIZE, 8)
    return hal.Experts(
        *weights, activation=CLAMPED, gate_up_bias=torch.randn(3, 16), down_bias=torch.randn(3, 2 * SIZE)
    )


@with_and_without_the_sanitizer
def test_no_op_gives_way_to_the_reference(sanitize):
    backend, codes = hal.load_backend("cpu", sanitize=sanitize), ("quantized", "quantized_experts")
    assert backend.negotiate_ops(FEATURES, codes) == (backend.ops, {*FEATURES, *codes})


@with_and_without_the_sanitizer
def test_a_replay_reads_the_sinks_and_biases_as_they_then_are(sanitize):
    backend, queries, sinks = hal.load_backend("cpu", sanitize=sanitize), torch.randn(1, 2, SIZE), torch.randn(2)
    ops, router = backend.ops, hal.Router(torch.randn(3, 2 * SIZE), 2, logit_bias=torch.randn(3))
    attention, experts = attend(ops, queries, sinks=sinks, softcap=2.0), ops.pack_experts(biased_experts())

    def fn():
        x = attention()
        return ops.experts(x, experts, *ops.route(x, router))

    graph = backend.capture(fn)
    for changed in (sinks, router.logit_bias, experts.gate_up_bias, experts.down_bias):
        before = graph.replay().clone()
        changed.normal_(std=3)
        assert torch.equal(graph.replay(), fn())
        assert not torch.equal(graph.replay(), before)


def test_the_sanitizer_finds_sinks_that_were_replaced_and_a_cap_that_changed():
    backend, keywords = hal.load_backend("cpu", sanitize=True), {"sinks": torch.ones(2), "softcap": 2.0}
    attention, captured = attend(backend.ops, torch.randn(1, 2, SIZE)), dict(keywords)
    for change, problem in (({"sinks": torch.ones(2)}, "replaced"), ({"softcap": 3.0}, "from 2.0 to 3.0")):
        keywords.update(captured)
        graph = backend.capture(lambda: attention(**keywords))
        keywords.update(change)
        with pytest.raises(hal.CaptureError, match=problem):
            graph.replay()


def test_attention_and_activated_layers_stay_in_one_chain(monkeypatch):
    backend, seen, run = create(), [], jobs.run
    ops = backend.ops
    attention = attend(ops, torch.randn(1, 2, SIZE), sinks=torch.randn(2), softcap=2.0)
    first = ops.pack(hal.Linear(torch.randn(16, 2 * SIZE), gated=True, activation=hal.Activation("gelu_tanh")))
    second = ops.pack(hal.Linear(torch.randn(4, 8), activation=hal.Activation("relu2")))

    def fn():
        return ops.linear(ops.linear(attention(), first), second)

    expected, graph = fn(), backend.capture(fn)
    monkeypatch.setattr(jobs, "run", lambda words, *rest: seen.append(words[jobs._JOBS]) or run(words, *rest))
    assert torch.equal(graph.replay(), expected)
    assert seen == [3]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", hal.Activation.KINDS)
def test_an_activation_is_right_over_its_whole_range_and_keeps_a_nan(kind, gated):
    """The layer's weight is zero, so that its bias is exactly what is activated."""
    sizes = torch.logspace(-6, 6, 61)
    values = torch.cat([sizes, -sizes, torch.tensor([0, torch.nan, 1])])
    bias = torch.cat([values, values.roll(1)]) if gated else values
    activation = hal.Activation(kind, slope=1.702, limit=7.0, shift=1.0)
    ops, layer = create().ops, hal.Linear(torch.zeros(len(bias), 8), bias, gated=gated, activation=activation)
    actual = ops.linear(torch.ones(1, 8), ops.pack(layer))[0]
    torch.testing.assert_close(actual.double(), activation(bias.double(), gated), rtol=1e-5, atol=1e-9, equal_nan=True)


@pytest.mark.parametrize(
    "check",
    [
        lambda rig: paged.attention(rig, (2, 1, 64), 16, lambda _: [200], 9, softmax=Softmax(softcap=1e4)),
        lambda rig: paged.attention(rig, (2, 1, 64), 16, lambda _: [200], 9, sharpness=8, softmax=Softmax(softcap=50)),
        lambda rig: paged.attention(rig, (2, 1, 64), 16, lambda _: [9], 2, softmax=Softmax((-torch.inf, 1.0))),
        lambda rig: routed.experts(rig, (300,), 70, 50, 4, 2, activation=CLAMPED, biased=True),
        lambda rig: quantized.experts(rig, quantized.FORMATS["mxfp4"], (300,), 96, 160, 4, None, CLAMPED, biased=True),
    ],
    ids=["a cap far above the scores", "Gemma 2's cap", "no sink for a head", "several tasks", "several coded tasks"],
)
def test_what_the_kit_leaves_out(check):
    result = Case("extra", check).run(create)
    assert result.status is Status.PASSED, result.trace


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"sinks": torch.ones(1)}, "sinks of shape"),
        ({"softcap": 0.0}, "soft cap"),
        ({"softcap": torch.nan}, "soft cap"),
    ],
)
def test_bad_sinks_and_caps_are_refused(keywords, complaint):
    with pytest.raises(hal.HalError, match=complaint):
        attend(create().ops, torch.ones(1, 2, SIZE), **keywords)()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"gate_up_bias": torch.ones(2, 16)}, "biases of the experts' gates"),
        ({"down_bias": torch.ones(3, 8)}, "biases of the experts' outputs"),
        ({"gated": False}, "the experts' gates and ups"),
    ],
)
def test_experts_whose_parts_do_not_fit_are_refused(change, complaint):
    with pytest.raises(hal.HalError, match=complaint):
        create().ops.pack_experts(replace(biased_experts(), **change))


def test_an_unknown_activation_is_refused():
    with pytest.raises(hal.HalError, match="gelu_tanh"):
        hal.Activation("gelu")
