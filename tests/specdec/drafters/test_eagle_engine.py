"""Heads in a running engine: graphs, chunks, the prefix cache, preemption, and the options of a request."""

import itertools
import logging
from functools import partial

import pytest
import torch

from specdec import LLM, SamplingParams
from specdec.engine.depth import DepthChooser
from tests.support import eagle
from tests.support.eagle import TOLERANCE, Head, drafting, hot, worst_error
from tests.support.engine import backend_with, engine_of, greedy, worker_of
from tests.support.models import assert_greedy, make_model, oracle, random_prompts, token_ids
from tests.support.npu import emulated

# With a second layer, a cache entry also depends on the entries before it.
HEADS = {
    "eagle3": Head(taps=(0, 1, 1), windows=(None, None)),
    "eagle": Head(version=1, own_head=False),
}
HEAD = HEADS["eagle3"]
PROMPTS = random_prompts([7, 12])
# Between so few tokens, a random head's greedy drafts are often right.
FEW = dict.fromkeys(HEAD.ids[:3].tolist(), 50)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: head.save(tmp_path_factory.mktemp(name)) for name, head in HEADS.items()}


@pytest.fixture
def start(make_llm, tiny, folders):
    def start(method="eagle3", k=3, **options):
        return make_llm(tiny, speculative_config=drafting(folders[method], k), **options)

    return start


@pytest.fixture
def plain(make_llm, tiny):
    return make_llm(tiny, sanitize=False, graph_config={"mode": "none"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "mode", "overlap"),
    [
        ("eagle3", "none", False),
        ("eagle3", "piecewise", False),
        ("eagle3", "full_decode_only", True),
        ("eagle3", "full", False),
        ("eagle", "full", True),
    ],
)
def test_draft_logits_after_rejections_chunks_prefix_hits_and_preemptions(
    start, plain, tiny_oracle, drafts, backend_name, method, mode, overlap
):
    options = {"block_size": 4, "num_blocks": 15, "max_model_len": 48, "max_num_seqs": 3, "max_num_batched_tokens": 13}
    options["graph_config"] = {"mode": mode, "capture_sizes": [4, 12]}
    if overlap:
        options["backend"] = backend_with(backend_name, overlap=True)
    llm, prompts = start(method, **options), random_prompts([1, 19, 4, 14])
    params = [hot(18, seed) for seed in range(4)]
    outputs = llm.generate(prompts, params)
    assert token_ids(outputs) == token_ids(plain.generate(prompts, params))
    hits = llm.stats()["prefix_cache_hit_tokens"]
    llm.generate({"prompt_token_ids": outputs[-1].prompt_token_ids + token_ids(outputs)[-1]}, hot(4))

    assert worst_error(drafts, partial(HEADS[method].draft_logits, tiny_oracle)) < TOLERANCE
    stats = llm.stats()
    assert stats["prefix_cache_hit_tokens"] - hits > 14, "the second turn reuses blocks that decoding wrote"
    assert stats["preemptions"] > 0
    assert stats["accepted_per_position"][0] < stats["drafted_per_position"][0]
    assert method == "eagle" or stats["accepted_per_position"][2] > 0
    assert stats["eager_decode_steps"] == (stats["decode_steps"] if mode == "none" else 0)


@pytest.mark.parametrize(("method", "overlap"), [("eagle3", False), ("eagle3", True), ("eagle", False)])
def test_draft_logits_are_right_again_after_steps_with_no_drafts(
    start, plain, tiny_oracle, drafts, backend_name, monkeypatch, method, overlap
):
    wishes = itertools.cycle([3, 0, 1, 0, 0, 0, 0, 0, 3, 5, 0])
    monkeypatch.setattr(DepthChooser, "choose", lambda self, requests, allowed, *_: min(next(wishes), allowed[-1]))
    options = {"block_size": 4, "num_blocks": 20, "max_model_len": 48, "max_num_seqs": 4, "max_num_batched_tokens": 24}
    llm = start(method, "auto", backend=backend_with(backend_name, overlap=overlap), **options)
    prompts, params = random_prompts([9, 4, 17, 9, 6]), [hot(14 + 3 * seed, seed) for seed in range(5)]
    outputs = llm.generate(prompts, params)
    assert token_ids(outputs) == token_ids(plain.generate(prompts, params))
    llm.generate({"prompt_token_ids": outputs[-1].prompt_token_ids + token_ids(outputs)[-1]}, hot(12))
    stats = llm.stats()
    assert min(stats["preemptions"], stats["prefix_cache_hit_tokens"], *stats["steps_per_depth"][:2]) > 0
    assert worst_error(drafts, partial(HEADS[method].draft_logits, tiny_oracle)) < TOLERANCE


