"""The worker needs of a model only what `Model` lists, and goes by the sizes that its caches state."""

import pytest
import torch

from specdec.config import METHODS
from specdec.drafters import registry
from specdec.models.protocol import Model
from specdec.models.source import ModelSource
from tests.support import deepseek, eagle, hybrids, models
from tests.support.engine import greedy, mixers_of, step_of, worker_of

MEMBERS = {*Model.__annotations__, *(name for name in vars(Model) if name[0] != "_")}


class Narrowed:
    def __init__(self, model):
        self.__call = model
        vars(self).update({name: getattr(model, name) for name in MEMBERS})

    def __call__(self, *arguments):
        return self.__call(*arguments)


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_a_model_with_nothing_else_serves_as_target_and_as_drafter(make_llm, tmp_path, monkeypatch, method):
    folder = deepseek.make_deepseek(tmp_path) if method == "mtp" else hybrids.make_hybrid(tmp_path, "jamba")
    build = ModelSource.build
    monkeypatch.setattr(ModelSource, "build", lambda *arguments: Narrowed(build(*arguments)))
    llm = make_llm(folder, sanitize=False, speculative_config=eagle.drafting(folder, 2, method=method))
    (output,) = llm.generate(models.random_prompts([6]), greedy(6))
    models.assert_greedy(models.oracle(folder), output.prompt_token_ids, output.outputs[0].token_ids)
    assert output.drafted_tokens


@pytest.mark.parametrize("family", ["jamba", "qwen3_5_text", "deepseek_v3"])
def test_the_stated_bytes_are_those_allocated(make_llm, tmp_path, family):
    (deepseek.make_deepseek if family == "deepseek_v3" else hybrids.make_hybrid)(tmp_path, family)
    llm = make_llm(tmp_path, dtype="bfloat16", graph_config={"mode": "none"})
    model, settings = step_of(llm).model, worker_of(llm).settings
    caches = [mixer.cache for mixer in mixers_of(model) if mixer.cache is not None]
    pages = [
        tensor for cache in caches for tensor in ([cache] if torch.is_tensor(cache) else (cache.keys, cache.values))
    ]
    tokens = (settings.num_blocks + settings.spare_blocks) * settings.block_size
    assert sum(tensor.nbytes for tensor in pages) == settings.cache_layout.token_bytes * tokens > 0
    states = settings.max_num_seqs + 1 + settings.snapshots
    assert sum(state.nbytes for state in model.caches.states) == model.caches.state_bytes * states


def test_the_config_and_the_registry_know_the_same_drafters():
    assert set(METHODS) == set(registry.METHODS)
