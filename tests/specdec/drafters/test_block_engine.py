"""Block drafters in a running engine: graphs, chunks, the prefix cache, preemption, and the options of a request."""

import itertools
from functools import partial

import pytest
import torch

from specdec import SamplingParams
from specdec.engine.depth import DepthChooser
from tests.support import block
from tests.support.block import CANDIDATES, TOLERANCE, TOP_K, Block
from tests.support.eagle import drafting, hot, worst_error
from tests.support.engine import backend_with, greedy
from tests.support.models import make_model, random_prompts, token_ids

DRAFTERS = {
    "dflash": Block(windows=(None, 7), causal=False),
    "dflash2": Block("dflash2"),
    "dspark": Block("dspark", draft_vocabulary=100),
}
EAGER = {"sanitize": False, "graph_config": {"mode": "none"}, "warm_up": False}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: drafter.save(tmp_path_factory.mktemp(name)) for name, drafter in DRAFTERS.items()}


@pytest.fixture
def drafts(monkeypatch):
    return block.watch_drafts(monkeypatch)


@pytest.fixture
def plain(make_llm, tiny):
    return make_llm(tiny, **EAGER)


@pytest.mark.parametrize(
    ("kind", "k", "mode", "overlap"),
    [
        ("dflash", 3, "full", True),
        ("dspark", 3, "full_decode_only", False),
        slow("dflash2", 5, "full_decode_only", False),
        slow("dflash", 1, "piecewise", False),
    ],
)
def test_draft_logits_after_rejections_chunks_prefix_hits_and_preemptions(
    make_llm, tiny, folders, plain, tiny_oracle, drafts, backend_name, kind, k, mode, overlap
):
    options = {"block_size": 4, "num_blocks": 15, "max_model_len": 48, "max_num_seqs": 3, "max_num_batched_tokens": 18}
    options["graph_config"] = {"mode": mode, "capture_sizes": [3 * (1 + k)]}
    if overlap:
        options["backend"] = backend_with(backend_name, overlap=True)
    llm = make_llm(tiny, speculative_config=drafting(folders[kind], k), **options)
    prompts, params = random_prompts([1, 19, 4, 14]), [hot(18, seed) for seed in range(4)]
    outputs = llm.generate(prompts, params)
    assert token_ids(outputs) == token_ids(plain.generate(prompts, params))
    # When the pool is empty, rows past a request's limit get no entries, and its last drafts are only worse.
    ends = {out.prompt_token_ids[0]: len(out.prompt_token_ids) + 18 for out in outputs}
    drafts[:] = [each for each in drafts if len(each.history) + DRAFTERS[kind].rows <= ends[each.history[0]] + 1]
    hits = llm.stats()["prefix_cache_hit_tokens"]
    llm.generate({"prompt_token_ids": outputs[-1].prompt_token_ids + token_ids(outputs)[-1]}, hot(4))

    assert worst_error(drafts, partial(DRAFTERS[kind].draft_logits, tiny_oracle)) < TOLERANCE
    stats = llm.stats()
    assert stats["prefix_cache_hit_tokens"] - hits > 14, "the second turn reuses blocks that decoding wrote"
    assert stats["preemptions"] > 0 == stats["eager_decode_steps"]
    assert 0 < stats["accepted_per_position"][0] < stats["drafted_per_position"][0]


def test_draft_logits_are_right_again_after_steps_with_no_drafts(
    make_llm, tiny, folders, plain, tiny_oracle, drafts, backend_name, monkeypatch
):
    wishes = itertools.cycle([3, 0, 1, 0, 0, 0, 0, 0, 3, 5, 0])
    monkeypatch.setattr(DepthChooser, "choose", lambda self, requests, allowed, *_: min(next(wishes), allowed[-1]))
    options = {"block_size": 4, "num_blocks": 20, "max_model_len": 48, "max_num_seqs": 4, "max_num_batched_tokens": 24}
    options |= {"backend": backend_with(backend_name, overlap=True), "graph_config": {"mode": "none"}}
    llm = make_llm(tiny, speculative_config=drafting(folders["dflash"], "auto", tree_nodes=0), **options)
    prompts, params = random_prompts([9, 4, 17, 9, 6]), [hot(14 + 3 * seed, seed) for seed in range(5)]
    assert token_ids(llm.generate(prompts, params)) == token_ids(plain.generate(prompts, params))
    assert min(llm.stats()["steps_per_depth"][depth] for depth in (0, 1, 3, 5)) > 0
    assert worst_error(drafts, partial(DRAFTERS["dflash"].draft_logits, tiny_oracle)) < TOLERANCE


def test_a_block_of_the_cache_is_shared_whatever_follows_it(make_llm, tiny, folders, tiny_oracle, drafts):
    llm = make_llm(tiny, speculative_config=drafting(folders["dflash2"]), block_size=4, **EAGER)
    for following, hit in (([1, 2], 0), ([3], 8), ([], 4)):
        before = llm.stats()["prefix_cache_hit_tokens"]
        llm.generate({"prompt_token_ids": [*range(10, 18), *following]}, hot(3))
        assert llm.stats()["prefix_cache_hit_tokens"] - before == hit
    assert worst_error(drafts, partial(DRAFTERS["dflash2"].draft_logits, tiny_oracle)) < TOLERANCE


