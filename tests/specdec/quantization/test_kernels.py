"""Whole 16-bit models on the backend's own quantized kernels, in graphs and with drafts, against float32."""

import pytest

from tests.support import hybrids, models, traffic
from tests.support.engine import greedy

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 64, "max_position_embeddings": 256, "initializer_range": 0.04}
OPTIONS = {"max_num_seqs": 2, "max_model_len": 200, "warm_up": False, "sanitize": False}


@pytest.mark.parametrize(
    ("mode", "experts", "cache"),
    [("fp8", False, "auto"), ("int8", False, "auto"), ("int4", True, "auto"), ("fp8", True, "fp8")],
)
def test_each_tokens_logprob_is_near_float32s(make_llm, backend_name, tmp_path, caplog, mode, experts, cache):
    if cache == "fp8" and backend_name != "cuda":
        pytest.skip("needs a backend with an FP8 cache")
    if experts:
        folder = hybrids.make_hybrid(tmp_path, "qwen3_moe", moe_intermediate_size=128, **SIZES)
    else:
        folder = models.make_model(tmp_path, **SIZES)
    options = {"quantization": mode, **OPTIONS}
    llm = make_llm(folder, dtype="bfloat16", kv_cache_dtype=cache, speculative_config=traffic.NGRAM, **options)
    assert "expanded" not in caplog.text
    wide, gaps = make_llm(folder, **options), []
    for prompt in models.random_prompts([5, 150]):
        (output,) = llm.generate(prompt, greedy(5, logprobs=0))[0].outputs
        for at, token in enumerate(output.token_ids):
            before = {"prompt_token_ids": [*prompt["prompt_token_ids"], *output.token_ids[:at]]}
            expected = wide.generate(before, greedy(1, logprobs=20))[0].outputs[0].logprobs[0]
            gaps.append(abs(output.logprobs[at][token].logprob - expected[token].logprob))
    assert sum(gaps) / len(gaps) < 0.12  # The top logit leads the mean by over 1.
