"""Every model in the docs' tables gives transformers' logits, and `inspect` agrees with its row."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from specdec.config import EngineConfig
from specdec.models.families import FAMILIES
from specdec.worker.inspection import inspect_model
from tests.support import catalogue, deepseek, windowed
from tests.support.engine import greedy, use_script
from tests.support.hybrids import assert_exact
from tests.support.models import random_prompts

K, TOKENS = 3, 9
PROMPTS = [[at, *prompt["prompt_token_ids"][1:]] for at, prompt in enumerate(random_prompts([3, 21, 1]))]


def test_the_docs_hold_both_tables_and_they_name_every_native_family():
    docs = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    assert catalogue.native_table() in docs
    assert catalogue.general_table() in docs
    assert sorted(kind for row in catalogue.NATIVE for kind in row.makers) == sorted(FAMILIES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "kind"), [pytest.param(row, kind, id=kind) for row in catalogue.NATIVE for kind in row.makers]
)
def test_native(make_llm, tmp_path, row, kind):
    """Each family's own tests have the drafts, the graphs and the chunks."""
    row.makers[kind](tmp_path)
    has_tower = "vision_config" in (tmp_path / "config.json").read_text()
    loader = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(tmp_path, attn_implementation="eager", dtype=torch.float32)
    if kind == "kimi_k2":
        deepseek.as_kimi(tmp_path)
    found = inspect_model(EngineConfig(model=str(tmp_path), backend="cpu"))
    assert (found.model_type, found.model_impl) == (kind, "native")
    assert found.images == (row.images and has_tower)
    assert ("mtp" in found.drafters, bool(found.why_no_trees)) == (row.mtp, row.recurrent)
    llm = make_llm(tmp_path, sanitize=False, graph_config={"mode": "none"})
    assert_exact(model, llm.generate({"prompt_token_ids": list(range(9))}, greedy(3, logprobs=3)))


@torch.no_grad()
def continued(model, prompt):
    tokens = list(prompt)
    for _ in range(TOKENS):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return SimpleNamespace(prompt_token_ids=prompt, outputs=[SimpleNamespace(token_ids=tokens[len(prompt) :])])


@pytest.mark.slow
@pytest.mark.parametrize("kind", catalogue.GENERAL)
def test_on_transformers_code_with_drafts_padding_chunks_and_windows(make_llm, monkeypatch, tmp_path, kind):
    model = windowed.oracle(catalogue.make_general(tmp_path, kind))
    use_script(monkeypatch, [continued(model, prompt) for prompt in PROMPTS], K, lambda request, _: (K, request + 1))
    graphs = {"mode": "full_decode_only", "capture_sizes": [4 * (1 + K)]}
    llm = make_llm(tmp_path, max_num_seqs=4, max_num_batched_tokens=16, block_size=4, graph_config=graphs)
    assert_exact(model, llm.generate([{"prompt_token_ids": each} for each in PROMPTS], greedy(TOKENS, logprobs=5)))
    stats = llm.stats()
    assert stats["model_impl"] == "transformers"
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    if (kind, transformers.__version__[:5]) != ("gemma3n_text", "5.17."):  # that one copies from the host in each step
        assert stats["eager_decode_steps"] == 0 < stats["graph_replays"]