def test_a_resumed_request_is_read_again_with_its_own_tokens_at_chunk_edges(start, plain, tiny_oracle, drafts):
    llm = start(max_num_batched_tokens=8, max_num_seqs=1, enable_prefix_caching=False)
    prompt, scheduler, made = random_prompts([1, 10])[1], engine_of(llm).scheduler, []
    for delta in llm.stream(prompt, hot(32)):
        made += delta.token_ids
        if len(made) - len(delta.token_ids) < 20 <= len(made):
            (request,) = scheduler.running
            scheduler.remove(request)
            scheduler.add(request)
    assert [made] == token_ids(plain.generate(prompt, hot(32)))
    assert len(drafts[-1].history) > 34
    assert worst_error(drafts, partial(HEAD.draft_logits, tiny_oracle)) < TOLERANCE


def test_a_block_is_shared_only_if_the_token_after_it_is_the_same(start, tiny_oracle, drafts):
    llm, shared = start(block_size=4), list(range(10, 18))
    for following, hit in (([1, 2], 0), ([3, 2], 4), ([1, 5], 8), ([], 4)):
        before = llm.stats()["prefix_cache_hit_tokens"]
        llm.generate({"prompt_token_ids": shared + following}, hot(3))
        assert llm.stats()["prefix_cache_hit_tokens"] - before == hit
    assert worst_error(drafts, partial(HEAD.draft_logits, tiny_oracle)) < TOLERANCE


def test_drafting_up_to_the_end_of_the_context(start, plain, tiny_oracle, drafts):
    llm = start(k=6, max_model_len=32, block_size=4, num_blocks=8, max_num_seqs=1)
    for prompt in random_prompts([25, 30, 31]):
        count = 32 - len(prompt["prompt_token_ids"])
        assert token_ids(llm.generate(prompt, hot(None))) == token_ids(plain.generate(prompt, hot(count)))
    for each in drafts:  # rows past the context are written to scratch, and their drafts are never committed
        each.tokens, each.logits = (part[: 32 - len(each.history)] for part in (each.tokens, each.logits))
    assert worst_error(drafts, partial(HEAD.draft_logits, tiny_oracle)) < TOLERANCE


@pytest.mark.parametrize(("k", "sizes"), [(2, [3, 6, 9]), (4, [5, 10]), (6, [7, 14])])
def test_sizes_that_are_no_multiple_of_a_step_are_adjusted(start, plain, caplog, k, sizes):
    caplog.set_level(logging.INFO)
    llm = start(k=k, sanitize=k == 2, graph_config={"mode": "full_decode_only", "capture_sizes": [1, 2, 4, 8]})
    for prompts in (PROMPTS[:1], PROMPTS):
        params = greedy(8, logit_bias=FEW)
        assert token_ids(llm.generate(prompts, params)) == token_ids(plain.generate(prompts, params))
    stats = llm.stats()
    assert stats["capture_sizes"] == sizes
    assert f"Capture sizes are {sizes}" in caplog.text
    assert stats["graph_replays"] == 2 * stats["decode_steps"], "all k draft steps are one graph"


def test_34_sizes_use_the_buffers_of_the_largest_alone(start, backend_name):
    def layout(registry):
        return {name: (each.tensor.data_ptr(), each.tensor.nbytes) for name, each in registry.buffers.items()}

    def with_sizes(sizes):
        graphs = {"mode": "full_decode_only", "capture_sizes": sizes}
        options = {"max_num_seqs": 34, "max_model_len": 32, "graph_config": graphs}
        llm = start(k=2, backend=backend_with(backend_name, lazy_capture=True), **options)
        registry = worker_of(llm).registry
        tables = vars(worker_of(llm).runner.step.drafter)
        keys, states = registry.uncaptured(), tables["_states"].data_ptr()
        registry.capture(*keys[0])
        largest = layout(registry)
        for key in keys:
            registry.capture(*key)
        llm.generate(PROMPTS, hot(4))
        assert (layout(registry), tables["_states"].data_ptr()) == (largest, states)
        assert llm.stats()["graphs"] == {"target": len(sizes), "draft": len(sizes)}
        return llm.stats()["static_buffer_bytes"], {name: size for name, (_, size) in largest.items()}

    assert with_sizes(list(range(3, 103, 3))) == with_sizes([102])


