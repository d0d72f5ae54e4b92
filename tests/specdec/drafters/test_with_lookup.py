"""`lookup: true`: a confident suffix match replaces a neural drafter's draft, request by request."""

import itertools

import pytest
import torch

from specdec import LLM, SamplingParams, SpecdecError
from specdec.drafters.draft_model import DraftModel
from specdec.engine.depth import DepthChooser
from tests.support import block, traffic
from tests.support.eagle import Head, drafting, hot
from tests.support.engine import greedy, step_of
from tests.support.models import random_prompts, token_ids

HEAD = Head(taps=(0, 1, 1))
ABSENT = next(token for token in range(128) if token not in HEAD.ids)  # the head can never draft it
LOOPING = greedy(40, logit_bias={ABSENT: 100})
PROMPTS = random_prompts([7, 12])
ALONE = {"sanitize": False, "max_num_seqs": 1, "enable_prefix_caching": False, "graph_config": {"mode": "none"}}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return HEAD.save(tmp_path_factory.mktemp("head"))


def always(monkeypatch, *depths):
    turns = itertools.cycle(depths)
    monkeypatch.setattr(DepthChooser, "choose", lambda *_: next(turns))


@pytest.mark.parametrize("keys", [{}, pytest.param({"tree_nodes": 7}, marks=pytest.mark.slow)], ids=["chain", "tree"])
def test_each_request_gets_the_better_draft(make_llm, tiny, head, keys):
    params = [LOOPING, hot(40)]
    alone, both = (make_llm(tiny, on, speculative_config=drafting(head, lookup=on, **keys)) for on in (False, True))
    expected, outputs = alone.generate(PROMPTS, params), both.generate(PROMPTS, params)
    assert token_ids(outputs) == token_ids(expected)
    accepted = [[each.outputs[0].accepted_tokens for each in run] for run in (expected, outputs)]
    assert accepted[0][0] == 0 and accepted[1][0] >= 25
    assert accepted[1][1] >= 0.9 * accepted[0][1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["windows-draft", "eagle3", "qwen3.5-mtp", "jamba-draft"])
def test_any_drafter_in_traffic(make_llm, tmp_path, monkeypatch, name):
    (model, drafter), (prompts, params) = traffic.SETUPS[name](tmp_path), traffic.requests()
    prompts, params = [*prompts, PROMPTS[0]], [*params, greedy(30, logit_bias={5: 100}, logprobs=0)]
    expected = traffic.one_by_one(make_llm(model, **ALONE), prompts, params)
    always(monkeypatch, 3, 15, 0, 2, 7)
    drafter |= {"lookup": True, "num_speculative_tokens": "auto"}
    llm = make_llm(model, speculative_config=drafter, block_size=4, max_model_len=40, max_num_seqs=4, num_blocks=16)
    traffic.assert_same(llm.generate(prompts, params), expected)
    assert llm.stats()["accepted_per_position"][3]


@pytest.mark.parametrize("kind", ["head", "draft_model"])
def test_a_drafters_cache_follows_the_matches_that_were_accepted(make_llm, tiny, tiny_draft, head, monkeypatch, kind):
    """It equals the cache of the same text as a prompt. Neither drafter can guess the token that repeats."""
    extend = DraftModel.extend
    monkeypatch.setattr(
        DraftModel,
        "extend",
        lambda self, drafts, logits, *rest: extend(
            self, drafts, logits - 1000 * (torch.arange(128, device=logits.device) == ABSENT), *rest
        ),
    )
    drafter = drafting(head if kind == "head" else tiny_draft, 4, lookup=True)
    decoded, read = (make_llm(tiny, speculative_config=drafter, block_size=64, num_blocks=2) for _ in range(2))
    (output,) = decoded.generate(PROMPTS[0], LOOPING)
    assert decoded.stats()["accepted_tokens"] > 20
    read.generate({"prompt_token_ids": output.prompt_token_ids + token_ids([output])[0]}, greedy(1))
    pages = [
        [each[1, :40] for layer in step_of(llm).drafter.caches.paged for each in layer.pages] for llm in (decoded, read)
    ]
    assert all(each.any() for each in pages[0])
    torch.testing.assert_close(*pages, rtol=0, atol=1e-3)


def test_where_reads_are_free_only_likely_drafts_are_verified(make_llm, tiny, head, monkeypatch):
    always(monkeypatch, 15)
    llm = make_llm(tiny, backend="cpu", speculative_config={"model": head, "lookup": True})
    llm.generate(PROMPTS[1], hot(30))
    stats = llm.stats()
    assert stats["steps_per_depth"][15] == stats["decode_steps"], "a head never rests unplanned"
    assert stats["drafted_per_position"][0] > stats["drafted_per_position"][2] > stats["drafted_per_position"][3] == 0
    llm.generate(PROMPTS[0], greedy(90, logit_bias={ABSENT: 100}))
    assert llm.stats()["accepted_per_position"][14] >= 2
    assert llm.stats()["graphs"]["lookup"] == 1


def test_a_block_drafter_still_drafts_its_whole_block(make_llm, tiny, tmp_path, monkeypatch):
    always(monkeypatch, 15)
    drafter = {"model": block.save(tmp_path, "dflash", rows=16), "lookup": True}
    llm = make_llm(tiny, backend="cpu", speculative_config=drafter)
    llm.generate(PROMPTS[1], SamplingParams(temperature=1e5, seed=0, max_tokens=17))  # the noise alone decides
    assert llm.stats()["accepted_per_position"] == [1] * 15


def test_lookup_can_be_turned_off_over_a_file_that_shares(make_llm, tiny, head):
    llm = make_llm(tiny, speculative_config=drafting(head, lookup=False, share_across_requests=True))
    llm.generate(PROMPTS[0], LOOPING)
    assert llm.stats()["drafted_tokens"] and not llm.stats()["accepted_tokens"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "ngram", "lookup": True}, "lookup is for the draft_model, .* not for ngram"),
        ({"model": "HEAD", "share_across_requests": True}, "share_across_requests needs `lookup: true`"),
        ({"model": "HEAD", "lookup": "yes"}, "speculative_config.lookup"),
    ],
)
def test_refusals(tiny, head, keys, message):
    with pytest.raises(SpecdecError, match=message):
        LLM(tiny, speculative_config=keys | ({"model": head} if "model" in keys else {}))
