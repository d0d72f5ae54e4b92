"""The whole engine over the real backend, on the emulator."""

import gc
import itertools
import logging
from dataclasses import replace
from functools import partial

import pytest
import torch

import hal
from hal.conformance import Status, select
from specdec import LLM, SamplingParams, SpecdecError
from specdec.conformance.comparison import require_same
from specdec.conformance.suite import CASES
from specdec.engine.depth import DepthChooser
from specdec.sampling import MAX_LOGPROBS
from specdec.worker.results import QueuedStep
from specdec.worker.runner import Runner
from tests.support import models
from tests.support.npu import emulated, kernels

SHAPE = {"head_dim": 64, "vocab_size": MAX_LOGPROBS, "max_position_embeddings": 256, "initializer_range": 0.15}
# They end at different times, and the second crosses into another block.
PROMPTS = models.random_prompts([5, 120, 9], vocabulary=MAX_LOGPROBS)
PARAMS = [
    SamplingParams(temperature=temperature, seed=3, max_tokens=count, logprobs=MAX_LOGPROBS)
    for temperature, count in [(0, 20), (0.8, 12), (0, 6)]
]
ONE_GRAPH = {"capture_sizes": [64]}  # of four requests, so every batch of PROMPTS is padded


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return models.make_model(tmp_path_factory.mktemp("target"), "qwen3", **SHAPE)


