"""Cache groups with a sliding window hold only the blocks that it reaches. Blocks are of 4 tokens."""

import pytest

from specdec.engine.executor import CacheGroup, CacheNeeds, CatchUp
from tests.support.pretend import Rig

FULL, WINDOW = CacheGroup(), CacheGroup(8)
DRAFT_MODEL = CacheNeeds(lag=1, catch_up=CatchUp.SKIPPED_TOKENS)


def held(request):
    return [sum(map(bool, blocks)) for blocks in request.placement.table.groups]


def test_a_window_bounds_the_blocks_of_its_own_group():
    rig = Rig(cache_groups=(FULL, WINDOW))
    request = rig.add(range(10), outputs=100)
    for _ in range(90):
        rig.step()
        assert held(request)[1] <= 3
    assert held(request)[0] == 25
    assert rig.scheduler.cache.free_blocks == (2 * 256 - sum(held(request))) // 2


@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_and_an_answer_may_be_far_longer_than_the_pool(overlap):
    rig = Rig(cache_groups=(WINDOW, WINDOW), depths=[7], num_blocks=7, overlap=overlap)
    totals = rig.run(range(200), outputs=200)
    assert (totals["read"], totals["preemptions"]) == (200, 0)


@pytest.mark.parametrize("snapshots", [None, 8])
def test_only_as_many_are_admitted_as_have_room_for_their_windows(snapshots):
    rig = Rig(cache_groups=(CacheGroup(16),), num_blocks=16, snapshots=snapshots)
    for number in range(8):
        rig.add([number] * 70, outputs=20)
    totals = rig.finish()
    assert (totals["read"], totals["preemptions"]) == (8 * 70, 0)


def test_a_hit_needs_only_the_blocks_that_the_window_reaches():
    rig = Rig(cache_groups=(WINDOW,), num_blocks=6)
    rig.run(range(101))
    assert rig.run(range(103))["cached"] == 100
    assert rig.run(range(50))["cached"] == 0


def test_released_blocks_are_found_until_they_are_evicted():
    rig = Rig(cache_groups=(FULL, WINDOW), token_budget=8)
    rig.run(range(60))
    assert rig.run(range(22))["cached"] == 20


def test_released_blocks_are_withdrawn_and_wiped_after_a_nan():
    rig = Rig(cache_groups=(WINDOW,))
    request = rig.add(range(30), outputs=9)
    blocks = {block for *_, block in rig.step().new_blocks}
    assert any(block == 0 for *_, block in rig.step().new_blocks)
    rig.scheduler.cache.taint(request.placement.table)
    rig.abort(request)
    rig.add(range(10))
    plan = rig.step()
    assert (set(plan.wiped_blocks), plan.prefills[0].start) == ({0, *blocks}, 0)


def test_a_resting_draft_model_holds_back_only_its_own_group():
    rig = Rig(cache_groups=(WINDOW, CacheGroup(8, drafter=True)), cache_needs=DRAFT_MODEL, depths=[0, 2])
    request = rig.add(range(10), outputs=60)
    for _ in range(40):
        rig.step(0)
    assert held(request) == [3, 13]
    assert rig.step(2).catch_ups
    rig.step(2)
    assert max(held(request)) <= 4


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("requests", [1, 3])
def test_a_resting_draft_model_reads_on_when_blocks_run_short(requests, overlap):
    groups = (CacheGroup(8, drafter=True),)
    rig = Rig(cache_groups=groups, cache_needs=DRAFT_MODEL, num_blocks=6 * requests, overlap=overlap)
    for number in range(requests):
        rig.add([number] * (10 + number), outputs=200)
    assert rig.finish()["preemptions"] == 0
