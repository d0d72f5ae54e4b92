"""Logits that are not finite give their own request an error, and every answer is valid JSON."""

import math
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from specdec import LLM, SamplingParams
from tests.support import eagle
from tests.support.engine import engine_of
from tests.support.server import CHAT, HELLO, TEXT, openai, ration_steps, read, serving, strict_json

BAD = "~"  # its embedding is NaN
GOOD = {"max_tokens": 12, "seed": 1, "logit_bias": {ord(BAD): -100}}


@pytest.fixture(scope="module")
def allergic(tiny, tmp_path_factory, backend_name):
    name = "model.embed_tokens.weight"
    embedding = load_file(tiny / "model.safetensors")[name].clone()
    embedding[ord(BAD)] = math.nan
    folder = eagle.edit_tensors(shutil.copytree(tiny, tmp_path_factory.mktemp("nan") / "model"), {name: embedding})
    with LLM(folder, backend=backend_name, dtype="float32", max_num_seqs=8, memory_utilization=0.3) as llm:
        yield llm


@pytest.fixture
def server(allergic):
    with serving(allergic) as server:
        yield server


def test_the_last_delta_has_the_cause(allergic):
    (delta,) = allergic.stream(BAD)
    assert (delta.finish_reason, delta.stop_reason) == ("error", delta.output.outputs[0].stop_reason)
    assert "not finite" in delta.stop_reason


def test_a_whole_answer_is_a_500_that_the_client_does_not_retry(server, caplog):
    client = server.client.with_options(max_retries=2)
    for ask in (
        lambda: client.completions.create(model="tiny", prompt=["fine", BAD], logprobs=2, n=2),
        lambda: client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": BAD}]),
    ):
        with pytest.raises(openai.InternalServerError, match=r"not finite.*checkpoint") as caught:
            ask()
        assert (caught.value.status_code, caught.value.code) == (500, "non_finite_logits")
    server.until_holding(0)
    metrics = server.metrics()
    assert metrics["non_finite_requests_total"] == metrics["responses_total:500"] == 2
    assert metrics["disconnects_total"] == metrics["cache_usage_ratio"] == 0
    assert caplog.text.count("A request failed") == 1


@pytest.mark.parametrize(("prompt", "text"), [(BAD, ""), ("a", BAD)], ids=["at once", "after a token"])
def test_a_stream_gives_its_tokens_and_then_an_error(server, prompt, text):
    request, choices = {"prompt": prompt, "logit_bias": {ord(BAD): 100}, "logprobs": 1, "stream": True}, []
    with pytest.raises(openai.APIError, match="not finite") as caught:
        for chunk in server.client.completions.create(model="tiny", **request):
            choices += chunk.choices
    assert caught.value.code == "non_finite_logits"
    assert "".join(choice.text for choice in choices) == text
    assert not any(choice.finish_reason for choice in choices)
    *_, last = (strict_json(each.removeprefix("data: ")) for each in server.send(TEXT, request)[1].split("\n\n")[:-1])
    assert last["error"]["type"] == "server_error"


def test_other_requests_in_the_batch_go_on(server, monkeypatch):
    expected = server.llm.generate("Once", SamplingParams(**GOOD))[0].outputs[0].text
    monkeypatch.setattr(engine_of(server.llm), "step", engine_of(server.llm).step)  # to undo the rationing
    steps = ration_steps(server.llm, 0)
    good, bad = (server.open(TEXT, GOOD | {"prompt": prompt}) for prompt in ("Once", BAD))
    server.until_holding(2)
    steps.release(10**4)
    assert read(bad)[0] == 500
    assert read(good)[1]["choices"][0]["text"] == expected
    assert server.send("/health")[0] == 200


def test_a_logprob_of_minus_infinity_is_valid_json(server, monkeypatch):
    deliver = engine_of(server.llm)._deliver

    def impossible(scheduled, result, depth):
        scores = [replace(each, logprobs=[-math.inf] * len(each.logprobs)) for each in result.scores]
        deliver(scheduled, replace(result, scores=scores), depth)

    monkeypatch.setattr(engine_of(server.llm), "_deliver", impossible)
    _, answer = server.send(TEXT, GOOD | {"prompt": "a", "logprobs": 2})
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == [-9999] * 12
    _, text = server.send(CHAT, GOOD | {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "stream": True})
    last = strict_json(text.split("\n\n")[-3].removeprefix("data: "))
    assert last["choices"][0]["logprobs"]["content"][0]["top_logprobs"][1]["logprob"] == -9999
