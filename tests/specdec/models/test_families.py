"""Every family, drafter and graph mode gives transformers' greedy tokens."""

import json

import pytest
import torch

from tests.support.engine import greedy
from tests.support.models import assert_greedy, make_model, make_similar, oracle, random_prompts, token_ids

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3 | ORIGINAL, "attention_bias": True, "mlp_bias": True, "shard_size": "20KB"},
    "mistral": {"sliding_window": 6},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {"rope_parameters": YARN | ORIGINAL},
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp(request.param), request.param, **FAMILIES[request.param])
    return folder, make_similar(folder, tmp_path_factory.mktemp("draft")), oracle(folder)


@pytest.mark.parametrize("mode", ["none", "full_decode_only"])
@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
def test_greedy_tokens_equal_transformers(make_llm, family, method, mode):
    folder, draft, model = family
    drafter = method and {"method": method, "num_speculative_tokens": 2, "model": draft if method != "ngram" else None}
    width = 3 if method else 1
    llm = make_llm(folder, speculative_config=drafter, graph_config={"mode": mode, "capture_sizes": [width, 4 * width]})
    prompts = random_prompts([9, 1, 30, 17, 3])
    # As requests end, the batch passes through sizes above, at, between and below the captured ones.
    outputs = llm.generate(prompts, [greedy(count) for count in (20, 3, 6, 10, 14)])

    for prompt, tokens in zip(prompts, token_ids(outputs), strict=True):
        assert_greedy(model, prompt["prompt_token_ids"], tokens)
    stats = llm.stats()
    assert (stats["graph_replays"] > 0) == (mode != "none")
    assert 0 < stats["eager_decode_steps"] <= stats["decode_steps"]
    assert (stats["drafted_tokens"] > 0) == bool(method)


def test_logprobs_equal_transformers(make_llm, family):
    folder, _, model = family
    (output,) = make_llm(folder).generate(random_prompts([3, 40])[1], greedy(4, logprobs=5))
    sample = output.outputs[0]
    with torch.no_grad():
        expected = model(torch.tensor([output.prompt_token_ids + sample.token_ids])).logits[0, 39:-1].log_softmax(-1)
    for row, entries in zip(expected, sample.logprobs, strict=True):
        assert list(entries) == row.topk(5).indices.tolist()
        assert [entry.logprob for entry in entries.values()] == pytest.approx(row.topk(5).values.tolist(), abs=2e-4)


def test_published_spelling_of_rope_scaling(make_llm, tmp_path):
    folder = make_model(tmp_path, rope_parameters=LLAMA3 | ORIGINAL)
    model, config = oracle(folder), json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"], config["torch_dtype"] = config["rope_scaling"].pop("rope_theta"), config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config))
    (output,) = make_llm(folder).generate(random_prompts([3, 50])[1], greedy())
    assert_greedy(model, output.prompt_token_ids, output.outputs[0].token_ids)


def test_yarn_extends_the_default_context(make_llm, tmp_path):
    folder = make_model(tmp_path, "qwen2", rope_parameters=YARN | ORIGINAL, max_position_embeddings=32)
    assert make_llm(folder).stats()["max_model_len"] == 128
