"""Sound backends pass, and what a backend declares is told apart from what it gets wrong."""

from dataclasses import replace

import pytest
import torch

import hal
from examples.acme.hal_acme import Acme
from hal.conformance import CASES, Status, select
from hal.ops.reference import KERNELS
from tests.support.kit import failures


def run(create, words):
    return {case.name: case.run(create) for case in select(CASES, words)}


def test_names_are_unique_and_cover_every_kernel():
    assert len({case.name for case in CASES}) == len(CASES)
    assert all(select(CASES, f"ops/{kernel}/") for kernel in KERNELS)
    assert all(select(CASES, f"ops/{kernel}/real-") for kernel in KERNELS)


def test_select_wants_every_word_and_no_negated_one():
    names = [case.name for case in select(CASES, "attention/window float !16")]
    assert names == ["ops/attention/window/float64", "ops/attention/window/float32"]


@pytest.mark.parametrize("size", ["!real-", pytest.param("real- !bfloat16", marks=pytest.mark.slow)])
def test_a_bare_backend_passes_all_but_the_graphs_that_it_lacks(size):
    for name, result in run(hal.Backend, size).items():
        expected = (Status.UNSUPPORTED, "the backend has no graphs") if "graphs/" in name else (Status.PASSED, "")
        assert (result.status, result.detail) == expected, name


def test_the_example_vendor_passes_all_that_it_declares():
    """ci/vendor runs the cases at real sizes too."""
    attention_features = {"ragged", "fp8_cache", "bidirectional", "tree", "sinks", "softcap"}
    for case in select(CASES, "!real-"):
        result = case.run(Acme)
        declared = not case.name.endswith(("/float64", "/float16", "/overlapped"))
        declared = declared and "head-512" not in case.name
        declared = declared and attention_features.isdisjoint(case.features)
        assert result.status is (Status.PASSED if declared else Status.UNSUPPORTED), result


class Strict(Acme):
    """Serves bfloat16 at one block size and one head size, and fails on anything else that reaches it."""

    def __init__(self):
        class Ops(hal.Ops):
            def new_cache(self, shape, dtype, device):
                assert (shape[1], shape[3], dtype) == (128, 128, torch.bfloat16)
                return hal.KVCache(*(torch.zeros(shape[::-1], dtype=dtype).permute(3, 2, 1, 0) for _ in range(2)))

            def attention(self, queries, cache, batch, scale, window=None):
                assert sum(-(-length // 128) for length in batch.host_lengths()) <= len(cache.keys)
                return super().attention(queries, cache, batch, scale, window)

        self.ops = Ops()
        self.capabilities = replace(Acme.capabilities, dtypes=(torch.bfloat16,), oversubscribed_blocks=False)

    def settle(self, workload):
        if any(size != 128 for _, _, size in workload.attention_shapes):
            raise hal.HalError("Only head size 128.")
        return replace(workload, block_size=128)


def test_cases_adopt_what_settle_adjusts_and_report_what_it_refuses():
    results = run(Strict, "!float64 !float32 !/float16 !real-")
    assert not [result for result in results.values() if result.status is Status.FAILED]
    assert results["ops/attention/prompt/bfloat16"].status is Status.PASSED
    assert results["graphs/batches/padded"].status is Status.PASSED
    refused = results["ops/attention/decode/bfloat16"]
    assert (refused.status, refused.detail) == (Status.UNSUPPORTED, "Only head size 128.")


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"dtype": torch.float16}, "settles float32 to float16"), ({"max_model_len": 64}, "limits max_model_len to 64")],
)
def test_a_workload_settled_to_something_else_is_unsupported(change, reason):
    class Limited(hal.Backend):
        def settle(self, workload):
            return replace(workload, **change)

    (result,) = run(Limited, "attention/decode/float32").values()
    assert result.status is Status.UNSUPPORTED
    assert reason in result.detail


def test_refusing_everything_is_no_way_to_conform():
    class Refusing(hal.Backend):
        def settle(self, workload):
            raise hal.HalError("No.")

    assert list(failures(Refusing, "backend/")) == ["backend/settle"]


def test_an_error_in_a_backend_fails_the_case_with_its_trace_and_the_backend_is_closed():
    closed = []

    class Crashing(hal.Backend):
        def memory(self):
            raise OSError("driver gone")

        def close(self):
            closed.append(self)

    (result,) = run(Crashing, "backend/memory").values()
    assert (result.status, result.detail, len(closed)) == (Status.FAILED, "OSError: driver gone", 1)
    assert "in memory" in result.trace


@pytest.mark.parametrize(
    ("members", "case"),
    [
        ({"memory": lambda self: hal.Memory(free=8, total=4)}, "backend/memory"),
        ({"capabilities": hal.Capabilities(uncapturable=frozenset({"atention"}))}, "backend/capabilities"),
        ({"pin": lambda self, host: torch.zeros_like(host)}, "backend/transfers"),
    ],
)
def test_a_wrong_member_fails_its_case(members, case):
    assert list(failures(type("Broken", (hal.Backend,), members), "backend/")) == [case]


def test_by_default_a_backend_describes_what_torch_knows(monkeypatch):
    assert hal.Backend().describe() == {"device": "cpu"}
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda device: f"Chip {device.index}")
    other = type("Other", (hal.Backend,), {"device": torch.device("xpu", 1)})
    assert other().describe() == {"device": "xpu:1", "chip": "Chip 1"}
