"""A real model from the hub, with real text."""

import pytest
import torch

from specdec import SamplingParams
from tests.support.engine import greedy, worker_of
from tests.support.models import assert_greedy, oracle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Repeat this exactly: the quick brown fox jumps over the lazy dog.",
    "What is the capital of France? Answer in one word.",
    "Write 'café ☕' twice.",
]

pytestmark = [pytest.mark.slow, pytest.mark.hub]


@pytest.fixture(scope="module")
def model():
    return oracle(MODEL)


@pytest.mark.parametrize("mode", ["none", "full_decode_only"])
@pytest.mark.parametrize("drafter", [None, {"method": "ngram"}, {"model": MODEL}], ids=["plain", "ngram", "draft"])
def test_greedy_chat_equals_transformers(make_llm, model, drafter, mode):
    drafter = drafter and drafter | {"num_speculative_tokens": 3}
    width = 4 if drafter else 1
    graphs = {"mode": mode, "capture_sizes": [width, 4 * width]}
    llm = make_llm(MODEL, sanitize=False, max_model_len=128, speculative_config=drafter, graph_config=graphs)
    outputs = llm.chat([[{"role": "user", "content": text}] for text in QUESTIONS], [greedy(n) for n in (14, 10, 6)])

    tokenizer = worker_of(llm).source.tokenizer.inner
    for output in outputs:
        sample = output.outputs[0]
        assert_greedy(model, output.prompt_token_ids, sample.token_ids)
        assert sample.text == tokenizer.decode(sample.token_ids, skip_special_tokens=True)
        assert (sample.finish_reason == "stop") == (sample.token_ids[-1] == tokenizer.eos_token_id)
    assert "Paris" in outputs[1].outputs[0].text
    assert (llm.stats()["accepted_tokens"] > 0) == bool(drafter)


def test_bfloat16_differs_only_at_near_ties(make_llm, model):
    """Each token is within 0.5 of the best float32 logit: a few steps of bfloat16 at these logits' size."""
    llm = make_llm(MODEL, False, dtype="auto", max_model_len=128, speculative_config={"method": "ngram"})
    (output,) = llm.chat([{"role": "user", "content": QUESTIONS[0]}], SamplingParams(temperature=0, max_tokens=24))
    tokens = torch.tensor(output.outputs[0].token_ids)
    with torch.no_grad():
        logits = model(torch.tensor([output.prompt_token_ids + tokens.tolist()])).logits[0, -len(tokens) - 1 : -1]
    assert llm.stats()["dtype"] == "bfloat16"
    assert (logits.amax(-1) - logits.gather(1, tokens[:, None])[:, 0]).max() < 0.5
