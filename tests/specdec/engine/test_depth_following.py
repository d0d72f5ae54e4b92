"""`auto` on a simulated clock: text that changes, weak drafters, block drafters, trees and narrowed steps."""

import random
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import pytest

from specdec.engine.depth import DEPTHS, DepthChooser

ANSWER, TREE = 128, 32
DEEP = (*DEPTHS, 11, 15)


@dataclass(frozen=True)
class Setup:
    cost: Callable[[int, int], float]  # of a step, by the depths planned and verified
    floor: Callable[[int], float]
    depths: tuple[int, ...] = DEPTHS
    trees: Mapping[int, int] = field(default_factory=dict)
    catch_up: float = 0.5


def chain(each):
    return Setup(lambda planned, _: 1 + each * planned, lambda depth: 1 + each / 2 * depth)


def block(each, depths=DEEP, trees=None):
    return Setup(lambda k, _: 1 + 0.2 * bool(k) + each * k, lambda depth: 1 + 0.12 * bool(depth), depths, trees or {})


def narrowed(draft_pass):
    """A lookup, if a pass costs nothing."""
    return Setup(lambda k, verified: 1 + draft_pass * k + 0.1 * verified, lambda k: 1 + draft_pass / 3 * k, DEEP, {}, 0)


@dataclass(frozen=True)
class Text:
    chance: Callable[[int], float]  # that the draft at a place is accepted, if those before it were
    tree_odds: float = 1  # over a chain's
    drafted: float = 1  # the share of steps with drafts worth verifying

    def chances(self, setup, depth):
        gain = self.tree_odds if depth in setup.trees else 1
        return [gain * p / (gain * p + 1 - p) for p in map(self.chance, range(setup.trees.get(depth, depth)))]

    def rate(self, setup, depth):
        """Tokens in a unit of time, at a fixed depth."""
        going, accepted = 1, 0
        for chance in self.chances(setup, depth):
            going *= chance
            accepted += going
        seconds = self.drafted * setup.cost(depth, depth) + (1 - self.drafted) * setup.cost(depth, 0)
        return (1 + self.drafted * accepted) / seconds


def flat(chance, **options):
    return Text(lambda _: chance, **options)


class Simulation:
    """Each step is seen one step late, and its time is noisy."""

    def __init__(self, setup, requests, seed=0):
        self.setup, self.requests, self.rng = setup, requests, random.Random(seed)
        self.chooser = DepthChooser({depth: setup.floor(depth) for depth in setup.depths}, 3, setup.trees)
        self.late, self.plans = None, Counter()

    def answer(self, text):
        """Its time, over what the best fixed depth would take."""
        setup, requests, rng, tokens, elapsed, behind = self.setup, self.requests, self.rng, 0, 0, 0
        while tokens < ANSWER:
            planned = self.chooser.choose(requests, setup.depths, behind, (ANSWER - tokens) * requests * bool(behind))
            if self.late:
                self.chooser.observe(*self.late)
            verified = planned if rng.random() < text.drafted else 0
            chances = [*text.chances(setup, verified), -1]
            accepted = [next(at for at, p in enumerate(chances) if rng.random() > p) for _ in range(requests)]
            caught_up, behind = (behind, 0) if planned else (0, behind + requests * bool(setup.catch_up))
            seconds = setup.cost(planned, verified) + bool(caught_up) * (setup.catch_up + caught_up / 1000)
            self.late = verified, requests, accepted, seconds * (1 + rng.expovariate(30)), caught_up, planned
            tokens, elapsed = tokens + 1 + sum(accepted) / requests, elapsed + seconds
            self.plans[planned] += 1
        return elapsed / tokens * max(text.rate(setup, depth) for depth in setup.depths)

    def speed(self, text, answers):
        """As a share of the best fixed depth's."""
        return answers / sum(self.answer(text) for _ in range(answers))


def steady(setup, text, requests):
    simulation = Simulation(setup, requests)
    return simulation.speed(text, 80 if requests == 1 else 12), simulation.plans


CHANGES = {
    "copying after chat": (chain(0.44), flat(0.6), flat(0.97)),
    "chat after copying": (chain(0.44), flat(0.97), flat(0.6)),
    "a cheap drafter improves": (chain(0.22), flat(0.5), flat(0.95)),
    "a cheap drafter fails": (chain(0.22), flat(0.95), flat(0)),
    "a block drafter worsens": (block(0.08), flat(0.95), flat(0.4)),
    "a lookup finds matches": (narrowed(0), flat(0.4, drafted=0.3), flat(0.9)),
    "a lookup loses them": (narrowed(0), flat(0.9), flat(0.4, drafted=0.3)),
}


