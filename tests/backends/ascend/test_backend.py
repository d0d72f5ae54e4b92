"""Finding the device, and fitting a workload to its limits."""

import importlib
import os
import sys
from dataclasses import replace

import pytest
import torch

import hal
from tests.support.npu import emulated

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


def test_a_chip_without_the_kernels_is_refused(npu, monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda: "Ascend310P3")
    with pytest.raises(hal.HalError, match="Ascend310P3"):
        hal.load_backend("ascend")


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
        ({"attention_shapes": ((32, 8, 128), (8, 8, 80))}, "head size of 80: it takes 64, 128, 192"),
        ({"attention_shapes": ((8, 8, 256),)}, "head size of 256"),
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
