"""`specdec inspect`, on folders that hold a config and no weights."""

import json
import shutil

import pytest

from tests.support import catalogue, cli, hybrids

SIZES = ["--backend", "cpu", "--max-num-seqs", 8, "--dtype", "float32"]


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def inspected(*arguments):
    run = cli.run("inspect", "--json", *SIZES, *arguments)
    assert run.status == 0, run.err
    return json.loads(run.out)


def test_its_sizes_are_those_of_the_loaded_model(make_llm, tiny, tmp_path):
    found = inspected("--model", without_weights(tiny, tmp_path / "small"))
    stats, memory = make_llm(tiny, backend="cpu", sanitize=False).stats(), found["memory"]
    assert memory["weights"] == pytest.approx(stats["weight_bytes"], rel=0.02)
    assert memory["cache_per_token"] * stats["num_blocks"] * 16 == stats["cache_bytes"]
    assert memory["total"] == memory["weights"] + memory["working"] + memory["cache"]
    assert memory["context_that_fits"] == found["max_model_len"] == stats["max_model_len"]
    assert (found["model_impl"], found["graph_mode"]) == ("native", "full_decode_only")
    assert list(found["refused_drafters"]) == ["mtp"]


def test_options_change_the_sizes(tiny):
    plain, split = (inspected(tiny, "-tp", size)["memory"] for size in (1, 2))
    assert split["cache_per_token"] == plain["cache_per_token"] / 2
    assert inspected(tiny, "--speculative-config", {"model": str(tiny)})["memory"]["weights"] == 2 * plain["weights"]


def test_a_model_that_does_not_fit_is_described_all_the_same(tiny):
    run = cli.run("inspect", tiny, *SIZES, "--hf-overrides", {"intermediate_size": 2**24, "hidden_size": 2**16})
    assert run.status == 0
    assert "Fits          no; " in run.out


@pytest.mark.slow
def test_it_says_how_and_with_which_drafters(tmp_path):
    hybrid = cli.run("inspect", hybrids.make_hybrid(tmp_path / "hybrid", "qwen3_5_text"), *SIZES).out
    assert "a native family" in hybrid
    assert "mtp (if the checkpoint has kept its head)" in hybrid
    assert "no: the target has recurrent layers" in hybrid
    assert "of state a request" in hybrid
    general = cli.run("inspect", catalogue.make_general(tmp_path / "general", "gemma3n_text"), *SIZES).out
    assert "transformers' code, since there is no native family" in general
    assert "not eagle3: it reads the inputs of layers" in general


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--hf-overrides", {"model_type": "own\x1b"}], "model_type"),
        (["-tp", 3], "does not divide"),
        (["--backend", "tpu"], "tpu"),
    ],
)
def test_what_would_not_run_is_an_error(tiny, arguments, reason):
    run = cli.run("inspect", tiny, *SIZES, *arguments)
    assert (run.status, run.out) == (2, "")
    assert reason in run.err
    assert "\x1b" not in run.err
