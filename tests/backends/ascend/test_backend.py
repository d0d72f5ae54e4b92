"""Finding the device, and fitting a workload to its limits."""

import importlib
import os
import sys
from dataclasses import replace

import pytest
import torch

import hal
from tests.support.npu import emulated, kernels

WORKLOAD = hal.Workload(
    dtype=torch.float16,
    block_size=128,
    draft_tokens=15,
    max_model_len=4096,
    max_num_seqs=64,
    graph_sizes=20,
    attention_shapes=((32, 8, 128), (64, 1, 64), (256, 4, 192)),
    graphs_per_size=2,
    attention_calls_per_size=40,
)


def status():
    return next(each for each in hal.list_backends() if each.name == "ascend")


def test_listing_says_what_is_missing_and_that_no_hardware_has_run_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert not status().available
    assert "specdec-hal[ascend]" in status().reason
    assert "not yet run on Ascend hardware" in status().note
    assert "specdec conformance --backend ascend" in status().note


@pytest.mark.parametrize("autoload", [None, "1"])
def test_a_failed_import_is_reported_and_leaves_the_environment_alone(monkeypatch, tmp_path, autoload):
    name = "TORCH_DEVICE_BACKEND_AUTOLOAD"
    (tmp_path / "torch_npu.py").write_text(f"import os\nos.environ[{name!r}] = '0'\nraise ImportError('libhccl.so')")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    monkeypatch.setenv(name, autoload) if autoload else monkeypatch.delenv(name, raising=False)
    with pytest.raises(hal.HalError, match=r"libhccl\.so.*CANN"):
        hal.load_backend("ascend")
    assert os.environ.get(name) == autoload


def test_no_visible_card_is_a_reason(npu, monkeypatch):
    assert status().available
    monkeypatch.setattr(torch.npu, "is_available", lambda: False)
    assert "ASCEND_RT_VISIBLE_DEVICES" in status().reason


def test_a_cuda_build_of_torch_is_named_before_torch_npu_can_break_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    for cuda in (None, "13.0"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert ("torch's CPU build" in status().reason) == bool(cuda)


@pytest.mark.parametrize("chip", ["310P3", "310B1", "910A", "910B", "910ProA", "910ProB", "910PremiumA"])
def test_a_chip_without_the_kernels_is_refused(npu, monkeypatch, chip):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda: f"Ascend{chip}")
    with pytest.raises(hal.HalError, match=f"Ascend{chip} lacks the kernels"):
        hal.load_backend("ascend")


@pytest.mark.parametrize("chip", ["910B1", "910B2C", "910B4-1", "910_9391"])
def test_a2_and_a3_chips_are_admitted_and_described(npu, monkeypatch, chip):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda: f"Ascend{chip}")
    monkeypatch.setattr(torch.npu.utils, "get_cann_version", {"CANN": "9.1.0", "DRIVER": "25.5.1"}.get)
    expected = {"chip": f"Ascend{chip}", "torch_npu": "emulated", "CANN": "9.1.0", "driver": "25.5.1"}
    assert hal.load_backend("ascend").describe() == expected


def test_a_head_size_is_settled_by_trying_it():
    wide = replace(WORKLOAD, attention_shapes=((16, 4, 256),))
    with emulated(old_cann=True), pytest.raises(hal.HalError, match=r"head size of 256.*Update CANN.*561002"):
        hal.load_backend("ascend").settle(wide)
    with emulated(workspace=2**20) as npu:
        backend = hal.load_backend("ascend")
        assert backend.settle(wide).workspace_bytes > 2**20
        npu.ran.clear()
        backend.settle(wide)
        assert not npu.ran, "a trial is run once"


def test_a_kernel_that_takes_a_size_and_gets_it_wrong_is_refused(backend, monkeypatch):
    attend = kernels.attention._attend

    def first_128_channels(query, *rest):
        query[..., 128:] = 0
        attend(query, *rest)

    monkeypatch.setattr(kernels.attention, "_attend", first_128_channels)
    backend.settle(replace(WORKLOAD, attention_shapes=((16, 4, 128),)))
    with pytest.raises(hal.HalError, match=r"head size of 256.*its result was wrong"):
        backend.settle(replace(WORKLOAD, attention_shapes=((16, 4, 256),)))


