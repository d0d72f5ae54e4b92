"""What users stored with a release opens, whole."""

import shutil

from specdec import LLM
from tests.released import release
from tests.support import training
from tests.support.models import token_ids


def test_a_config_file(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with LLM.from_config("config.yaml") as llm:
        assert token_ids(release.generate(llm, folder, "llama")) == release.stored_tokens(folder)["llama"]
        stats = llm.stats()
    expected = {
        "dtype": "float64",
        "drafter": "eagle3",
        "num_speculative_tokens": 2,
        "max_model_len": 48,
        "max_num_seqs": 4,
        "num_blocks": 20,
        "capture_sizes": [3, 12],
    }
    assert {key: stats[key] for key in expected} == expected


def test_a_trained_head_drafts_as_it_did(folder):
    drafter, stored = release.drafting(folder / "head"), release.stored_tokens(folder)
    with LLM(folder / "models/llama", backend="cpu", speculative_config=drafter, **release.ENGINE) as llm:
        outputs = release.generate(llm, folder, "llama")
    assert token_ids(outputs) == stored["llama"]
    assert [output.accepted_tokens for output in outputs] == stored["accepted"]
    assert any(stored["accepted"])


def test_a_training_run_resumes_with_its_answers_and_its_steps(folder, tmp_path):
    run = shutil.copytree(folder / "head", tmp_path / "head")
    before, answers = training.stored_run(run)["report"], training.stored_samples(run)

    def train(**flags):
        return training.train(folder / "models/llama", run, data=folder / "prompts.jsonl", **release.TRAINING | flags)

    assert train() == before
    after = train(minutes=before["minutes"] * 1.2, passes=10**6)
    assert after["training_steps"] > before["training_steps"]
    assert after["answers"] == before["answers"] == len(answers)
    assert [each.tokens.tolist() for each in training.stored_samples(run)] == [each.tokens.tolist() for each in answers]
