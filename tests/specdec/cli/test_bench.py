import json
import sys
from types import SimpleNamespace

import pytest
import yaml

from specdec.bench import sweep, timing
from specdec.frontend import frontend
from tests.support import block

QUICK = "--max-tokens", 7, "--repeats", 1


@pytest.fixture(autouse=True)
def _one_gigabyte_a_second(monkeypatch):
    monkeypatch.setattr(sweep, "read_bandwidth", lambda backend: 1e9)


@pytest.fixture(autouse=True)
def paces(monkeypatch):
    """A clock on which each delta takes the same time within a batch: the next of these seconds, or else 1."""
    queued, clock, measure = [], SimpleNamespace(now=0, pace=1), sweep.measure

    def now():
        clock.now += clock.pace
        return clock.now

    def paced(generate, *rest):
        def run(batch, on_tokens):
            clock.pace = queued.pop(0) if queued else 1
            generate(batch, on_tokens)

        return measure(run, *rest)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=now))
    monkeypatch.setattr(sweep, "measure", paced)
    return queued


@pytest.fixture
def questions(tmp_path):
    lines = [
        {"category": name, "turns": [text, "unused"]} for name, text in (("[b]", "ab"), ("qa", "cde"), ("qa", "f"))
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "q.jsonl"


@pytest.mark.slow
def test_a_sweep(on_tiny, tiny, questions, tmp_path, monkeypatch):
    engines, load = [], frontend.start
    monkeypatch.setattr(frontend, "start", lambda config: engines.append(config) or load(config))
    files = "--output", tmp_path / "r.json", "--plot", tmp_path / "r.svg"
    sweeps = "--drafter", tiny, "--k", "0,1,2", "--concurrency", "1,2", "--transformers"
    done = on_tiny("bench", "--input", questions, *sweeps, *files, *QUICK)
    assert done.status == 0, done.err
    assert [config.enable_prefix_caching for config in engines] == [False] * 3

    report = json.loads((tmp_path / "r.json").read_text())
    cells = {(cell["label"], cell["concurrency"]): cell for cell in report["cells"]}
    per_step = {"plain": 1, f"draft_model:{tiny.name} k=1": 2, f"draft_model:{tiny.name} k=2": 3, "transformers": 1}
    assert list(cells) == [(label, size) for label in per_step for size in (1, 2)]
    for (label, size), cell in cells.items():
        assert cell["tokens_per_step"] == cell["categories"]["qa"]["tokens_per_step"] == per_step[label]
        assert cell["tokens_per_s"] == pytest.approx(size * per_step[label] * 1000 / cell["step_ms"])
        assert cell["floor_ratio"] == pytest.approx(cell["step_ms"] / (cell["step_bytes"] / 1e6))
        for other in ("plain", "transformers"):
            assert cell[f"speedup_over_{other}"] == cell["tokens_per_s"] / cells[other, size]["tokens_per_s"]
        assert label in done.out
        assert label in (tmp_path / "r.svg").read_text()
    assert "\n[b] " in done.out
    assert yaml.safe_load(done.out.split("For --config:")[1]) == report["recommendation"]["config"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plain", "drafter", "noise"),
    [
        ([1, 1.1, 1], [1, 1, 1], None),
        ([1.5] * 3, [1, 1, 1], "k=1, 1 at once: a speed-up of 3.00x cannot come from 2.00 tokens per step"),
        ([1, 2, 1], [1, 1, 1], "plain, 1 at once: its passes differ by 50%"),
        ([1, 1, 1], [1.25, 1, 1], "k=1, 1 at once: its passes differ by 20%"),
    ],
)
def test_noise_is_named_and_nothing_is_recommended(on_tiny, tiny, paces, tmp_path, plain, drafter, noise):
    paces += [9, *plain, 9, *drafter]  # each warms up first
    files = "--output", tmp_path / "r.json", "--plot", tmp_path / "r.svg"
    done = on_tiny("bench", "--drafter", tiny, "--k", 1, "--prompt-tokens", 4, "--max-tokens", 7, *files)
    report, picture = json.loads((tmp_path / "r.json").read_text()), (tmp_path / "r.svg").read_text()
    assert done.status == 0
    assert report["cells"][1]["speedup_range"] == pytest.approx([2 * plain[0] / max(drafter), 2 * plain[0]])
    assert "spread of 3 passes" in picture
    assert ("Recommended" in done.out) == bool(report["recommendation"]) == ("noisy" not in picture) == (not noise)
    assert [noise in sign and sign in done.out for sign in report["noise"]] == [True] * bool(noise)


@pytest.mark.slow
def test_random_weights_give_step_times_only(on_tiny):
    flags = "bench", "--load-format", "dummy", "--drafter", "ngram", "--prompt-tokens", 9, *QUICK
    report = json.loads(on_tiny(*flags, "--json", "--transformers", "--temperature", 0.8, "--top-p", 0.9).out)
    assert (report["recommendation"], report["mean_prompt_tokens"], report["sampling"]["top_p"]) == (None, 9, 0.9)
    assert [cell["label"] for cell in report["cells"]] == ["plain", "ngram k=3", "transformers"]
    assert [cell["tokens_per_step"] for cell in report["cells"]] == [1, None, 1]
    for cell in report["cells"]:
        assert cell["floor_ratio"] > 0
        assert cell["speedup_over_plain"] is cell["speedup_over_transformers"] is None
    assert "no speed-up and no recommendation" in on_tiny(*flags).out


@pytest.mark.slow
def test_a_depth_that_varies_has_no_floor(on_tiny, tmp_path):
    done = on_tiny(
        "bench", "--drafter", "ngram", "--k", "auto", "--prompt-tokens", 9, "--output", tmp_path / "r", *QUICK
    )
    plain, auto = json.loads((tmp_path / "r").read_text())["cells"]
    assert (auto["label"], auto["floor_ratio"], auto["break_even_acceptance"]) == ("ngram k=auto", None, None)
    assert auto["speedup_over_plain"] > 0
    assert plain["steps_per_depth"] == [12]
    assert "never" not in done.out


def test_a_bad_line_is_reported_and_the_others_run(on_tiny, questions):
    questions.write_text(questions.read_text() + "\n{")
    done = on_tiny("bench", "--input", questions, "--num-prompts", 2, "--json", *QUICK)
    assert (done.status, json.loads(done.out)["prompts"]) == (2, 2)
    assert "q.jsonl, line 4" in done.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--max-tokens", 1), "no step held the whole batch"),
        (("--concurrency", 2, "--block-size", 4, "--num-blocks", 7), "preempted"),
    ],
)
def test_steps_that_cannot_be_timed_say_why(on_tiny, flags, words):
    done = on_tiny("bench", "--prompt-tokens", 10, *QUICK, *flags)
    assert done.status == 0
    assert words in done.out
    assert "floor" not in done.out


