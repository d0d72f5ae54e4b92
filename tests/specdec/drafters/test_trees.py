"""Trees of drafts: the output stays plain decoding's, and the nodes are the likeliest ones."""

import heapq
import itertools
import logging
from dataclasses import replace

import pytest
import torch

import hal
from specdec import LLM, SamplingParams, SpecdecError
from specdec.engine.depth import DepthChooser
from specdec.worker.accepting import accept_path
from specdec.worker.runner import Runner
from tests.support import deepseek, eagle, mtp, traffic, vision
from tests.support.eagle import Head, drafting, hot
from tests.support.engine import backend_with, greedy
from tests.support.models import random_prompts, token_ids

HEAD = Head(taps=(0, 1, 1), windows=(None, None))
FEW = dict.fromkeys(HEAD.ids[:4].tolist(), 50)  # between so few tokens, a random head's tree often has the right one
PROMPTS = random_prompts([7, 12, 1])
CROWDED = {"block_size": 4, "max_model_len": 40, "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_blocks": 15}
ALONE = {"sanitize": False, "max_num_seqs": 1, "enable_prefix_caching": False, "graph_config": {"mode": "none"}}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return HEAD.save(tmp_path_factory.mktemp("head"))


@pytest.fixture
def start(make_llm, tiny, head):
    def start(k=3, nodes=9, **options):
        return make_llm(tiny, speculative_config=drafting(head, k, tree_nodes=nodes), **options)

    return start


@pytest.fixture
def plain(make_llm, tiny):
    return make_llm(tiny, **ALONE)


def tree_of(parents):
    """`parents[i]` is the row of draft i's parent."""
    mask = torch.eye(1 + len(parents), dtype=torch.bool)
    for row, parent in enumerate(parents, 1):
        mask[row] |= mask[parent]
    return mask


@pytest.mark.parametrize(
    ("sampled", "drafted", "path"),
    [
        ([9, 0, 0, 0, 0, 0], 5, [0]),
        ([1, 0, 0, 0, 0, 0], 5, [0, 1]),
        ([2, 4, 4, 0, 5, 0], 5, [0, 2, 4, 5]),
        ([2, 4, 4, 0, 5, 0], 4, [0, 2, 4]),
        ([1, 4, 4, 0, 5, 0], 5, [0, 1]),  # drafts 4 and 5 follow their parents, but under the wrong first one
        ([1, 3, 4, 5, 5, 0], 0, [0]),
    ],
)
def test_the_path_follows_the_targets_samples(sampled, drafted, path):
    drafts, tree = torch.tensor([[1, 2, 3, 4, 5]]), tree_of([0, 0, 1, 2, 4])[None]
    accepted, rows = accept_path(drafts, torch.tensor([drafted]), torch.tensor([sampled]), tree, 3)
    assert accepted.tolist() == [len(path) - 1]
    assert rows.tolist() == [[*path, *range(len(path), 4)]]


def _with_head(make, **head):
    return lambda folder: (make(folder / "target"), drafting(Head(**head).save(folder / "head")))


SETUPS = {
    "eagle3": _with_head(eagle.make_target, windows=(None, 4)),
    "eagle1": _with_head(eagle.make_target, version=1),
    "windows": _with_head(
        lambda at: eagle.make_target(at, family="qwen2", num_hidden_layers=2, **traffic.WINDOWS), taps=(0, 1, 1)
    ),
    "short-window": _with_head(lambda at: eagle.make_target(at, family="mistral", sliding_window=3)),
    "vision": _with_head(lambda at: vision.make_vision(at, "qwen3_vl"), taps=(0, 1, 2)),
    "deepseek-mtp": lambda folder: (deepseek.make_deepseek(folder), mtp.drafting(3)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "eagle1" else pytest.mark.slow) for name in SETUPS]
)
def test_mixed_passes_preemption_and_shared_prefixes_change_no_token(make_llm, backend_name, tmp_path, name):
    (model, drafter), (prompts, params) = SETUPS[name](tmp_path), traffic.requests(name == "vision")
    prompts, params = [*prompts, PROMPTS[0]], [*params, hot(24, logit_bias=FEW, logprobs=0)]
    expected = traffic.one_by_one(make_llm(model, **ALONE), prompts, params)
    crowded = CROWDED | {"num_blocks": 10} if "window" in name else CROWDED
    options = {"speculative_config": drafter | {"tree_nodes": 6}, "graph_config": {"capture_sizes": [28]}, **crowded}
    backends = [{}]
    if backend_name == "cpu":
        ragged = traffic.declaring_backend(("ragged", "expanded_attention", "tree", "latent_tree"))
        ragged.capabilities = replace(ragged.capabilities, overlap=True)
        backends.append({"backend": ragged})
        backends = {"eagle1": backends[:1], "short-window": backends[:1], "windows": backends[1:]}.get(name, backends)
    for backend in backends:
        llm = make_llm(model, **options, **backend)
        traffic.assert_same(llm.generate(prompts, params), expected)
        stats = llm.stats()
        assert stats["tree_steps"] == stats["decode_steps"] and not stats["eager_decode_steps"]
        assert stats["accepted_per_position"][1] and stats["prefix_cache_hit_tokens"]
        assert stats["preemptions"] or name == "short-window"
        assert stats["free_blocks"] == stats["num_blocks"]