@pytest.fixture(scope="module")
def drafter(target, tmp_path_factory):
    return models.make_similar(target, tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module")
def plain(target):
    """Plain eager decoding with the reference ops, away from the emulator."""
    with LLM(target, backend=hal.Backend(), dtype="float16") as llm:
        return llm.generate(PROMPTS, PARAMS)


@pytest.fixture
def start(npu, target, drafter):
    made = []

    def start(method=None, k=3, model=target, draft=drafter, **options):
        if method:
            draft = draft if method == "draft_model" else None
            options["speculative_config"] = {"method": method, "model": draft, "num_speculative_tokens": k}
        defaults = {"backend": "ascend", "dtype": "float16", "max_num_seqs": 4, "graph_config": ONE_GRAPH}
        made.append(LLM(model, **defaults | options))
        return made[-1]

    yield start
    for llm in made:
        llm.close()


def assert_plain(llm, plain, dtype=torch.float16):
    for actual, expected, params in zip(llm.generate(PROMPTS, PARAMS), plain, PARAMS, strict=True):
        assert len(actual.outputs[0].token_ids) == params.max_tokens
        require_same("Against plain decoding", actual.outputs[0], expected.outputs[0], params, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["engine/plain/reference", "engine/draft-model/padded"])
def test_the_kits_engine_cases_pass(npu, name):
    (case,) = select(CASES, name)
    result = case.run(partial(hal.load_backend, "ascend"))
    assert result.status is Status.PASSED, result.trace or result.detail


@pytest.mark.parametrize(
    ("mode", "method", "k"),
    [
        ("none", None, 0),
        pytest.param("none", "ngram", 15, marks=pytest.mark.slow),
        ("none", "draft_model", 2),
        ("piecewise", "ngram", 2),
        pytest.param("piecewise", "draft_model", 5, marks=pytest.mark.slow),
        ("full_decode_only", None, 0),
        ("full_decode_only", "ngram", 4),
        ("full_decode_only", "draft_model", 1),
        pytest.param("full_decode_only", "draft_model", 15, marks=pytest.mark.slow),
        pytest.param("full", "ngram", 7, marks=pytest.mark.slow),
        ("full", "draft_model", 3),
    ],
)
def test_speculation_and_graphs_change_no_output(plain, npu, start, mode, method, k):
    llm = start(method, k, graph_config={"mode": mode, "max_capture_size": 64, **ONE_GRAPH})
    assert_plain(llm, plain)
    stats = llm.stats()
    assert stats["eager_decode_steps"] == (stats["decode_steps"] if mode == "none" else 0)
    assert ("prefill" in stats["graphs"]) == (mode == "full")
    assert not method or 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert npu.ai_cpu_ops == []


def test_every_attention_call_gets_exact_lengths_for_one_wait_a_step(npu, start, monkeypatch):
    k, layers, attend, seen = 4, 2, kernels.attention._attend, []

    def watched(query, key, value, mask, table, ends, lengths, *rest):
        seen.append((ends[0], lengths))
        attend(query, key, value, mask, table, ends, lengths, *rest)

    monkeypatch.setattr(kernels.attention, "_attend", watched)
    params = SamplingParams(seed=1, max_tokens=100, top_k=9, top_p=0.9, frequency_penalty=0.1, logprobs=2)
    deltas = start("draft_model", k).stream(PROMPTS[:2], params)
    known, gains = [len(prompt["prompt_token_ids"]) for prompt in PROMPTS[:2]], set()
    for step in range(9):
        seen.clear()
        npu.waits.clear()
        rows = [*sorted(known, reverse=True), 2, 2]  # padding is a request of two tokens
        for delta in (next(deltas), next(deltas)):
            known[delta.prompt_index] += len(delta.token_ids)
            gains.add(len(delta.token_ids))
        assert npu.waits == ["an event's synchronize"]
        passes = [(2, 0), *((1, ahead) for ahead in range(1, k)), (1 + k, k)]
        expected = [(width, [each + ahead for each in rows]) for width, ahead in passes for _ in range(layers)]
        assert step == 0 or seen == expected
    deltas.close()
    assert len(gains) > 2
    assert npu.ai_cpu_ops == []


@pytest.mark.slow
@pytest.mark.parametrize("depths", [[0], [0, 0, 3, 0, 1, 3, 0, 0, 0]], ids=["plain", "now and then"])
def test_the_host_queues_a_step_ahead_of_one_with_no_drafts(target, plain, start, monkeypatch, depths):
    wishes, events, submit, result = itertools.cycle(depths), [], Runner.submit, QueuedStep.result
    monkeypatch.setattr(DepthChooser, "choose", lambda *_: next(wishes))
    monkeypatch.setattr(Runner, "submit", lambda self, plan: events.append(plan.depth) or submit(self, plan))
    monkeypatch.setattr(QueuedStep, "result", lambda self: events.append("read") or result(self))
    llm = start("draft_model" if any(depths) else None, "auto")
    events.clear()  # of the warm-up
    assert_plain(llm, plain)
    unread, ahead = [], 0
    for event in events:
        if event == "read":
            unread.pop(0)
        else:
            assert unread in ([], [0]), "a step was queued on lengths that the host could not know"
            ahead += bool(unread)
            unread.append(event)
    assert ahead >= (5 if any(depths) else 19)

    # The step that is queued behind a stop token must leave its neighbours alone.
    stop = plain[0].outputs[0].token_ids[4]
    params = [replace(PARAMS[0], stop_token_ids=[stop]), *PARAMS[1:]]
    first, *others = llm.generate(PROMPTS, params)
    assert first.outputs[0].finish_reason == "stop"
    for actual, expected, own in zip(others, plain[1:], params[1:], strict=True):
        require_same("Beside a stop", actual.outputs[0], expected.outputs[0], own, torch.float16)


def test_each_batch_replays_the_shortest_sampler_that_serves_it(start, monkeypatch):
    llm, fewer, fewest = (start("ngram", backend_options={"max_graphs": count}) for count in (6, 5, 3))
    assert list(llm.stats()["graphs"].values()) == [1] * 6
    assert fewer.stats()["graphs"] == {"target": 1, "draft": 1, "greedy_target": 1, "greedy_draft": 1}
    assert fewest.stats()["graphs"] == {"target": 1, "draft": 1}
    types, run = [], hal.GraphRegistry.run
    monkeypatch.setattr(hal.GraphRegistry, "run", lambda self, *key: types.append(key[0]) or run(self, *key))
    for options, graph in [
        ({"top_k": 3, "top_p": 0.5}, "greedy_target"),
        ({"temperature": 2, "top_k": 128, "top_p": 0.9, "min_p": 0.01}, "small_top_k_target"),
        ({"temperature": 2, "top_k": 129}, hal.GraphType.TARGET),
        ({"temperature": 2}, hal.GraphType.TARGET),
        ({"repetition_penalty": 1.5}, hal.GraphType.TARGET),
        ({"presence_penalty": 1.5}, hal.GraphType.TARGET),
        ({"frequency_penalty": 1.5}, hal.GraphType.TARGET),
        ({"min_tokens": 1}, hal.GraphType.TARGET),
        ({"logit_bias": {1: 2}}, hal.GraphType.TARGET),
    ]:
        params = [SamplingParams(**{"temperature": 0, "seed": 1, "max_tokens": 4} | own) for own in ({}, options)]
        expected = models.token_ids(fewest.generate(PROMPTS[::2], params))
        types.clear()
        assert models.token_ids(llm.generate(PROMPTS[::2], params)) == expected
        assert types[1] == graph, "after one draft"


def test_a_large_batch_stays_off_the_ai_cpu(npu, start):
    llm = start("ngram", 1, max_num_seqs=101, graph_config={"capture_sizes": [202]})
    assert len(llm.generate(PROMPTS[0], PARAMS[2])[0].outputs[0].token_ids) == PARAMS[2].max_tokens
    assert npu.ai_cpu_ops == []


def test_limits_are_adjusted_and_reported(plain, start, caplog):
    llm = start("ngram", 20, dtype="float32", block_size=16)
    for change in ("dtype from float32 to bfloat16", "block_size from 16 to 128", "tokens from 20 to 15"):
        assert any(change in record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert_plain(llm, plain, torch.bfloat16)


@pytest.mark.parametrize("role", ["model", "draft"])
def test_a_head_size_that_the_kernel_lacks_is_refused(start, tmp_path, role):
    odd = models.make_model(tmp_path, **SHAPE | {"head_dim": 288})
    with pytest.raises(SpecdecError, match="head size of 288"):
        start("draft_model", **{role: odd})


def test_padding_and_shared_blocks_fit_the_smallest_cache(plain, start):
    llm = start("draft_model", num_blocks=2)
    assert_plain(llm, plain)
    assert llm.stats()["preemptions"] > 0
    (long,) = models.random_prompts([130], vocabulary=MAX_LOGPROBS)
    outputs = models.token_ids(llm.generate([long] * 3, SamplingParams(temperature=0, max_tokens=3)))
    assert outputs[1] == outputs[2]
    assert llm.stats()["prefix_cache_hit_tokens"] >= 256


@pytest.mark.parametrize(("mode", "sizes"), [("full_decode_only", 3), ("piecewise", 1), ("full", 3)])
def test_graph_sizes_are_trimmed_to_the_budget(plain, npu, start, caplog, mode, sizes):
    npu.streams = 6
    llm = start("ngram", max_num_seqs=16, graph_config={"mode": mode}, backend_options={"max_graphs": 6})
    assert f"to {sizes} to fit the device" in caplog.text
    assert_plain(llm, plain)
    assert llm.stats()["eager_decode_steps"] == 0


def test_a_budget_too_small_for_one_size_is_refused(start):
    with pytest.raises(SpecdecError, match=r"needs 2 graphs .*max_graphs.* limit is 1"):
        start("ngram", backend_options={"max_graphs": 1})


@pytest.mark.parametrize(("budget", "words"), [({"streams": 1}, "207008"), ({"events": 5}, "207007")])
def test_a_start_that_runs_out_of_graph_resources_gives_them_back(target, drafter, budget, words):
    with emulated(**budget) as npu:
        before = npu.streams, npu.events, npu.memory.used
        with pytest.raises(SpecdecError, match=f"max_graphs.*{words}"):
            LLM(target, backend="ascend", max_num_seqs=1, speculative_config={"model": drafter})
        gc.collect()
        assert (npu.streams, npu.events, npu.memory.used) == before


@pytest.mark.parametrize(("kind", "calls"), [(RuntimeError, 11), (KeyboardInterrupt, 14)], ids=["draft", "target"])
def test_the_engine_serves_on_after_an_error_in_mid_update(plain, start, monkeypatch, kind, calls):
    import torch_npu

    llm = start("draft_model")
    issue, count = torch_npu.npu_fused_infer_attention_score.out, iter(range(1000))

    def failing(**arguments):
        if next(count) == calls:
            raise kind("in mid-update")
        return issue(**arguments)

    monkeypatch.setattr(torch_npu.npu_fused_infer_attention_score, "out", failing)
    with pytest.raises(kind, match="in mid-update"):
        llm.generate(PROMPTS, PARAMS)
    assert_plain(llm, plain)
