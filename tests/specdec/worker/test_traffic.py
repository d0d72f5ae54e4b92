"""Mixed passes, preemption and shared prefixes change no token and no draft, for any kind of model or drafter."""

from dataclasses import replace

import pytest
import torch

from tests.support import mtp, traffic
from tests.support.engine import backend_with, greedy
from tests.support.models import assert_greedy, oracle, random_prompts

CROWDED = {"block_size": 4, "max_model_len": 40, "max_num_seqs": 4, "max_num_batched_tokens": 16, "num_blocks": 13}
ONE_SIZE = {"capture_sizes": [4 * (1 + traffic.K)]}


@pytest.fixture
def make_ragged(make_llm, backend_name):
    """On the CPU, with a stand-in for a backend that takes ragged calls."""
    if backend_name != "cpu":
        return make_llm
    return lambda model, sanitize=True, **options: make_llm(model, backend=traffic.ragged_backend(sanitize), **options)


@pytest.mark.parametrize("name", traffic.marked(quick=("windows-draft", "eagle3", "qwen3-vl-ngram")))
def test_tokens_and_drafts_are_those_of_each_request_alone(make_llm, make_ragged, tmp_path, monkeypatch, name):
    (model, drafter), (prompts, params) = traffic.SETUPS[name](tmp_path), traffic.requests("vl" in name)
    alone = {"max_num_seqs": 1, "enable_prefix_caching": False, "graph_config": {"mode": "none"}}
    expected, seen = traffic.one_by_one(make_llm(model, **alone), prompts, params), mtp.watch_drafts(monkeypatch)
    if "eagle" in name or "mtp" in name:
        traffic.one_by_one(make_llm(model, speculative_config=drafter, **alone), prompts, params)
    drafts = {(*each.history, -1, *each.tokens): each.logits for each in seen}

    crowded = CROWDED | {"num_blocks": 8} if name in ("mistral-draft", "windows-draft") else CROWDED
    for make, mode in ((make_llm, "full_decode_only"), (make_ragged, "auto")):
        llm = make(model, speculative_config=drafter, graph_config={"mode": mode, **ONE_SIZE}, **crowded)
        plans, _ = traffic.count_plans(llm), seen.clear()
        traffic.assert_same(llm.generate(prompts, params), expected)
        stats = llm.stats()
        assert stats["target_passes"] == len(plans)
        assert stats["eager_passes"] == (0 if mode == "auto" else sum(bool(plan.prefills) for plan in plans))
        assert any(plan.prefills and plan.decode_slots for plan in plans)
        assert stats["prefix_cache_hit_tokens"] >= 12
        assert stats["preemptions"]
        assert stats["free_blocks"] == stats["num_blocks"]
        if drafts:
            known = [each for each in seen if (*each.history, -1, *each.tokens) in drafts]
            assert len(known) > 0.7 * len(seen)
            for each in known:
                torch.testing.assert_close(each.logits, drafts[(*each.history, -1, *each.tokens)], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["windows-draft", "qwen3.5-mtp", "jamba-draft", "qwen3-vl-ngram"])
@pytest.mark.parametrize("mode", ["none", "full"])
def test_ragged_passes_with_no_graph_and_with_nothing_else(make_llm, make_ragged, tmp_path, name, mode):
    (model, drafter), (prompts, params) = traffic.SETUPS[name](tmp_path), traffic.requests("vl" in name)
    expected = traffic.one_by_one(make_llm(model, False, max_num_seqs=1, enable_prefix_caching=False), prompts, params)
    graphs = {"mode": mode, "max_capture_size": 14, **ONE_SIZE}
    llm = make_ragged(model, False, speculative_config=drafter, graph_config=graphs, **CROWDED)
    traffic.assert_same(llm.generate(prompts, params), expected)
    assert llm.stats()["eager_passes"] == (0 if mode == "full" else llm.stats()["target_passes"])


@pytest.mark.parametrize("name", ["windows-draft", "eagle3", "qwen3.5-mtp", "jamba-draft"])
def test_a_depth_that_changes_between_mixed_passes(make_llm, make_ragged, tmp_path, monkeypatch, name):
    (model, drafter), (prompts, params) = traffic.SETUPS[name](tmp_path), traffic.requests()
    expected = traffic.one_by_one(make_llm(model, False, max_num_seqs=1, enable_prefix_caching=False), prompts, params)
    depths = iter([0, 0, 2, 0, 1] * 100)
    monkeypatch.setattr("specdec.engine.depth.DepthChooser.choose", lambda *_: next(depths))
    for make in (make_llm, make_ragged):
        drafter |= {"num_speculative_tokens": "auto"}
        llm = make(model, False, speculative_config=drafter, graph_config={"mode": "none"}, **CROWDED)
        plans = traffic.count_plans(llm)
        traffic.assert_same(llm.generate(prompts, params), expected)
        assert any(plan.catch_ups and plan.prefills for plan in plans)
        assert llm.stats()["accepted_tokens"]


