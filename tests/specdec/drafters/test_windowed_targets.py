"""Each kind of drafter under gpt-oss and Gemma."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import hal
from specdec import LLM
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from specdec.train.student import TargetTables
from tests.support import block, eagle, training
from tests.support.block import Block
from tests.support.eagle import Head, drafting, hot, worst_error
from tests.support.engine import greedy
from tests.support.models import VOCABULARY, assert_greedy, make_similar, random_prompts, token_ids
from tests.support.windowed import make_windowed, oracle

pytestmark = pytest.mark.slow
OPTIONS = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "graph_config": {"mode": "none"}}
PROMPTS = random_prompts([5, 21])
PARAMS = [hot(10, seed) for seed in range(2)]


@pytest.fixture(scope="module", params=["gpt-oss", "gemma3", "gemma4-moe"])
def target(request, tmp_path_factory):
    return make_windowed(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def plain(target, backend_name):
    with LLM(target, backend=backend_name, dtype="float32", memory_utilization=0.5, **OPTIONS) as llm:
        yield llm


@pytest.fixture
def run(make_llm, target, plain):
    """In chunks, past the window, and with the output of plain decoding."""

    def run(config, params=PARAMS):
        llm = make_llm(target, sanitize=False, speculative_config=config, block_size=4, **OPTIONS)
        assert token_ids(llm.generate(PROMPTS, params)) == token_ids(plain.generate(PROMPTS, params))
        assert llm.stats()["accepted_tokens"]

    return run


def test_eagle3_borrows_the_rows_unscaled_and_uncapped(run, target, tmp_path, drafts):
    head = Head(taps=(0, 1, 2), own_head=False, draft_vocabulary=VOCABULARY)
    run(drafting(head.save(tmp_path)))
    assert worst_error(drafts, partial(head.draft_logits, oracle(target))) < eagle.TOLERANCE


@pytest.mark.parametrize(("dialect", "stated"), [("speculators", 1), ("zlab", 1), ("zlab", 2)])
def test_only_zlabs_block_drafters_get_the_targets_scale_by_default(
    run, target, tmp_path, monkeypatch, dialect, stated
):
    drafts, model = block.watch_drafts(monkeypatch), oracle(target)
    drafter = Block(taps=(0, 2), embedding_scale=stated)  # a scale of 1 is left out of the config
    run(drafting(drafter.save(tmp_path, dialect)))
    if (dialect, stated) == ("zlab", 1):
        drafter = replace(drafter, embedding_scale=float(getattr(model.model.embed_tokens, "embed_scale", 1)))
    assert worst_error(drafts, partial(drafter.draft_logits, model)) < block.TOLERANCE


def test_a_tree_that_is_wider_than_the_window(run, tmp_path):
    head = Head(taps=(0, 1, 2))
    few = dict.fromkeys(head.ids[:4].tolist(), 50)  # so that a random head's tree often has the right token
    run(drafting(head.save(tmp_path), tree_nodes=7), [hot(10, seed, logit_bias=few) for seed in range(2)])


def test_a_draft_model_and_lookups(run, target, tmp_path):
    run(drafting(make_similar(target, tmp_path, noise=0.005)))
    run({"method": "ngram", "num_speculative_tokens": 3}, greedy(12, logit_bias={5: 50, 6: 50}))


def test_a_head_learns_from_the_targets_own_logits(make_llm, target, tmp_path):
    context, model = BuildContext(hal.Ops(), torch.device("cpu"), torch.float32, 1, int), oracle(target)
    tables, tokens = TargetTables.read(ModelSource(Checkpoint(str(target))), context), [3, 1, 4, 1, 5]
    logits = tables.logits(eagle.features(model, tokens, None)[0], torch.arange(VOCABULARY))
    torch.testing.assert_close(logits, model(torch.tensor([tokens])).logits[0])

    method = "eagle3" if "3" in model.config.model_type else "dflash"
    report = training.train(target, tmp_path, engine={"max_model_len": 24}, passes=1, minutes=0.1, method=method)
    assert report["training_steps"]
    llm = make_llm(target, sanitize=False, speculative_config=drafting(tmp_path), graph_config={"mode": "none"})
    (output,) = llm.generate(PROMPTS[1], greedy(6))
    assert_greedy(model, output.prompt_token_ids, output.outputs[0].token_ids)