def test_a_concurrency_that_the_engine_cannot_reach_is_refused(on_tiny):
    done = on_tiny("bench", "--prompt-tokens", 4, "--concurrency", 3)
    assert done.status == 2
    assert "over the 2 requests" in done.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--concurrency", "0"), "--concurrency must be"),
        (("--concurrency", "a"), "--concurrency must be"),
        (("--repeats", 0), "--repeats must be"),
        (("--prompt-tokens", 0), "--prompt-tokens must be"),
        (("--prompt-tokens", 128), "too long"),
        (("--k", 2), "needs a drafter"),
        (("--drafter", "ngram", "--k", 99), "num_speculative_tokens must be"),
        (("--drafter", "./absent"), "does not exist"),
        (("--drafter", '{"metod": "ngram"}'), "Did you mean 'method'"),
        (("--input", "p.txt"), "either --input"),
        (("--n", 2), "one sample"),
        (("--transformers", "--stop", "a"), "without stop"),
        (("--output", "absent/r.json"), "Cannot write"),
        (("--output", "."), "Cannot write"),
        (("--plot", "r.gif"), ".png"),
        (("--plot", "r.png"), "needs matplotlib"),
    ],
)
def test_a_mistake_shows_before_weights_load(on_tiny, no_loading, monkeypatch, flags, words):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, out, err = on_tiny("bench", "--prompt-tokens", 4, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


@pytest.mark.slow
def test_suffix_lookup_by_name_and_trees_by_their_size(on_tiny, questions, tmp_path):
    tree = json.dumps({"model": str(block.save(tmp_path / "head", "dflash")), "tree_nodes": 3})
    done = on_tiny(
        "bench", "--input", questions, "--drafter", "suffix", "--drafter", tree, "--k", "3,5", "--json", *QUICK
    )
    cells = {cell["label"]: cell for cell in json.loads(done.out)["cells"]}
    assert list(cells) == ["plain", "suffix k=3", "suffix k=5", "dflash:head tree=3 k=3", "dflash:head tree=3 k=5"]
    assert cells["dflash:head tree=3 k=5"]["break_even_acceptance"] is None