def test_unseeded_requests_all_differ(start):
    llm, params = start(k=4, sanitize=False, max_num_seqs=20), SamplingParams(temperature=3, max_tokens=32)
    outputs = [output for _ in range(20) for output in llm.generate(PROMPTS[0], params)]
    outputs += llm.generate([PROMPTS[0]] * 20, params)
    assert len(set(map(tuple, token_ids(outputs)))) == 40


def test_penalties_act_as_in_plain_decoding(start, plain):
    values = {"frequency_penalty": (-2, 2), "presence_penalty": (-2, 2), "repetition_penalty": (0.95, 1.05)}
    bias = dict.fromkeys(HEAD.ids[:6].tolist(), 50)
    params = [greedy(16, logit_bias=bias)]
    params += [greedy(16, logit_bias=bias, **{name: value}) for name, pair in values.items() for value in pair]
    llm, prompts = start(sanitize=False), [PROMPTS[0]] * len(params)
    unpenalised, *outputs = token_ids(llm.generate(prompts, params))
    assert [unpenalised, *outputs] == token_ids(plain.generate(prompts, params))
    assert all(outputs[at : at + 2] != [unpenalised] * 2 for at in (0, 2, 4))
    assert llm.stats()["accepted_tokens"] > 0


@torch.no_grad()
def test_logprobs_off_and_with_0_and_5_alternatives_in_one_batch(start, tiny_oracle):
    llm = start()
    off, *outputs = llm.generate([PROMPTS[1]] * 3, [hot(logprobs=count) for count in (None, 0, 5)])
    assert off.outputs[0].logprobs is None
    assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]
    for output, count in zip(outputs, (0, 5), strict=True):
        sample = output.outputs[0]
        logits = tiny_oracle(torch.tensor([output.prompt_token_ids + sample.token_ids])).logits[0, -13:-1]
        for token, entry, expected in zip(sample.token_ids, sample.logprobs, logits.log_softmax(-1), strict=True):
            wanted = {at: float(expected[at]) for at in [token, *expected.topk(count).indices.tolist()]}
            assert {at: each.logprob for at, each in entry.items()} == pytest.approx(wanted, abs=TOLERANCE)


@pytest.mark.parametrize(("bias", "warnings"), [(None, 1), (FEW, 0)], ids=["never right", "often right"])
def test_very_low_acceptance_warns_once(start, tiny_oracle, caplog, bias, warnings):
    llm = start(sanitize=False)
    for seed in range(2):
        outputs = llm.generate(random_prompts([5] * 8, seed), greedy(40, logit_bias=bias))
    assert llm.stats()["drafted_per_position"][0] > 256
    found = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert ["eagle3 drafter's acceptance is very low" in m and "Likely causes" in m for m in found] == [True] * warnings
    if not bias:
        assert_greedy(tiny_oracle, outputs[0].prompt_token_ids, token_ids(outputs)[0])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full_decode_only", "piecewise"])
def test_eagle3_on_the_emulated_ascend_backend(folders, drafts, tmp_path, mode):
    target = make_model(tmp_path, head_dim=eagle.HEAD_SIZE, max_position_embeddings=256, initializer_range=0.1)
    options = {"dtype": "float16", "max_num_seqs": 3, "num_blocks": 3, "max_num_batched_tokens": 64}
    options |= {
        "speculative_config": drafting(folders["eagle3"]),
        "graph_config": {"mode": mode, "capture_sizes": [12]},
    }
    with emulated() as npu, LLM(target, backend="ascend", **options) as llm:
        llm.generate(random_prompts([124, 125]), [hot(14, seed) for seed in range(2)])
        stats, slow = llm.stats(), list(npu.ai_cpu_ops)
    assert worst_error(drafts, partial(HEAD.draft_logits, oracle(target))) < 0.05
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert (stats["preemptions"] > 0, stats["eager_decode_steps"], slow) == (True, 0, [])
