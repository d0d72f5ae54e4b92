"""Quantized models through the whole engine, on the emulator."""

import logging
from unittest import mock

import pytest
import torch

import hal
from specdec import LLM, SamplingParams, SpecdecError
from specdec.conformance import comparison
from specdec.sampling import MAX_LOGPROBS
from tests.support import faults, hybrids, models, quantized
from tests.support.npu import emulated

SHAPE = {"head_dim": 64, "vocab_size": MAX_LOGPROBS, "max_position_embeddings": 256, "initializer_range": 0.06}
SHAPE |= quantized.SIZES
PROMPTS = models.random_prompts([5, 12, 9], vocabulary=MAX_LOGPROBS)
PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=MAX_LOGPROBS)
EAGER = {"backend": "ascend", "max_num_seqs": 4, "graph_config": {"mode": "none"}}
GRAPHS = EAGER | {"graph_config": {"capture_sizes": [12]}}
ROUNDED = {torch.float16: 2**-4}  # how far 8 bits may move a log-probability


def dense(folder):
    """With biases."""
    return models.make_model(folder, "qwen2", **SHAPE)


def routed(folder):
    """Every token uses every expert, so that rounding cannot change its choice."""
    return hybrids.make_hybrid(folder, "qwen3_moe", **SHAPE, num_experts_per_tok=4)


def require_same(what, outputs, expected, dtype):
    for actual, wanted in zip(outputs, expected, strict=True):
        comparison.require_same(what, actual.outputs[0], wanted.outputs[0], PARAMS, getattr(torch, dtype))


def with_reference_ops(folder, dtype):
    with LLM(folder, backend=hal.Backend(), dtype=dtype) as llm:
        return llm.generate(PROMPTS, PARAMS), llm.stats()["weight_bytes"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "format", "dtype"),
    [
        (dense, "int8", "float16"),
        (routed, "modelslim-dynamic", "float16"),
        slow(routed, "int8", "bfloat16"),
        slow(dense, "modelslim-static", "bfloat16"),
        slow(dense, "modelslim-static-float16", "float16"),
        slow(dense, "ct-w8a8", "float16"),
        slow(routed, "ct-w8a8", "bfloat16"),
    ],
)
def test_w8a8_stays_quantized_and_drafts_in_graphs_change_no_token(tmp_path, caplog, make, format, dtype):
    model = floats = make(tmp_path / "source")
    if format != "int8":
        model, floats = quantized.quantize(model, tmp_path, format)
    expected, float_bytes = with_reference_ops(floats, dtype)
    options = {"dtype": dtype, "quantization": "int8" if format == "int8" else "auto"}
    drafter = {"model": models.make_similar(floats, tmp_path / "draft"), "method": "draft_model"}
    drafter |= {"quantization": "int8", "num_speculative_tokens": 2}

    with caplog.at_level(logging.WARNING, "specdec"), emulated() as npu:
        with LLM(model, **options, **EAGER) as llm:
            plain = llm.generate(PROMPTS, PARAMS)
        with LLM(model, speculative_config=drafter, **options, **GRAPHS) as llm:
            npu.ran.clear()
            drafted, stats = llm.generate(PROMPTS, PARAMS), llm.stats()

    assert models.token_ids(drafted) == models.token_ids(plain)
    require_same("Against plain decoding", drafted, plain, dtype)
    with mock.patch.dict(comparison.BOUND, ROUNDED):
        require_same("Against 16 bits", plain, expected, dtype)
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert (stats["eager_decode_steps"], npu.ai_cpu_ops) == (0, [])
    assert stats["weight_bytes"] < 0.6 * float_bytes
    assert "expanded" not in caplog.text
    assert npu.ran["npu_quant_matmul"] > 0
    assert (npu.ran["npu_dequant_swiglu_quant"] > 0) == (make is routed)


@pytest.mark.parametrize(("make", "format"), [(dense, "awq"), slow(routed, "ct-fp8"), slow(dense, "modelslim-w8a16")])
def test_another_format_runs_expanded_with_a_warning(tmp_path, caplog, make, format):
    model, floats = quantized.quantize(make(tmp_path / "source"), tmp_path, format)
    expected, float_bytes = with_reference_ops(floats, "float16")
    with caplog.at_level(logging.WARNING, "specdec"), emulated() as npu, LLM(model, dtype="float16", **GRAPHS) as llm:
        require_same("Against the same values as floats", llm.generate(PROMPTS, PARAMS), expected, "float16")
        assert llm.stats()["weight_bytes"] == pytest.approx(float_bytes, rel=0.02)
    assert "expanded to float16, since backend 'ascend' has no kernel" in caplog.text
    assert not npu.ran["npu_quant_matmul"]


def test_a_float32_model_becomes_bfloat16_and_stays_quantized(tmp_path):
    model = dense(tmp_path)
    with emulated() as npu, LLM(model, dtype="float32", quantization="int8", **EAGER) as llm:
        npu.ran.clear()
        llm.generate(PROMPTS, SamplingParams(max_tokens=1))
    assert npu.ran["npu_quant_matmul"] == 4 * models.BASE["num_hidden_layers"]


def test_a_nan_that_only_int8_products_see_ends_the_request(tmp_path):
    model = faults.with_nan(dense(tmp_path / "source"), tmp_path / "nan", "model.layers.1.input_layernorm.weight", 3)
    with emulated(drops_nan=True), LLM(model, dtype="float16", quantization="int8", **GRAPHS) as llm:
        assert {output.outputs[0].finish_reason for output in llm.generate(PROMPTS, PARAMS)} == {"error"}


def test_an_fp8_cache_is_refused(tmp_path):
    model = dense(tmp_path)
    with emulated(), pytest.raises(SpecdecError, match="'ascend' has no FP8 cache"):
        LLM(model, kv_cache_dtype="fp8", **EAGER)
