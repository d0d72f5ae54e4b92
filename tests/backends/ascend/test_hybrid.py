"""Recurrent layers and routed experts through the engine, on the emulator."""

import pytest
import torch

import hal
from specdec import LLM, SamplingParams
from specdec.conformance.comparison import require_same
from specdec.sampling import MAX_LOGPROBS
from tests.support import models
from tests.support.hybrids import CONFIGS, make_hybrid
from tests.support.npu import emulated

SHAPE = {"head_dim": 64, "vocab_size": MAX_LOGPROBS, "initializer_range": 0.1}
OWN = {
    "qwen3_5_text": {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.125, "mrope_section": [2, 1, 1]}}
}
PROMPTS = models.random_prompts([5, 11, 2], vocabulary=MAX_LOGPROBS)
PARAMS = [SamplingParams(temperature=0, max_tokens=count, logprobs=MAX_LOGPROBS) for count in (10, 6, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_padded_graphs_with_a_drafter_of_the_same_family_equal_plain_decoding(tmp_path, family):
    target = make_hybrid(tmp_path / "target", family, **SHAPE, **OWN.get(family, {}))
    draft = models.make_similar(target, tmp_path / "draft")
    with LLM(target, backend=hal.Backend(), dtype="float16") as llm:
        plain = llm.generate(PROMPTS, PARAMS)

    options = {
        "speculative_config": {"method": "draft_model", "model": draft, "num_speculative_tokens": 2},
        "graph_config": {"capture_sizes": [12]},
    }
    with emulated() as npu, LLM(target, backend="ascend", dtype="float16", max_num_seqs=4, **options) as llm:
        outputs, stats = llm.generate(PROMPTS, PARAMS), llm.stats()
        assert npu.ai_cpu_ops == []
    for actual, expected, params in zip(outputs, plain, PARAMS, strict=True):
        require_same("Against plain decoding", actual.outputs[0], expected.outputs[0], params, torch.float16)
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert stats["eager_decode_steps"] == 0


def test_too_many_experts_are_refused(backend):
    weights = torch.zeros(1025, 2, 2, dtype=torch.float16, device=backend.device)
    with pytest.raises(hal.HalError, match="2 to 1024 experts, not 1025"):
        backend.ops.pack_experts(hal.Experts(weights, weights))
