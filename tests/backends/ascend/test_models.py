"""Tiny random models of each family, and some through transformers' own code, on the emulator."""

from functools import partial

import pytest
import torch

from specdec import LLM, SamplingParams, SpecdecError
from specdec.conformance.comparison import BOUND
from specdec.sampling import MAX_LOGPROBS
from tests.support import deepseek, hybrids, models, nemotron, published, vision, windowed
from tests.support.npu import emulated

pytestmark = pytest.mark.slow

# Every token takes every expert, or rounding would now and then swap one, and move a logit by any amount.
SHAPE = {"head_dim": 64, "vocab_size": MAX_LOGPROBS, "max_position_embeddings": 256, "initializer_range": 0.1}
EXPERTS = SHAPE | {"num_experts_per_tok": 4}
PLAIN = SHAPE | {"pad_token_id": None}
# The second takes three chunks, and crosses into another block as it decodes. All end past the windows.
LENGTHS = [5, 124, 9]
# A request that draws among two tokens accepts about half of its n-gram drafts, whatever the model.
TWO_TOKENS = {"temperature": 4, "seed": 1, "logit_bias": {3: 100, 5: 100}}
PARAMS = [
    SamplingParams(max_tokens=count, logprobs=MAX_LOGPROBS, **own)
    for count, own in [(7, {"temperature": 0}), (10, TWO_TOKENS), (3, {"temperature": 0})]
]
OPTIONS = {
    "backend": "ascend",
    "backend_options": {"max_graphs": 2},  # one sampler, whole graphs, and a quicker start
    "max_num_seqs": 4,
    "max_num_batched_tokens": 56,
    "graph_config": {"capture_sizes": [12]},  # of four requests, so every batch is padded
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1},
}
NATIVE = {
    "gpt-oss": partial(windowed.make_windowed, name="gpt-oss", **EXPERTS),
    "gemma4-moe": partial(windowed.make_windowed, name="gemma4-moe", **SHAPE, global_head_dim=128, top_k_experts=4),
    "qwen3.5-moe": partial(hybrids.make_hybrid, family="qwen3_5_moe_text", **EXPERTS | published.QWEN35),
    "qwen3-next": partial(hybrids.make_hybrid, family="qwen3_next", **EXPERTS),
    "nemotron-h": partial(nemotron.make_nemotron, **EXPERTS),
    "mixtral": partial(hybrids.make_hybrid, family="mixtral", **EXPERTS),
}
GENERAL = {
    "phi3": PLAIN | {"sliding_window": 6},
    "gpt2": {"vocab_size": MAX_LOGPROBS, "max_position_embeddings": 256, "initializer_range": 0.1},
    "olmo2": PLAIN,
    "gemma2": PLAIN | {"sliding_window": 6, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "olmoe": PLAIN | EXPERTS | {"num_experts": 4, "hidden_size": 256},
}


def logits_of(folder):
    model = windowed.oracle(folder)
    return lambda prompt, tokens: model(torch.tensor([prompt["prompt_token_ids"] + tokens]), use_cache=False).logits[0]


@torch.no_grad()
def assert_equals_transformers(folder, logits, dtype=torch.float16, prompts=None, **options):
    """Returns the device, which has streams for two whole graphs. At a near-tie, either token may be the greedy one."""
    prompts = prompts or models.random_prompts(LENGTHS, vocabulary=MAX_LOGPROBS)
    with emulated(streams=2) as npu, LLM(folder, dtype=str(dtype).removeprefix("torch."), **OPTIONS | options) as llm:
        npu.ran.clear()
        outputs, stats = llm.generate(prompts, PARAMS), llm.stats()
    assert npu.ran["npu_scatter_pa_kv_cache"], "the backend's own ops serve"
    assert stats["eager_decode_steps"] == 0
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    for prompt, output, own in zip(prompts, outputs, PARAMS, strict=True):
        sample = output.outputs[0]
        expected = logits(prompt, sample.token_ids)[-own.max_tokens - 1 : -1].log_softmax(-1)
        for token, entries, row in zip(sample.token_ids, sample.logprobs, expected, strict=True):
            actual = [entry.logprob for entry in entries.values()]
            assert actual == pytest.approx(row[list(entries)].tolist(), abs=BOUND[dtype])
            assert own.temperature or row.max() - row[token] < BOUND[dtype]
    return npu


@pytest.mark.parametrize("name", NATIVE)
def test_a_native_family(tmp_path, name):
    folder = NATIVE[name](tmp_path)
    assert assert_equals_transformers(folder, logits_of(folder)).ai_cpu_ops == []


def test_gpt_oss_as_published_has_its_sinks_in_the_kernel(tmp_path):
    packed, expanded = windowed.make_mxfp4(NATIVE["gpt-oss"](tmp_path / "source"), tmp_path)
    ran = assert_equals_transformers(packed, logits_of(expanded), torch.bfloat16).ran
    assert ran["npu_fused_infer_attention_score_v2"] and not ran["npu_fused_infer_attention_score"]


def test_gemma_3_which_needs_bfloat16(tmp_path):
    windowed.make_windowed(tmp_path, "gemma3", **SHAPE | {"head_dim": 256, "query_pre_attn_scalar": 168})
    assert assert_equals_transformers(tmp_path, logits_of(tmp_path), torch.bfloat16).ai_cpu_ops == []


def test_kimi_k2(tmp_path):
    folder = deepseek.make_deepseek(tmp_path, **SHAPE | published.LATENT | published.EVERY_EXPERT)
    logits = logits_of(folder)
    assert assert_equals_transformers(deepseek.as_kimi(folder), logits).ai_cpu_ops == []


def test_qwen3_vl_moe_with_an_image(tmp_path):
    rope = {"rope_theta": 100.0, "mrope_section": [12, 10, 10]}
    text = EXPERTS | {"vocab_size": models.VOCABULARY, "rope_parameters": rope}
    oracle = vision.Oracle(vision.make_vision(tmp_path, "qwen3_vl_moe", text))
    prompts = [vision.prompt(2, (2, 3), 2), vision.prompt(45, (3, 4), 67), vision.prompt(9)]
    assert_equals_transformers(tmp_path, lambda prompt, tokens: oracle(prompt, tokens).logits, prompts=prompts)


@pytest.mark.parametrize("family", GENERAL)
def test_transformers_own_code(tmp_path, family):
    folder = models.make_model(tmp_path, family, **GENERAL[family])
    assert assert_equals_transformers(folder, logits_of(folder), model_impl="transformers").ai_cpu_ops == []


def test_gemma_4s_heads_of_512_are_refused(tmp_path, npu):
    windowed.make_windowed(tmp_path, "gemma4", head_dim=256, global_head_dim=512)
    with pytest.raises(SpecdecError, match="head size of 512"):
        LLM(tmp_path, backend="ascend")
