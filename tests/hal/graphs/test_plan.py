import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hal

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
widths = st.integers(1, 20)
limits = st.none() | st.integers(1, 600)


@pytest.mark.parametrize(
    ("sizes", "width", "limit", "expected"),
    [
        ([1, 2, 4, 8, 16], 3, 16, (3, 6, 9)),
        ([1, 2, 4, 8], 5, None, (5, 10)),
        ([16, 4, 4, 1], 1, 16, (1, 4, 16)),
        ([8, 15, 16, 17, 64], 4, 15, (8,)),
        ([], 3, 16, ()),
    ],
)
def test_sizes(sizes, width, limit, expected, caplog):
    assert hal.CapturePlan(iter(sizes), tokens_per_request=width, max_size=limit).sizes == expected
    assert not caplog.records


def test_padding_straight_after_construction():
    plan = hal.CapturePlan([1, 2, 4, 8, 16], tokens_per_request=3, max_size=16)
    assert [plan.padded(tokens) for tokens in (1, 3, 4, 9, 10, 16)] == [3, 3, 6, 9, None, None]


def test_an_empty_plan_warns_once(caplog):
    plan = hal.CapturePlan([16], tokens_per_request=20, max_size=16)
    assert (plan.sizes, plan.max_size, plan.padded(20), plan.thinned(3).sizes) == ((), 16, None, ())
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "eagerly" in caplog.text


@pytest.mark.parametrize("bad", [0, -1, 2.0, True, "4"])
def test_bad_numbers(bad):
    for arguments in ([[bad]], [[4], bad], [[4], 1, bad]):
        with pytest.raises(hal.HalError, match=f"positive integer, not {bad!r}"):
            hal.CapturePlan(*arguments)
    for arguments in ([bad], [4, bad, 16], [4, 1, bad]):
        with pytest.raises(hal.HalError, match=f"positive integer, not {bad!r}"):
            hal.CapturePlan.covering(*arguments)


@seeded
@given(st.lists(st.integers(1, 600), max_size=12), widths, limits, st.integers(1, 700))
def test_sizes_are_the_whole_requests_that_fit(asked, width, limit, tokens):
    plan = hal.CapturePlan(asked, width, limit)
    whole = range(width, (limit or 700) + 1, width)
    assert list(plan.sizes) == [size for size in whole if any(size - width < each <= size for each in asked)]
    assert plan.max_size == limit
    assert plan.padded(tokens) == min((size for size in plan.sizes if size >= tokens), default=None)


@seeded
@given(st.integers(1, 600), widths, limits)
def test_the_default_plan_covers_every_batch_that_fits(requests, width, limit):
    plan = hal.CapturePlan.covering(requests, width, limit)
    for tokens in range(width, requests * width + 1, width):
        if limit is None or tokens <= limit:
            assert tokens <= plan.padded(tokens) <= requests * width
            assert plan.padded(tokens) - tokens <= plan.padded(tokens) / 3
        else:
            assert plan.padded(tokens) is None


@seeded
@given(st.integers(1, 600), widths, st.integers(1, 50))
def test_thinning_keeps_the_largest_size(requests, width, count):
    plan = hal.CapturePlan.covering(requests, width)
    thinned = plan.thinned(count)
    assert len(thinned.sizes) == min(count, len(plan.sizes))
    assert set(thinned.sizes) <= set(plan.sizes)
    assert thinned.sizes[-1] == requests * width


def test_sizes_must_be_a_list():
    with pytest.raises(hal.HalError, match="list of positive integers, not 16"):
        hal.CapturePlan(16)
