"""Which kernel serves sinks, activations and biases, and what runs where a CANN has none."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import hal
from hal.conformance import CASES, Case, Status, quantized, select
from tests.backends.ascend.test_backend import WORKLOAD
from tests.support.npu import emulated, kernels

pytestmark = pytest.mark.slow

FIRST, SECOND = kernels.attention.NAME, kernels.attention.V2
CLAMPED = hal.Activation("silu", slope=1.702, limit=1.25, shift=1.0)


def kernels_of(case, **traits):
    """Those that serve a case, which must pass. The second run has no trials."""
    (case,) = select(CASES, case) if isinstance(case, str) else [case]
    with emulated(**traits) as npu:
        backend = hal.load_backend("ascend")
        for _ in range(2):
            npu.ran.clear()
            result = case.run(lambda: backend)
            assert result.status is Status.PASSED, result.trace or result.detail
    assert npu.ai_cpu_ops == []
    return {name for name in npu.ran if name.startswith("npu_")}


@pytest.mark.parametrize(
    ("case", "traits", "expected"),
    [
        ("sinks-verify-window/bfloat16 !real-", {}, {SECOND}),
        ("sinks-verify-window/float16", {}, {FIRST}),
        ("sinks-verify-window/bfloat16 !real-", {"old_cann": True}, {FIRST}),
        ("softcap-verify-window/float16", {}, set()),
        ("linear/activation-gelu-gate/float16", {}, {"npu_rms_norm", "npu_geglu"}),
        ("linear/activation-clamped/float16", {}, {"npu_rms_norm", "npu_clipped_swiglu"}),
        ("linear/activation-clamped/float16", {"old_cann": True}, {"npu_rms_norm"}),
        ("linear/activation-clamped/float16", {"drops_nan": True}, {"npu_rms_norm"}),
        ("experts/bias-clamped/bfloat16", {}, {"npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_clipped_swiglu"}),
        ("route/logit-bias/float16", {}, {"npu_moe_gating_top_k"}),
    ],
)
def test_the_vendors_kernel_runs_where_it_passes_its_trial(case, traits, expected):
    assert kernels_of(case, **traits) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"biased": True},
        {"biased": True, "activation": CLAMPED},
        {"activation": hal.Activation("relu2"), "gated": False},
    ],
    ids=["biased", "clamped", "ungated"],
)
def test_int8_experts_take_biases_and_any_activation(options, dtype):
    sizes = {"tokens": (1, 9), "hidden": 160, "inner": 96, "experts": 4}
    check = partial(quantized.experts, weights=quantized.FORMATS["w8a8"], **sizes, **options)
    assert {"npu_dynamic_quant", "npu_grouped_matmul"} <= kernels_of(Case("experts", check, dtype))


def test_a_kernel_that_gets_sinks_wrong_both_ways_is_refused_at_load(backend, monkeypatch):
    attend = kernels.attention._attend

    def faulty(*given):
        attend(*given[:-2], None, None)
        if given[-1] is not None:
            given[-1].zero_()

    monkeypatch.setattr(kernels.attention, "_attend", faulty)
    workload = replace(WORKLOAD, dtype=torch.bfloat16, attention_shapes=((8, 2, 64),))
    backend.settle(workload)
    with pytest.raises(hal.HalError, match=r"cannot run sinks.*its result was wrong"):
        backend.settle(replace(workload, features=frozenset({"sinks"})))


@pytest.mark.parametrize("words", ["softcap-verify-window/float16", "graphs/lengths/softcap"])
def test_a_soft_cap_is_right_one_request_at_a_time(backend, monkeypatch, words):
    monkeypatch.setattr("hal_ascend.unfused._KEYS_AT_ONCE", 1)
    (case,) = select(CASES, words)
    result = case.run(lambda: backend)
    assert result.status is Status.PASSED, result.trace or result.detail


def test_a_soft_cap_stays_within_the_memory_that_was_settled():
    """At the sizes of Gemma 2 9B, where a float32 copy of all requests' keys and values would take 8 GiB."""
    requests, width, length, shape = 64, 4, 8192, (16, 8, 256)
    asked = replace(WORKLOAD, max_model_len=length, attention_shapes=(shape,), max_num_batched_tokens=requests * width)
    with emulated(memory=2**36) as npu:
        backend = hal.load_backend("ascend")
        budget = backend.settle(replace(asked, features=frozenset({"softcap"}))).workspace_bytes
        npu.dry, zeros = True, partial(torch.zeros, device=backend.device)
        cache = backend.ops.new_cache((2, 128, *shape[1:]), torch.float16, backend.device)
        table, lengths = zeros(requests, length // 128, dtype=torch.int32), zeros(requests, dtype=torch.int32)
        batch = hal.Batch(width, table, lengths, zeros(requests * width, dtype=torch.int64))
        queries, free = zeros(requests * width, shape[0], shape[2], dtype=torch.float16), []
        before = backend.memory().free
        npu.on_launch = lambda _: free.append(torch.npu.mem_get_info()[0])
        backend.ops.attention(queries, cache, batch, 1.0, softcap=50.0)
    assert 0 < before - min(free) <= budget < 2**30


def test_mamba2_does_not_launch_for_each_token_of_a_prompt(npu, backend):
    def launches(tokens):
        ones, queued = partial(torch.ones, device=backend.device), []
        layer = hal.Mamba2(ones(4), -ones(4), ones(4), hal.Norm(ones(32).half(), 1e-5))
        inputs = [ones(tokens, size).half() for size in (32 + 2 * 2 * 16, 32, 4)]
        state, slots, kept = ones(2, 4, 8, 16), ones(1).long(), ones(1).long() * tokens
        npu.on_launch = queued.append
        backend.ops.mamba2_scan(*inputs, layer, state, slots, kept)
        return len(queued)

    assert launches(1024) < 1024 / 2
