"""Step costs, learnt on a machine whose speed drifts."""

import pytest

from specdec.engine.costs import StepCosts


def costs_after(*steps):
    costs = StepCosts({2: 1.0, 3: 1.1})
    for depth, seconds in steps:
        costs.add(0, depth, depth, seconds)
    return costs


def test_a_depth_timed_in_a_slow_spell_is_cheap_again_after_it():
    costs = costs_after(*[(2, 90)] * 3, *[(2, 126)] * 3, (3, 154), (3, 154), *[(2, 126)] * 2, *[(2, 90)] * 5)
    assert [costs.seconds(0, depth, depth) for depth in (2, 3)] == pytest.approx([90, 110])


def test_a_slow_spell_does_not_flatter_the_depths_that_missed_it():
    costs = costs_after(*[(3, 110)] * 2, *[(2, 90)] * 3, *[(2, 108)] * 5)
    assert [costs.seconds(0, depth, depth) for depth in (2, 3)] == pytest.approx([108, 132])


def test_one_stall_leaves_no_trace():
    costs = costs_after(*[(3, 110)] * 2, *[(2, 90)] * 3, (2, 5000))
    assert [costs.seconds(0, depth, depth) for depth in (2, 3)] == pytest.approx([90, 110])


def test_plans_share_a_narrowed_step_s_time_only_if_they_draft_alike():
    lookup, chain = StepCosts({0: 1, 1: 1, 7: 1}), StepCosts({0: 1, 1: 1.1, 7: 1.7})
    for costs in (lookup, chain):
        costs.add(0, 7, 1, 30)
    assert lookup.seconds(0, 1, 1) == 30 > chain.seconds(0, 1, 1)


def test_a_depth_that_was_dear_for_a_small_batch_is_not_taken_as_cheap_for_a_large_one():
    costs = StepCosts({3: 1, 32: 1})
    for size, depth, seconds in ((0, 3, 10), (0, 32, 25), (12, 3, 40)):
        costs.add(size, depth, depth, seconds)
    assert costs.seconds(12, 32, 32) == 100


def test_a_depth_whose_first_step_stalled_is_tried_again():
    assert costs_after(*[(2, 90)] * 2, (3, 5000)).seconds(0, 3, 3) == pytest.approx(99)
    assert costs_after(*[(2, 90)] * 2, (3, 5000), (3, 120)).seconds(0, 3, 3) == 120