@pytest.mark.parametrize("mode", ["none", "piecewise", "full_decode_only"])
def test_the_modes_without_prompt_graphs_have_none(make_ragged, tiny, tiny_oracle, mode):
    llm = make_ragged(tiny, False, graph_config={"mode": mode}, max_num_batched_tokens=16)
    for output in llm.generate(random_prompts([3, 30]), greedy(5)):
        assert_greedy(tiny_oracle, output.prompt_token_ids, output.outputs[0].token_ids)
    assert llm.stats()["graphs"].keys() == (set() if mode == "none" else {"target"})


def test_a_large_pass_runs_eagerly_and_is_counted(make_ragged, tiny):
    llm = make_ragged(tiny, False, graph_config={"max_capture_size": 32}, enable_prefix_caching=False)
    for length, eager in ((32, 0), (33, 1), (5, 1)):
        llm.generate(random_prompts([length]), greedy(2))
        assert llm.stats()["eager_passes"] == eager
    assert (llm.stats()["target_passes"], llm.stats()["eager_decode_steps"]) == (6, 0)


def test_a_backend_may_keep_prompt_graphs_small(make_llm, tiny):
    backend = traffic.ragged_backend(False)
    backend.settle = lambda work: replace(work, prompt_graph_tokens=32)
    llm = make_llm(tiny, backend=backend, enable_prefix_caching=False)
    for length, eager in ((32, 0), (33, 1)):
        llm.generate(random_prompts([length]), greedy(2))
        assert llm.stats()["eager_passes"] == eager


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3", "jamba-draft"])
def test_after_a_warm_up_nothing_is_captured_and_nothing_is_left_over(make_llm, make_ragged, tmp_path, name):
    (model, drafter), (prompts, params) = traffic.SETUPS[name](tmp_path), traffic.requests()
    expected = traffic.one_by_one(make_llm(model, False, max_num_seqs=1, enable_prefix_caching=False), prompts, params)
    llm = make_ragged(model, False, speculative_config=drafter, warm_up=True, graph_config=ONE_SIZE, **CROWDED)
    ready = llm.stats()
    assert ready["graphs"] == {"draft": 1, "target": 1, "prefill": 1, "mixed": 1}
    assert ready["target_passes"] == ready["graph_replays"] == ready["decode_steps"] == 0
    traffic.assert_same(llm.generate(prompts, params), expected)
    assert llm.stats()["graphs"] == ready["graphs"]


def test_a_backend_that_captures_at_load_can_be_told_not_to(make_llm, tiny, backend_name):
    backend = backend_with(backend_name, lazy_capture=False)
    assert make_llm(tiny, backend=backend, warm_up=False).stats()["graphs"] == {}


@pytest.mark.parametrize("name", ["mistral-draft", "windows-draft"])
def test_windows_let_a_request_outgrow_the_blocks_that_full_attention_would_need(make_llm, tmp_path, name):
    (model, drafter), prompts = traffic.SETUPS[name](tmp_path), random_prompts([60])
    llm = make_llm(model, False, speculative_config=drafter, block_size=4, max_model_len=100, num_blocks=16)
    (output,) = llm.generate(prompts, greedy(40))
    assert_greedy(oracle(model), output.prompt_token_ids, output.outputs[0].token_ids)
    assert (len(output.outputs[0].token_ids), llm.stats()["preemptions"]) == (40, 0)


def test_a_resting_draft_model_that_reads_on_to_free_blocks_still_drafts_right(make_llm, tmp_path, monkeypatch):
    (model, drafter), prompts = traffic.SETUPS["mistral-draft"](tmp_path), random_prompts([9])
    drafter |= {"model": model, "num_speculative_tokens": "auto"}
    llm = make_llm(model, False, speculative_config=drafter, block_size=4, max_model_len=100, num_blocks=8)
    depths, plans = iter([0] * 60 + [2] * 60), traffic.count_plans(llm)
    monkeypatch.setattr("specdec.engine.depth.DepthChooser.choose", lambda *_: next(depths))
    (output,) = llm.generate(prompts, greedy(80))
    assert_greedy(oracle(model), output.prompt_token_ids, output.outputs[0].token_ids)
    assert any(plan.catch_ups and not plan.depth for plan in plans)
    stats = llm.stats()
    assert stats["preemptions"] == 0
    assert stats["accepted_tokens"] == stats["drafted_tokens"] > 0