OPTIONS = [
    greedy(24, logit_bias=FEW),
    greedy(24, logit_bias=FEW, frequency_penalty=1.5, presence_penalty=0.5),
    hot(24, 1, logit_bias=FEW, repetition_penalty=1.1),
    hot(24, 2, top_k=5, min_p=0.1),
    hot(24, 3, top_p=0.6),
    hot(40, 4, logit_bias=FEW, stop_token_ids=[*FEW][:1], min_tokens=9),
    hot(40, 5, logit_bias=FEW, stop=["".join(map(chr, [*FEW][1:3]))]),
    hot(2, 6),
]


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_seeds_penalties_filters_and_stops(start, plain, backend_name, overlap):
    prompts = random_prompts(range(3, 3 + len(OPTIONS)))
    llm = start(**({"backend": backend_with(backend_name, overlap=True)} if overlap else {}))
    outputs, expected = llm.generate(prompts, OPTIONS), traffic.one_by_one(plain, prompts, OPTIONS)
    assert token_ids(outputs) == token_ids(expected)
    assert [each.outputs[0].finish_reason for each in outputs] == [*["length"] * 5, "stop", "stop", "length"]
    assert llm.stats()["tree_steps"] and all(llm.stats()["accepted_per_position"])


@pytest.mark.slow
def test_a_tree_accepts_more_than_its_chain(start):
    params = [hot(40, seed) for seed in range(len(PROMPTS))]
    chain, tree = start(nodes=0, sanitize=False), start(nodes=16, sanitize=False)
    assert token_ids(chain.generate(PROMPTS, params)) == token_ids(tree.generate(PROMPTS, params))
    assert tree.stats()["accepted_tokens"] > 1.1 * chain.stats()["accepted_tokens"]
    assert [(each["tree_nodes"], each["num_speculative_tokens"]) for each in (chain.stats(), tree.stats())] == [
        (0, 3),
        (16, 3),
    ]
    assert (
        len(tree.stats()["steps_per_depth"]) == 4 and tree.stats()["drafted_tokens"] > 15 * tree.stats()["decode_steps"]
    )


def reference_paths(oracle, history, height, nodes, beam, count=16):
    """The same search with no cache, for a greedy request."""
    found, level = [], [(0.0, ())]
    for _ in range(height):
        children = []
        for cost, path in level[:beam]:
            top = HEAD.draft_logits(oracle, history, [*path, 0])[-1].topk(count)
            pairs = zip(top.values.log_softmax(0).tolist(), HEAD.ids[top.indices].tolist(), strict=True)
            children += [(cost - logprob, (*path, token)) for logprob, token in pairs]
        found += (level := heapq.nsmallest(count, children))
    return {path for _, path in heapq.nsmallest(nodes, found)}


def test_the_nodes_are_those_of_a_search_with_no_cache(start, tiny_oracle, monkeypatch):
    seen, run = [], Runner._run

    def watched(runner, plan):
        slots, buffers = runner.step.slots, runner.step.buffers
        history = [slots.tokens[slot, : slots.lengths[slot]].tolist() for slot in plan.decode_slots]
        done = [bool(slots.lengths[slot] == slots.limits[slot]) for slot in plan.decode_slots]
        result = run(runner, plan)
        for at, tokens in enumerate(history):
            drafts, tree = buffers.drafts.tensor[at].cpu(), buffers.trees.tensor[at].cpu()
            seen.extend([(tokens, {tuple(drafts[row[1:]].tolist()) for row in tree[1:]})] * (not done[at]))
        return result

    monkeypatch.setattr(Runner, "_run", watched)
    llm = start(4, 12, block_size=4)
    llm.generate(PROMPTS[:2], greedy(10))
    assert len(seen) > 10 and max(len(path) for _, paths in seen for path in paths) >= 3
    assert [paths for _, paths in seen] == [reference_paths(tiny_oracle, history, 4, 12, 3) for history, _ in seen]


