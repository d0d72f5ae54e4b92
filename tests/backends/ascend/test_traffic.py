"""Every kind of model and drafter under mixed passes, preemption and shared prefixes, on the emulator."""

import pytest
import torch

import hal
from specdec import LLM, SamplingParams
from specdec.conformance.comparison import BOUND
from tests.support import models, published, traffic, vision
from tests.support.npu import emulated

SHAPE = {"head_dim": 64, "initializer_range": 0.1, "max_position_embeddings": 256}
CHANGES = {
    "deepseek-mtp": SHAPE | published.LATENT | published.EVERY_EXPERT,
    "qwen3.5-mtp": SHAPE | published.QWEN35,
    "experts-ngram": SHAPE | {"num_experts_per_tok": 4},
    "jamba-draft": SHAPE | {"num_experts_per_tok": 3},
    "qwen3-vl-ngram": {"text": SHAPE | {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [12, 10, 10]}}},
}
ROUNDING = BOUND[torch.float16]


def prompts(images):
    """Blocks hold 128 tokens. Two prompts share one, and another needs its second as it decodes."""
    start = ((2, 3) if images else 6, 124)
    made = [vision.prompt(*start, [1, 2]), vision.prompt(*start, [3]), vision.prompt(122, seed=1), vision.prompt(3)]
    return [each if images else {"prompt_token_ids": each["prompt_token_ids"]} for each in made]


@pytest.mark.parametrize("name", traffic.marked(quick=("qwen3.5-mtp",)))
def test_tokens_are_those_of_each_request_alone(tmp_path, name):
    model, drafter = traffic.SETUPS[name](tmp_path, **CHANGES.get(name, SHAPE))
    given = prompts("vl" in name)
    params = [SamplingParams(temperature=0, max_tokens=count, logprobs=2) for count in (20, 16, 11, 3)]
    with LLM(model, backend=hal.Backend(), dtype="float16", enable_prefix_caching=False, max_num_seqs=1) as llm:
        expected = llm.generate(given, params)

    options = {"max_num_seqs": 4, "num_blocks": 5, "max_num_batched_tokens": 96, "speculative_config": drafter}
    options["graph_config"] = {"capture_sizes": [12]}
    with emulated() as npu, LLM(model, backend="ascend", dtype="float16", **options) as llm:
        plans = traffic.count_plans(llm)
        models.assert_same_up_to_a_tie(llm.generate(given, params), expected, ROUNDING / 4)
        stats = llm.stats()
        assert npu.ai_cpu_ops == [] or "vl" in name  # whose tower is transformers' own
    assert stats["target_passes"] == len(plans)
    assert any(plan.prefills and plan.decode_slots for plan in plans)
    assert stats["preemptions"]
    assert stats["prefix_cache_hit_tokens"] >= 128
