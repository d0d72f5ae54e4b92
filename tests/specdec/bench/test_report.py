import pytest

from specdec.bench.contenders import contenders
from specdec.bench.report import _noise, break_even, recommend
from specdec.bench.sweep import Cell
from specdec.bench.timing import Figures
from specdec.frontend.preflight import Preflight


@pytest.mark.parametrize(("cost", "k", "chance"), [(1.3, 1, 0.3), (1.875, 3, 0.5), (0.9, 3, 0), (4, 3, 1)])
def test_break_even(cost, k, chance):
    assert break_even(cost, k) == pytest.approx(chance)


def test_a_step_that_costs_more_than_it_can_yield_never_breaks_even():
    assert break_even(4.01, 3) is None


def rows(**speedups):
    return [
        {
            "name": name,
            "label": name,
            "concurrency": size,
            "speedup_over_plain": gain,
            "speculative_config": None if name == "plain" else {"model": name},
        }
        for name, gains in ({"plain": (1, 1)} | speedups).items()
        for size, gain in zip((1, 8), gains, strict=True)
    ]


def test_the_best_mean_is_recommended_with_its_losses():
    assert recommend(rows(a=(3, 0.3), b=(2.5, 0.9), c=(9, None), transformers=(5, 5)), {"model": "m"}) == {
        "label": "b",
        "speedup_over_plain": pytest.approx(1.5),
        "loses_at_concurrency": [8],
        "config": {"model": "m", "speculative_config": {"model": "b"}},
    }


def test_a_gain_within_the_noise_is_not_recommended():
    assert recommend(rows(a=(1.02, 1.02)), {"model": "m"})["config"] == {"model": "m"}


@pytest.mark.parametrize(("slowest", "label"), [(1.06, "a"), (1.04, "plain")])
def test_a_drafters_slow_passes_must_beat_plain_decodings_fast_ones(slowest, label):
    ranges = {"plain": [0.95, 1.05], "a": [slowest, 1.12]}
    found = [row | {"speedup_range": ranges[row["name"]]} for row in rows(a=(1.1, 1.1))]
    assert recommend(found, {})["label"] == label


@pytest.mark.parametrize(("step_ms", "noisy"), [(11, False), (7, True)])
def test_a_batch_may_gain_more_than_its_tokens_per_step_if_its_steps_are_no_quicker(step_ms, noisy):
    """As when only its longest answer repeats itself."""
    plain, own = Figures(1, 100, 1, 10, None, {}), Figures(1, 200, 1.4, step_ms, None, {})
    assert bool(_noise(Cell("ngram", {}, 3, 8, own), plain, dummy=False)) == noisy


def test_contenders_have_names_of_their_own(tiny):
    configs = [{"method": "ngram"}, {"method": "ngram"}, {"method": "ngram", "prompt_lookup_min": 1}]
    found = contenders(configs, [0, 1, 2], Preflight({"model": tiny}).source)
    named = [(name, config["num_speculative_tokens"]) for name, config in found]
    assert named == [("ngram", 1), ("ngram", 2), ("ngram#3", 1), ("ngram#3", 2)]


@pytest.mark.parametrize(
    ("load_format", "stated", "depths"), [("auto", None, [3, "auto"]), ("dummy", None, [3]), ("auto", 2, [2])]
)
def test_default_depths(tiny, load_format, stated, depths):
    source = Preflight({"model": tiny, "load_format": load_format}).source
    found = contenders([{"method": "ngram", "num_speculative_tokens": stated}], [], source)
    assert [config["num_speculative_tokens"] for _, config in found] == depths
