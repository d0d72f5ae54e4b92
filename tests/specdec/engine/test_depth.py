"""The choice of how much to draft: on a simulated clock, then in the engine."""

import itertools
import random

import pytest

from specdec import SamplingParams
from specdec.engine.depth import DEPTHS, DepthChooser
from tests.support.engine import backend_with
from tests.support.models import make_model, random_prompts, token_ids

LIFETIME = 200  # steps, after which the drafter need not catch up on a request
COSTS = {
    "free verifying, cheap head": lambda depth: 1 + 0.05 * depth + 0.02 * bool(depth),
    "small draft model": lambda depth: 1 + 0.22 * depth,
    "costly draft model": lambda depth: 1 + 0.5 * depth,
    "bound by arithmetic": lambda depth: 1 + 0.9 * depth,
}


def simulate(chooser, cost, rate, requests, steps, rng):
    """Tokens a request per unit of time. Each step is seen one step late, and its time is noisy."""
    tokens = elapsed = idled = 0
    late = None
    for _ in range(steps):
        depth = chooser.choose(requests, DEPTHS, idled * requests)
        if late:
            chooser.observe(*late)
        accepted = [next((at for at in range(depth) if rng.random() > rate), depth) for _ in range(requests)]
        caught_up, idled = (idled * requests, 0) if depth else (0, (idled + 1) % LIFETIME or 1)
        seconds = cost(depth) + (0.5 + caught_up / 1000 if caught_up else 0)
        late = depth, requests, accepted, seconds * (1 + rng.expovariate(30)), caught_up
        tokens, elapsed = tokens + 1 + sum(accepted) / requests, elapsed + seconds
    return tokens / elapsed


def best_fixed(cost, rate):
    return max(sum(rate**at for at in range(1 + depth)) / cost(depth) for depth in range(8))


def fresh():
    return DepthChooser({depth: 1 + 0.04 * depth for depth in DEPTHS}, 3)


@pytest.mark.parametrize("requests", [1, 32])
@pytest.mark.parametrize("rate", [0, 0.3, 0.6, 0.8, 1])
@pytest.mark.parametrize("cost", COSTS)
def test_it_comes_near_the_best_fixed_depth(cost, rate, requests):
    reached = simulate(fresh(), COSTS[cost], rate, requests, 4000 if requests == 1 else 1000, random.Random(0))
    assert reached >= 0.95 * best_fixed(COSTS[cost], rate)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (32, 32), (256, 1)])
def test_it_recovers_when_the_drafter_becomes_useful(before, after):
    chooser, cost, rng = fresh(), COSTS["small draft model"], random.Random(0)
    simulate(chooser, cost, 0, before, 300, rng)
    simulate(chooser, cost, 0.8, after, 400, rng)
    assert simulate(chooser, cost, 0.8, after, 1000, rng) >= 0.9 * best_fixed(cost, 0.8)


def test_a_probe_priced_for_one_request_is_not_run_on_many():
    chooser = fresh()
    simulate(chooser, COSTS["bound by arithmetic"], 0, 1, 50, random.Random(0))
    while chooser.choose(1, DEPTHS) == 0:
        chooser.observe(0, 1, [0], 1.0, 0)
    assert chooser.choose(256, DEPTHS, behind=25_600) == 0


@pytest.mark.parametrize(("behind", "left", "wakes"), [(80, 16, False), (80, 320, True), (0, 16, True)])
def test_plain_decoding_is_left_only_if_the_catch_up_pays_off_in_time(behind, left, wakes):
    """Depth 1 turns out to promise a tenth more than 0. A catch-up on 80 tokens each costs 6 steps."""
    chooser, requests = DepthChooser({0: 1, 1: 1.04}, 0), 256
    for depth, seconds in ((1, 1.7), (0, 1.0)):
        chooser.observe(depth, requests, [depth] * requests, seconds, 0)
    assert chooser.choose(requests, (0, 1), behind * requests, left * requests) == wakes


def test_catch_ups_that_seem_free_do_not_make_probes_frequent():
    chooser, idled, total = fresh(), 0, 0
    for _ in range(2000):
        depth = chooser.choose(256, DEPTHS, idled * 256)
        caught_up, idled = (idled * 256, 0) if depth else (0, idled + 1)
        chooser.observe(depth, 256, [0] * 256, 1 + 0.5 * depth, caught_up)
        total += caught_up
    assert total < 0.1 * 2000 * 256


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_any_sequence_of_depths_gives_the_plain_output(make_llm, tiny, backend_name, monkeypatch, method, overlap):
    """The target drafts for itself, so a drafter that failed to catch up would show as a rejection."""
    prompts = random_prompts([9, 4, 17, 9, 6])
    params = [SamplingParams(seed=at, max_tokens=40, top_k=8, stop_token_ids=[at]) for at in range(5)]
    plain = token_ids(make_llm(tiny, False).generate(prompts, params))
    wishes = itertools.cycle([3, 0, 0, 0, 0, 1, 0, 7, *[0] * 20, 5])
    monkeypatch.setattr(DepthChooser, "choose", lambda self, requests, allowed, *_: min(next(wishes), allowed[-1]))
    llm = make_llm(
        tiny,
        backend=backend_with(backend_name, overlap=overlap),
        speculative_config={"method": method, "model": None if method == "ngram" else tiny},
        block_size=4,
        num_blocks=28,
        max_model_len=64,
        max_num_batched_tokens=16,
        max_num_seqs=4,
    )
    assert token_ids(llm.generate(prompts, params)) == token_ids(llm.generate(prompts, params)) == plain
    stats = llm.stats()
    assert (stats["num_speculative_tokens"], stats["eager_decode_steps"]) == ("auto", 0)
    assert min(stats["preemptions"], stats["prefix_cache_hit_tokens"], stats["steps_per_depth"][0]) > 0
    if method == "draft_model":
        outputs = llm.generate(prompts, SamplingParams(seed=1, max_tokens=40))
        assert all(output.accepted_tokens == output.drafted_tokens > 0 for output in outputs)


def test_a_useless_drafter_is_switched_off(make_llm, tiny, tmp_path, monkeypatch):
    """The engine reports to the chooser as usual, but each draft is said to cost as much as the target."""
    observe = DepthChooser.observe

    def on_a_pretend_clock(self, depth, requests, accepted, seconds, caught_up, planned):
        observe(self, depth, requests, accepted, seconds and 1.0 + planned, caught_up, planned)

    monkeypatch.setattr(DepthChooser, "observe", on_a_pretend_clock)
    llm = make_llm(tiny, False, speculative_config={"model": make_model(tmp_path, seed=5)})
    llm.generate(random_prompts([4] * 4), SamplingParams(temperature=0, max_tokens=120))
    steps = llm.stats()["steps_per_depth"]
    assert steps[0] > sum(steps[1:]) > 0


@pytest.mark.parametrize(
    ("options", "drafts"),
    [
        ({"max_num_batched_tokens": 1}, False),
        ({"graph_config": {"max_capture_size": 1}}, False),
        ({"graph_config": {"max_capture_size": 1, "mode": "none"}}, True),
    ],
)
def test_limits_that_leave_no_room_for_a_draft_get_a_warning(make_llm, tiny, caplog, options, drafts):
    llm = make_llm(tiny, False, speculative_config={"model": tiny}, **options)
    (output,) = llm.generate(random_prompts([4]), SamplingParams(max_tokens=8))
    assert (output.drafted_tokens > 0, "Nothing is drafted" in caplog.text) == (drafts, not drafts)