def after_a_change(setup, before, after, requests):
    """The speeds of the first and the second answer."""
    times = []
    for seed in range(12 if requests == 1 else 3):
        simulation = Simulation(setup, requests, seed)
        simulation.speed(before, 4)
        times.append([simulation.answer(after) for _ in range(2)])
    return [len(times) / sum(each) for each in zip(*times, strict=True)]


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_a_change_within_an_answer(change, requests):
    first, second = after_a_change(*CHANGES[change], requests)
    assert first >= (0.85 if requests == 1 else 0.9)
    assert second >= 0.93


@pytest.mark.parametrize("requests", [1, 16])
def test_a_drafter_that_was_switched_off_is_back_within_an_answer(requests):
    first, second = after_a_change(chain(0.22), flat(0), flat(0.95), requests)
    assert first >= 0.6  # plain decoding would give 0.38
    assert second >= 0.93


WEAK = {"head": (chain(0.05), flat(0.15)), "draft model": (chain(0.22), flat(0.35)), "block": (block(0.08), flat(0.4))}


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("drafter", WEAK)
def test_a_weak_drafter_that_pays_stays_on(drafter, requests):
    speed, plans = steady(*WEAK[drafter], requests)
    assert speed >= 0.96
    assert plans[0] < 0.15 * plans.total()


FADING = Text(lambda at: 0.85 - 0.015 * at, tree_odds=1.6)
BLOCKS = {
    "fading, nearly free": (block(0.003, tuple(range(16))), FADING),
    "a cliff": (block(0.05), Text(lambda at: 0.9 if at < 3 else 0.3)),
    "a hard start": (block(0.03), Text(lambda at: 0.9 if at else 0.3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("drafter", BLOCKS)
def test_acceptance_may_vary_by_position(drafter, requests):
    assert steady(*BLOCKS[drafter], requests)[0] >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize(
    ("setup", "text", "least", "most"),
    [
        pytest.param(block(0.004, (*DEEP, TREE), {TREE: 15}), FADING, 0.8, 1, id="cheap"),
        pytest.param(block(0.08, (*DEEP, TREE), {TREE: 15}), FADING, 0, 0.01, id="dear"),
        pytest.param(block(0.012, (*DEEP, TREE), {TREE: 15}), Text(FADING.chance), 0, 0.25, id="no better"),
        pytest.param(block(0.004, (15, TREE), {TREE: 15}), FADING, 0.8, 1, id="beside one chain"),
        pytest.param(block(0.02, (0, 1, 3, 7, 8, 15), {8: 4}), flat(0.5, tree_odds=3), 0.8, 1, id="between chains"),
    ],
)
def test_a_tree_is_used_where_it_pays(setup, text, least, most, requests):
    speed, plans = steady(setup, text, requests)
    assert speed >= 0.94
    assert least <= sum(plans[nodes] for nodes in setup.trees) / plans.total() <= most


def test_a_tree_is_for_small_batches_only():
    """Verifying is free up to 64 tokens a step."""
    simulation, shares = Simulation(block(0, (*DEEP, TREE), {TREE: 15}), 1), []
    for requests in (1, 16, 1):
        simulation.requests, simulation.plans = requests, Counter()
        simulation.setup = Setup(
            lambda k, _, n=requests: 0.2 * bool(k) + max(1, n * (1 + k) / 64), None, (*DEEP, TREE), {TREE: 15}
        )
        simulation.speed(FADING, 20)
        shares.append(simulation.plans[TREE] / simulation.plans.total())
    assert min(shares[0], shares[2]) > 0.7
    assert shares[1] < 0.02


@pytest.mark.parametrize(("draft_pass", "plans_deep"), [(0, True), (0.06, False)], ids=["lookup", "neural"])
def test_a_plan_is_judged_by_what_its_narrowed_steps_give_and_cost(draft_pass, plans_deep):
    """Three steps in four verify nothing, and the drafts of the fourth are good."""
    speed, plans = steady(narrowed(draft_pass), flat(0.92, drafted=0.25), 1)
    assert speed >= 0.95
    assert (plans[11] + plans[15] > plans.total() / 2) == plans_deep