def test_a_bad_state_dtype_is_refused(npu):
    with pytest.raises(hal.HalError, match="state_dtype must be bfloat16 or float32, not 'fp32'"):
        hal.load_backend("ascend", state_dtype="fp32")


@pytest.mark.parametrize(
    "multiply",
    [lambda a, b: (a.double() * b).long(), lambda a, b: (a.int() * b).clamp(min=0).long()],
    ids=["through float64", "in 32 bits"],
)
def test_inexact_integer_arithmetic_is_found_at_start_up(npu, multiply):
    npu.faulty[torch.ops.aten.mul.Tensor] = multiply
    with pytest.raises(hal.HalError, match="known values of the sampler's noise"):
        hal.load_backend("ascend")


@pytest.mark.parametrize("value", [0, 1801, "6", 2.0, True, None])
def test_a_bad_max_graphs_is_refused(npu, value):
    with pytest.raises(hal.HalError, match="max_graphs must be an integer from 1 to 1800"):
        hal.load_backend("ascend", max_graphs=value)


@pytest.mark.parametrize(
    ("asked", "settled"),
    [
        ({}, {}),
        ({"dtype": torch.float32}, {"dtype": torch.bfloat16}),
        ({"dtype": torch.float64}, {"dtype": torch.bfloat16}),
        ({"block_size": 16}, {"block_size": 128}),
        ({"block_size": 256}, {"block_size": 128}),
        ({"draft_tokens": 16}, {"draft_tokens": 15}),
        ({"max_model_len": 2**20}, {"max_model_len": 262016}),
        ({"max_num_seqs": 5000}, {"max_num_seqs": 4096}),
        ({"graphs_per_size": 200}, {"graph_sizes": 9}),
        ({"attention_calls_per_size": 20000}, {"graph_sizes": 3}),
        ({"attention_calls_per_size": 0}, {}),
        ({"attention_shapes": ((16, 4, 256), (8, 8, 80))}, {}),
        ({"latent_calls": (((12, 512, 64), 198),), "attention_calls_per_size": 198}, {}),
        ({"latent_calls": (((4, 64, 16), 198),), "attention_calls_per_size": 198}, {"graph_sizes": 9}),
        ({"graph_sizes": 0, "graphs_per_size": 5000}, {}),
    ],
    ids=str,
)
def test_settle_changes_only_what_the_device_cannot_do(backend, asked, settled):
    workload = replace(WORKLOAD, **asked)
    assert backend.settle(workload) == replace(workload, **settled)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"attention_shapes": ((32, 8, 128), (8, 8, 512))}, "head size of 512.*561002"),
        ({"attention_shapes": ((512, 8, 64),)}, "512 heads: it takes up to 256"),
        ({"attention_shapes": ((71, 1, 64),)}, "71 heads on 1 KV heads"),
        ({"attention_shapes": ((7, 2, 64),)}, "7 heads on 2 KV heads"),
        ({"graphs_per_size": 1801}, "needs 1801 graphs.*limit is 1800.*'none'"),
        ({"attention_calls_per_size": 70000}, "needs 70000 events"),
    ],
)
def test_settle_refuses_with_the_limit(backend, asked, words):
    with pytest.raises(hal.HalError, match=words):
        backend.settle(replace(WORKLOAD, **asked))


@pytest.mark.parametrize(("block_size", "dtype"), [(16, torch.float16), (128, torch.float32)])
def test_a_cache_that_was_not_settled_is_refused(backend, block_size, dtype):
    with pytest.raises(hal.HalError, match="blocks of 128 tokens in a 16-bit type"):
        backend.ops.new_cache((2, block_size, 1, 64), dtype, backend.device)


def test_memory_follows_allocations():
    with emulated(memory=2**26):
        backend = hal.load_backend("ascend")
        free, total = backend.memory()
        held = torch.empty(2**20, dtype=torch.uint8, device=backend.device)
        assert (total, backend.memory()) == (2**26, (free - held.nbytes, total))
