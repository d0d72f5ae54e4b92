import json

import pytest

from specdec import SamplingParams
from specdec.bench import traffic
from specdec.bench.workload import synthetic
from specdec.errors import SpecdecError
from specdec.frontend import frontend
from specdec.frontend.preflight import Preflight
from tests.support import vision


def test_drafters_at_several_rates(on_tiny, tiny, tmp_path, monkeypatch):
    engines, load = [], frontend.start
    monkeypatch.setattr(frontend, "start", lambda config: engines.append(config) or load(config))
    (tmp_path / "q.jsonl").write_text('{"prompt": "ab", "category": "[b]"}\n{"prompt": "cde", "category": "qa"}')
    files = "--input", tmp_path / "q.jsonl", "--output", tmp_path / "r.json", "--plot", tmp_path / "r.svg"
    sweeps = "--drafter", tiny, "--k", 2, "--request-rate", "inf,200,200.0", "--num-prompts", 3, "--repeats", 2
    done = on_tiny("bench", *files, *sweeps, "--max-tokens", 7, "--enable-prefix-caching")
    assert done.status == 0, done.err
    assert [config.enable_prefix_caching for config in engines] == [False] * 2
    assert "Prefix caching stays off" in done.err

    cells, picture = json.loads((tmp_path / "r.json").read_text())["cells"], (tmp_path / "r.svg").read_text()
    per_step = {"plain": 1, f"draft_model:{tiny.name} k=2": 3}
    assert [(cell["label"], cell["request_rate"]) for cell in cells] == [(a, b) for a in per_step for b in ("inf", 200)]
    for cell in cells:
        assert (cell["requests"], cell["tokens_per_step"]) == (6, per_step[cell["label"]])
        assert {name: own["requests"] for name, own in cell["categories"].items()} == {"[b]": 4, "qa": 2}
        assert cell["tokens_per_s"] == pytest.approx(7 * cell["achieved_rate"])
        assert f"{cell['p99_ttft_ms']:.1f}" in done.out
        assert f"{cell['median_tpot_ms']:.2f}" in done.out
        assert cell["label"] in picture
    assert done.out.count("p99 is only the slowest of 6") == 1
    assert "slowest of 6" in picture
    assert "\n[b] " in done.out


def test_answers_of_one_token_have_only_a_first_token(on_tiny, tmp_path):
    flags = "--prompt-tokens", 3, "--max-tokens", 1, "--json", "--plot", tmp_path / "r.svg"
    (cell,) = json.loads(on_tiny("bench", "--request-rate", "inf", *flags).out)["cells"]
    assert (cell["requests"], cell["median_tpot_ms"], cell["p99_tpot_ms"]) == (100, None, None)
    assert [note.split(":")[0] for note in cell["notes"]] == ["no request had a second token"]
    assert "time a token" not in (tmp_path / "r.svg").read_text()


@pytest.mark.parametrize("warm", [True, False])
def test_a_capture_during_the_run_is_named(on_tiny, monkeypatch, warm):
    if not warm:
        monkeypatch.setattr(traffic, "warm_up", lambda llm, items: None)
    flags = "--request-rate", "inf", "--num-prompts", 3, "--prompt-tokens", 3, "--max-tokens", 4
    done = on_tiny("bench", "--backend", "cpu", *flags)  # which captures on first use
    assert (done.status, "capturing graphs" in done.out) == (0, not warm)


def test_each_request_has_its_own_picture(tmp_path):
    given = Preflight({"model": vision.make_vision(tmp_path, "qwen3_vl")}), SamplingParams(), 2
    for own, count in ((False, 1), (True, 3)):
        items = synthetic(*given, 3, False, "32x24", own).items
        assert len({item.prompt["multi_modal_data"]["image"][0].tobytes() for item in items}) == count
    with pytest.raises(SpecdecError, match="Lower --num-prompts"):
        synthetic(*given, 10_000, False, "640x480", True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *(((rate,), "--request-rate must be") for rate in ("0", "-1", "nan", "-inf", "1e-9", "fast", "", "1,,x")),
        ((",".join(map(str, range(1, 34))),), "the limit is 32"),
        ((1, "--num-prompts", 0), "--num-prompts must be"),
        ((1, "--num-prompts", 100_001), "--num-prompts must be"),
        ((1, "--repeats", 0), "--repeats must be"),
        ((1, "--concurrency", 1), "either --request-rate or --concurrency"),
        ((1, "--transformers"), "not go with --transformers"),
        ((1, "--n", 2), "use --num-prompts"),
        ((1, "--prompt-tokens", 128), "too long"),
    ],
)
def test_a_mistake_shows_before_weights_load(on_tiny, no_loading, flags, words):
    status, out, err = on_tiny("bench", "--prompt-tokens", 4, "--request-rate", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err
