"""How commands end when a model's logits are not finite."""

import json

import pytest

from specdec.bench import sweep
from specdec.cli import terminal
from tests.support.cli import Terminal
from tests.support.faults import with_nan

CAUSE = "logits are not finite"
SAYS_XX = "--max-tokens", 2, "--logit-bias", {ord("x"): 100}


@pytest.fixture(scope="module")
def allergic(tiny, tmp_path_factory):
    """The flags for a model that fails once it has read an exclamation mark."""
    return "--model", with_nan(tiny, tmp_path_factory.mktemp("allergic"), "model.embed_tokens.weight", ord("!"))


def strict(line):
    return json.loads(line, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.parametrize(("prompt", "out"), [("a", "!\n"), ("!", "\n")])
def test_a_stream_ends_with_the_cause(on_tiny, allergic, prompt, out):
    done = on_tiny("generate", *allergic, "--prompt", prompt, "--logit-bias", {ord("!"): 100})
    assert (done.status, done.out, done.err.count(CAUSE)) == (2, out, 1)


def test_the_other_samples_are_printed(on_tiny, allergic):
    coin = "--logit-bias", {ord("!"): 100, ord("x"): 100}, "--temperature", 2, "--seed", 0
    flags = "generate", *allergic, "--prompt", "a", "--n", 12, "--max-tokens", 2, *coin
    done = on_tiny(*flags, "--json", "--logprobs", 2)
    samples = strict(done.out)["outputs"]
    assert (done.status, done.err.count(CAUSE)) == (2, 1)
    assert {(each["text"][0], each["finish_reason"]) for each in samples} == {("!", "error"), ("x", "length")}
    labels = [f"[sample {n}{', failed' * (each['text'] == '!')}]" for n, each in enumerate(samples, 1)]
    assert on_tiny(*flags).out.splitlines()[::2] == labels


def test_a_files_other_lines_run_and_the_cause_is_named_once(on_tiny, allergic, tmp_path):
    (tmp_path / "p.txt").write_text("a\nb!\nc\n!\n")
    flags = "generate", *allergic, "--input", tmp_path / "p.txt", *SAYS_XX
    status, out, err = on_tiny(*flags)
    assert (status, out) == (2, "[line 1]\nxx\n[line 2, failed]\n\n[line 3]\nxx\n[line 4, failed]\n\n")
    assert (err.count(CAUSE), "p.txt, line 2: " in err, err.endswith("; 2 lines failed\n")) == (1, True, True)
    records = list(map(strict, on_tiny(*flags, "--json", "--logprobs", 1).out.splitlines()))
    assert [record["finish_reason"] for record in records] == ["length", "error"] * 2
    assert CAUSE in records[3]["stop_reason"]


@pytest.mark.parametrize("typed", [False, True])
def test_a_chat_goes_on_without_the_turn(on_tiny, allergic, typed):
    done = on_tiny("chat", *allergic, *SAYS_XX, stdin=Terminal("a!\nb\n") if typed else "a!\nb\n")
    assert (done.status, done.out, done.err.count(CAUSE)) == (0 if typed else 2, "\nxx\n", 1)


def test_a_benchmark_stops(on_tiny, allergic, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "read_bandwidth", lambda backend: 1e9)
    (tmp_path / "p.txt").write_text("a\n!\n")
    done = on_tiny("bench", *allergic, "--input", tmp_path / "p.txt", *SAYS_XX, "--output", tmp_path / "r.json")
    assert (done.status, done.out, done.err.count(CAUSE)) == (2, "", 1)
    assert not (tmp_path / "r.json").exists()


def test_json_has_null_for_what_is_not_a_number():
    value = {"a": [float("nan"), -float("inf"), 0.1, 2**64], "NaN": "Infinity"}
    assert strict(terminal.as_json(value)) == {"a": [None, None, 0.1, 2**64], "NaN": "Infinity"}
