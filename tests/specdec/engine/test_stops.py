"""Where output ends: stops and limits inside accepted runs, and the end of the context."""

import json
import shutil

import pytest

from specdec import SamplingParams, SpecdecError
from tests.support.engine import backend_with, greedy, use_script
from tests.support.models import random_prompts, token_ids

PROMPT = {"prompt_token_ids": [3, 14, 15, 92, 65]}


@pytest.fixture(params=[False, True], ids=["in step", "overlapped"])
def always_right(request, make_llm, tiny, monkeypatch, backend_name):
    """An engine that accepts runs of 5, and the plain output, whose first 11 tokens differ from each other."""
    plain = make_llm(tiny).generate(PROMPT, greedy(16, presence_penalty=2))
    assert len(set(plain[0].outputs[0].token_ids[:11])) == 11
    use_script(monkeypatch, plain, 4)
    return make_llm(tiny, backend=backend_with(backend_name, overlap=request.param)), plain[0].outputs[0]


def test_a_stop_token_at_each_place_of_an_accepted_run(always_right):
    llm, plain = always_right
    for at in range(11):
        params = greedy(16, presence_penalty=2, stop_token_ids=[plain.token_ids[at]])
        deltas = list(llm.stream(PROMPT, params))
        sample = deltas[-1].output.outputs[0]
        assert sample.token_ids == [token for delta in deltas for token in delta.token_ids] == plain.token_ids[: at + 1]
        assert sample.text == "".join(delta.text for delta in deltas) == plain.text[:at]
        assert (sample.finish_reason, sample.stop_reason) == ("stop", plain.token_ids[at])
    assert llm.stats()["generated_tokens"] == sum(range(1, 12))
    assert llm.stats()["accepted_per_position"][3] > 0


def test_a_stop_string_cuts_tokens_logprobs_and_streamed_text(always_right):
    llm, plain = always_right
    for at in range(9):
        params = greedy(16, presence_penalty=2, stop=["never", plain.text[at : at + 3]], logprobs=0)
        deltas = list(llm.stream(PROMPT, params))
        sample = deltas[-1].output.outputs[0]
        assert sample.text == "".join(delta.text for delta in deltas) == plain.text[:at]
        assert sample.token_ids == plain.token_ids[: at + 3]
        assert (len(sample.logprobs), sample.finish_reason) == (at + 3, "stop")


def test_max_tokens_cuts_an_accepted_run(always_right):
    llm, plain = always_right
    outputs = llm.generate([PROMPT] * 9, [greedy(count, presence_penalty=2) for count in range(1, 10)])
    assert token_ids(outputs) == [plain.token_ids[:count] for count in range(1, 10)]
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}
    assert all(output.accepted_tokens == output.drafted_tokens for output in outputs)


def test_a_stop_beats_the_limit(always_right):
    llm, plain = always_right
    for stop in ({"stop_token_ids": plain.token_ids[3:4]}, {"stop": plain.text[3]}):
        assert llm.generate(PROMPT, greedy(4, presence_penalty=2, **stop))[0].outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_the_end_of_the_context(make_llm, tiny, method):
    drafter = {"method": method, "num_speculative_tokens": 4, "model": None if method == "ngram" else tiny}
    plain, llm = (make_llm(tiny, max_model_len=64, speculative_config=config) for config in (None, drafter))
    prompts, params = random_prompts(range(59, 64)), greedy(None, ignore_eos=True)
    with pytest.raises(SpecdecError, match=r"64 tokens, and max_model_len 64"):
        llm.generate(random_prompts([64]), params)
    outputs = llm.generate(prompts, params)
    assert token_ids(outputs) == token_ids(plain.generate(prompts, params))
    assert [len(tokens) for tokens in token_ids(outputs)] == [5, 4, 3, 2, 1]
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}


def test_the_checkpoints_generation_defaults_and_all_its_eos_ids(make_llm, tiny, tmp_path):
    plain = token_ids(make_llm(tiny).generate(PROMPT, greedy(8)))[0]
    folder = shutil.copytree(tiny, tmp_path / "model")
    defaults = {"eos_token_id": [127, plain[2]], "do_sample": True, "temperature": 0.6, "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    llm = make_llm(folder)
    assert llm.get_default_sampling_params(seed=1) == SamplingParams(temperature=0.6, top_k=1, seed=1)
    sample = llm.generate(PROMPT)[0].outputs[0]
    assert (sample.token_ids, sample.finish_reason, sample.stop_reason) == (plain[:3], "stop", None)
    assert token_ids(llm.generate(PROMPT, greedy(8, ignore_eos=True))) == [plain]