@pytest.mark.parametrize("k", [2, 5])
def test_the_whole_block_runs_up_to_a_limit_and_to_the_end_of_the_context(
    make_llm, tiny, folders, plain, tiny_oracle, drafts, k
):
    """The graph's padding writes to scratch, so a row that went there too would be lost."""
    options = {"max_model_len": 32, "block_size": 4, "max_num_seqs": 2, "sanitize": False}
    options["graph_config"] = {"mode": "full_decode_only", "capture_sizes": [2 * (1 + k)]}
    llm = make_llm(tiny, speculative_config=drafting(folders["dflash2"], k), **options)
    for prompt in random_prompts([6, 25, 30]):
        params = hot(min(7, 32 - len(prompt["prompt_token_ids"])))
        assert token_ids(llm.generate(prompt, params)) == token_ids(plain.generate(prompt, params))
    assert worst_error(drafts, partial(DRAFTERS["dflash2"].draft_logits, tiny_oracle)) < TOLERANCE


@pytest.mark.parametrize("kind", DRAFTERS)
def test_drafts_use_the_targets_noise_at_every_place(make_llm, tiny, tmp_path, kind):
    """At this temperature the noise alone decides."""
    drafter = Block(kind)
    llm = make_llm(tiny, speculative_config=drafting(drafter.save(tmp_path), drafter.drafts), **EAGER)
    llm.generate(random_prompts([5, 9]), SamplingParams(temperature=1e5, seed=3, max_tokens=5 + 4 * drafter.drafts))
    assert llm.stats()["accepted_tokens"] == llm.stats()["drafted_tokens"] == 8 * drafter.drafts


@pytest.mark.parametrize(
    "drafter",
    [
        Block(draft_vocabulary=100),
        Block("dflash2", rows=8),
        Block("dspark", draft_vocabulary=100),
        Block("dspark", markov="gated", confidence=None),
        Block("dspark", markov="rnn", confidence="alone"),
    ],
    ids=lambda each: f"{each.kind}, {each.markov}",
)
@torch.no_grad()
def test_chains_lattices_and_chances(make_llm, tiny, tiny_oracle, drafts, monkeypatch, tmp_path, drafter):
    extras, ids = block.watch_extras(monkeypatch), drafter.ids.tolist()
    llm = make_llm(tiny, speculative_config=drafting(drafter.save(tmp_path), drafter.drafts), **EAGER)
    llm.generate(random_prompts([1, 9])[1], greedy(3))
    assert len(drafts) == len(extras) > 0
    for each, extra in zip(drafts, extras, strict=True):
        states, leads = drafter.states(tiny_oracle, each.history), []
        for level, token in enumerate(each.tokens):
            # A parent's own logits follow from a chain that ends in it.
            parents = extra.tokens[level - 1].tolist() if level else each.history[-1:]
            before, unary = each.tokens[: max(level - 1, 0)], each.logits[level]

            def after(parent, level=level, before=before, states=states, history=each.history):
                path = [*before, parent, 0][-level - 1 :]
                logits = drafter.logits_from(states, tiny_oracle.lm_head, history, path)[level]
                return logits + drafter.selector_bias(states[level], parent) if drafter.kind == "dflash2" else logits

            columns = unary.topk(CANDIDATES).indices
            assert extra.tokens[level].tolist() == [ids[column] for column in columns]
            expected = torch.stack([after(parent)[columns].log_softmax(0) for parent in parents])
            found = extra.logprobs[level].expand(CANDIDATES, -1)[: len(parents)]
            torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)

            columns = unary.topk(TOP_K if drafter.kind == "dflash2" else 16).indices
            chain = after([each.history[-1], *each.tokens][level])[columns]
            assert token == ids[columns[chain.argmax()]]
            leads.append(chain.softmax(0).max())
        chances = (
            drafter.chances(states, each.history, each.tokens) if drafter.confidence else torch.stack(leads).cumprod(0)
        )
        torch.testing.assert_close(extra.chances, chances, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["dflash2", slow("dflash"), slow("dspark")])
def test_a_tree_keeps_the_output_and_accepts_more_than_its_chain(make_llm, tmp_path, kind):
    """At this temperature the candidates must be chosen with the noise."""
    target, folder = make_model(tmp_path / "target"), block.save(tmp_path / "drafter", kind, top_k=16)
    prompts, accepted = random_prompts([5, 9]), []
    params = [SamplingParams(temperature=6, seed=seed, max_tokens=24) for seed in range(2)]
    expected = token_ids(make_llm(target, **EAGER).generate(prompts, params))
    for nodes in (0, 12):
        graphs = {"mode": "full_decode_only", "capture_sizes": [26]} if nodes else {"mode": "none"}
        config = drafting(folder, tree_nodes=nodes)
        llm = make_llm(target, speculative_config=config, graph_config=graphs, max_num_seqs=2, block_size=4)
        assert token_ids(llm.generate(prompts, params)) == expected
        accepted.append(llm.stats()["accepted_tokens"])
    assert 0 < accepted[0] < accepted[1]
