"""Requests with one prefix compute it once, with or without recurrent state. Blocks are of 4 tokens."""

import pytest

from specdec.engine.executor import CacheNeeds, CatchUp
from specdec.engine.hashes import PrefixHasher
from tests.support.engine import greedy
from tests.support.models import assert_greedy, random_prompts
from tests.support.pretend import NAN, Rig

SYSTEM = list(range(100, 124))


def text(number, length):
    """No two numbers give the same first token."""
    return [1000 + number] * length


def chunks(plan):
    return [(chunk.start, chunk.count) for chunk in plan.prefills]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("budget", [10, 256])
@pytest.mark.parametrize("snapshots", [None, 1, 8])
def test_samples_compute_their_prompt_once(snapshots, budget, overlap):
    totals = Rig(snapshots=snapshots, token_budget=budget, overlap=overlap).run(text(0, 42), samples=4)
    assert (totals["read"], totals["cached"]) == (42 + 3 * 2, 3 * 40)


@pytest.mark.parametrize("snapshots", [None, 1, 8])
def test_prompts_that_arrive_together_compute_their_prefix_once(snapshots):
    rig = Rig(snapshots=snapshots)
    for number in range(12):
        rig.add(SYSTEM + text(number, 9))
    assert rig.finish()["read"] == 24 + 12 * 9


@pytest.mark.parametrize(
    ("needs", "shared"),
    [
        (CacheNeeds(), 8),
        (CacheNeeds(lag=1, catch_up=CatchUp.SKIPPED_TOKENS), 4),
        (CacheNeeds(lookahead=1, catch_up=CatchUp.LAST_TOKEN), 4),
    ],
)
def test_a_block_is_shared_in_the_step_that_writes_it_unless_the_drafter_has_more_to_write(needs, shared):
    rig = Rig(cache_needs=needs)
    rig.add(text(0, 8))
    rig.add(text(0, 11))
    assert chunks(rig.step()) == [(0, 8), (shared, 11 - shared)]


@pytest.mark.parametrize("options", [{"prefix_caching": False}, {"snapshots": 0}])
def test_nothing_is_shared_or_cut_without_the_means(options):
    rig = Rig(**options)
    rig.add(text(0, 10), samples=2)
    assert chunks(rig.step()) == [(0, 10), (0, 10)]


def test_a_suspects_blocks_are_not_shared_before_its_pass():
    rig = Rig()
    rig.add(text(0, 10)).suspect = True
    rig.add(text(0, 10))
    assert chunks(rig.step()) == [(0, 10), (0, 10)]


def test_a_tainted_block_is_wiped_when_its_last_holder_leaves():
    rig = Rig()
    first, second = rig.add(text(0, 6), 9), rig.add(text(0, 6), 9)
    rig.step()
    shared = first.placement.table.blocks[0]
    rig.scheduler.cache.taint(first.placement.table)
    rig.abort(first)
    assert shared not in rig.step().wiped_blocks
    rig.abort(second)
    rig.add(text(0, 6))
    plan = rig.step()
    assert (plan.wiped_blocks, chunks(plan)) == ([shared], [(0, 6)])


def test_an_engine_reads_a_prompt_once_for_all_its_samples(make_llm, tiny, tiny_oracle):
    llm = make_llm(tiny, block_size=4)
    (output,) = llm.generate(random_prompts([14]), greedy(4, n=3))
    for sample in output.outputs:
        assert_greedy(tiny_oracle, output.prompt_token_ids, sample.token_ids)
    assert llm.stats()["prompt_tokens"] - llm.stats()["prefix_cache_hit_tokens"] == 14 + 2 * 2


def test_an_engine_lets_a_long_chunk_read_what_a_short_one_writes_in_the_same_step(make_llm, tiny, tiny_oracle):
    llm, prefix = make_llm(tiny, block_size=4), list(range(20, 28))
    prompts = [{"prompt_token_ids": prefix + rest} for rest in ([5], list(range(30, 80)))]
    for output in llm.generate(prompts, greedy(6)):
        assert_greedy(tiny_oracle, output.prompt_token_ids, output.outputs[0].token_ids)
    assert (llm.stats()["prefix_cache_hit_tokens"], llm.stats()["non_finite_rechecks"]) == (8, 0)


def test_a_hybrids_next_turn_starts_from_the_last_edge_of_the_prompt_before():
    rig = Rig(snapshots=4)
    first = rig.add(text(0, 22), outputs=9)
    assert [chunks(rig.step()) for _ in range(2)] == [[(0, 20)], [(20, 2)]]
    rig.finish()
    assert rig.run(first.tokens + text(1, 5))["cached"] == 20


def test_a_prompt_of_one_block_is_not_cut():
    assert Rig(snapshots=4).run(text(0, 4))["snapshots"] == 0


def test_a_snapshot_is_made_where_a_prompt_stops_matching_and_outlasts_unrelated_prompts():
    rig = Rig(snapshots=4)
    assert [rig.run(SYSTEM + text(number, 9))["cached"] for number in range(3)] == [0, 0, 24]
    for number in range(12):
        rig.run(text(number, 9), samples=2)
    assert rig.run(SYSTEM + text(3, 9))["cached"] == 24


def test_the_least_recently_used_snapshot_gives_way():
    rig = Rig(snapshots=2)
    assert [rig.run(text(number, 9))["cached"] for number in (0, 1, 2, 1, 0)] == [0, 0, 0, 8, 0]


def test_small_chunks_of_a_long_prompt_leave_few_snapshots():
    rig = Rig(snapshots=16, token_budget=10)
    assert rig.run(text(0, 402))["snapshots"] == 4
    assert rig.run(text(0, 250) + text(1, 9))["cached"] >= 200


def test_many_partings_cost_a_prompt_few_steps():
    rig = Rig(snapshots=64)
    first = rig.add(text(0, 90))
    for blocks in range(1, 20):
        rig.add(text(0, 4 * blocks) + text(blocks, 2))
    for _ in range(6):
        rig.step()
    assert len(first.tokens) > first.prompt_length


def test_a_request_that_waits_for_a_snapshot_lets_others_pass_and_outlives_its_maker():
    rig = Rig(snapshots=8)
    maker = rig.add(SYSTEM + text(0, 9))
    rig.add(SYSTEM + text(1, 2))
    twin, unrelated = rig.add(SYSTEM + text(0, 9)), rig.add(text(2, 3))
    rig.step()
    assert list(rig.scheduler.running) == [maker, unrelated]
    rig.abort(maker)
    assert chunks(rig.step()) == [(24, 2), (24, 8)]
    rig.finish()
    assert twin.finish_reason == "length"


def test_a_request_that_meets_a_nan_withdraws_its_snapshots():
    rig = Rig(snapshots=4)
    rig.device.spoils = lambda slot: True
    rig.add(text(0, 10))
    rig.step()
    assert list(rig.device.snapshots.values()) == [NAN]
    rig.device.spoils = lambda slot: False
    rig.finish()
    totals = rig.run(text(0, 10))
    assert (totals["restores"], totals["rechecks"]) == (0, 0)


def test_a_step_looks_at_few_of_a_thousand_waiting_requests(monkeypatch):
    rig, seen, digest = Rig(snapshots=8), set(), PrefixHasher.digest
    for number in range(1000):
        rig.add(SYSTEM + text(number, 9))
    monkeypatch.setattr(PrefixHasher, "digest", lambda self, each, edge: seen.add(each) or digest(self, each, edge))
    rig.step(), rig.step()
    assert len(rig.scheduler.running) == 8
    assert len(seen) < 64
