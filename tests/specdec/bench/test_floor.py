"""`step_bytes` against the matrices in the checkpoints themselves."""

import pytest
from safetensors.torch import load_file

from tests.support import eagle, models

KV = 2 * 2 * 16 * 4  # a layer's bytes for each token


def matrix_bytes(tensors, *without):
    return sum(4 * t.numel() for name, t in tensors.items() if t.ndim == 2 and not any(w in name for w in without))


def pass_bytes(folder):
    return matrix_bytes(load_file(folder / "model.safetensors"), "embed_tokens")


@pytest.mark.parametrize(("drafter", "passes"), [(None, 1), ("ngram", 1), ("draft_model", 4)])
def test_a_step_reads_the_target_once_and_a_draft_model_k_times(make_llm, tiny, tiny_draft, drafter, passes):
    config = {"method": drafter, "model": tiny_draft if drafter == "draft_model" else None, "num_speculative_tokens": 3}
    assert make_llm(tiny, speculative_config=drafter and config).stats()["step_bytes"] == {
        "weights": passes * pass_bytes(tiny),
        "kv": [{"window": None, "per_token": passes * 2 * KV}],
    }


def test_a_tied_embedding_is_read_and_a_window_is_stated(make_llm, tmp_path):
    models.make_model(tmp_path, "mistral", tie_word_embeddings=True, sliding_window=8)
    assert make_llm(tmp_path).stats()["step_bytes"] == {
        "weights": matrix_bytes(load_file(tmp_path / "model.safetensors")),
        "kv": [{"window": 8, "per_token": 2 * KV}],
    }


@pytest.mark.parametrize(("version", "fc_runs"), [(3, 1), (1, 3)])
def test_an_eagle_head_runs_k_times_and_merges_features_once(make_llm, tmp_path, version, fc_runs):
    target, head = eagle.make_target(tmp_path / "target"), eagle.Head(version=version)
    config = {"model": head.save(tmp_path / "head"), "num_speculative_tokens": 3}
    own = 3 * matrix_bytes(head.tensors, "fc.") + fc_runs * 4 * head.tensors["fc.weight"].numel()
    assert make_llm(target, speculative_config=config).stats()["step_bytes"] == {
        "weights": pass_bytes(target) + own,
        "kv": [{"window": None, "per_token": eagle.DEPTH * KV + 3 * 2 * eagle.KV_HEADS * eagle.HEAD_SIZE * 4}],
    }