def test_auto_may_go_between_chains_and_trees_at_any_step(make_llm, tiny, head, plain, monkeypatch):
    turns = itertools.cycle([6, 0, 15, 3, 0, 0, 31, 1, 6, 15])
    monkeypatch.setattr(
        DepthChooser, "choose", lambda self, requests, allowed, *_: next(filter(allowed.__contains__, turns))
    )
    llm, params = make_llm(tiny, speculative_config={"model": head}, block_size=4), [hot(30, seed) for seed in range(3)]
    assert token_ids(llm.generate(PROMPTS, params)) == token_ids(plain.generate(PROMPTS, params))
    stats = llm.stats()
    assert 0 < stats["tree_steps"] < stats["decode_steps"] - stats["steps_per_depth"][0] < stats["decode_steps"]
    assert stats["tree_nodes"] == stats["num_speculative_tokens"] == "auto"


def test_a_full_cache_and_a_full_context_only_shrink_the_tree(start, plain):
    llm, params = start(3, 20, block_size=4, max_model_len=24, num_blocks=6), hot(17, logit_bias=FEW)
    assert token_ids(llm.generate(PROMPTS[0], params)) == token_ids(plain.generate(PROMPTS[0], params))
    assert llm.stats()["accepted_tokens"] and not llm.stats()["preemptions"]


def test_more_nodes_than_the_head_has_tokens(make_llm, tiny, plain, tmp_path):
    small = Head(taps=(0, 1, 1), draft_vocabulary=5)
    llm = make_llm(tiny, speculative_config=drafting(small.save(tmp_path), 1, tree_nodes=8))
    params = hot(9, logit_bias=dict.fromkeys(small.ids.tolist(), 100))
    assert token_ids(llm.generate(PROMPTS, params)) == token_ids(plain.generate(PROMPTS, params))
    assert llm.stats()["accepted_tokens"] == 4 * len(PROMPTS)


class _WithoutMask(hal.Ops):
    def attention(self, queries, cache, batch, scale, window=None):
        return super().attention(queries, cache, batch, scale, window)


@pytest.mark.parametrize("cause", ["backend 'cpu' has no tree mask", "the target has recurrent layers"])
def test_chains_are_kept_with_one_warning(make_llm, tiny, head, tmp_path, caplog, cause):
    backend = hal.load_backend("cpu")
    if "recurrent" in cause:
        model, drafter = traffic.SETUPS["qwen3.5-mtp"](tmp_path)
    else:
        model, drafter, backend.ops = tiny, drafting(head, traffic.K), _WithoutMask()
    with caplog.at_level(logging.INFO):
        llm = make_llm(model, backend=backend, speculative_config=drafter | {"tree_nodes": 8})
        llm.generate(PROMPTS, hot(6))
    said = [(each.levelname, each.getMessage()) for each in caplog.records if "tree" in each.getMessage()]
    assert said == [("WARNING", f"Drafts are chains, not trees: {cause}.")]
    assert (llm.stats()["tree_steps"], llm.stats()["num_speculative_tokens"]) == (0, traffic.K)


def test_a_tree_with_no_room_is_not_dropped_in_silence(make_llm, tiny, head, caplog):
    llm = make_llm(tiny, speculative_config={"model": head, "tree_nodes": 32}, max_num_batched_tokens=32)
    assert llm.stats()["tree_nodes"] == 0
    assert "not trees: max_num_batched_tokens" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tree_nodes": 129}, "tree_nodes.* 0 to 128"),
        ({"tree_nodes": -1}, "tree_nodes.* 0 to 128"),
        ({"tree_nodes": "32"}, "tree_nodes.* auto or an unquoted integer"),
        ({"tree_nodes": True}, "tree_nodes"),
        ({"method": "suffix", "model": None, "tree_nodes": 8}, "tree_nodes is for the .*eagle3.* not for suffix"),
    ],
)
def test_refusals(tiny, head, keys, message):
    with pytest.raises(SpecdecError, match=message):
        LLM(tiny, speculative_config=drafting(head) | keys)


@pytest.mark.slow
def test_two_ranks(tiny, head, plain):
    params = [SamplingParams(temperature=6, seed=seed, max_tokens=20) for seed in range(3)]
    drafter = drafting(head, tree_nodes=9, lookup=True)
    with LLM(tiny, backend="cpu", dtype="float32", tensor_parallel_size=2, speculative_config=drafter) as llm:
        assert token_ids(llm.generate(PROMPTS, params)) == token_ids(plain.generate(PROMPTS, params))
        assert llm.stats()["tree_steps"] and llm.stats()["accepted_tokens"]
