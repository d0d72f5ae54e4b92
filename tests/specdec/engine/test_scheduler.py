"""The scheduler and the cache manager under random traffic, on a pretend device that checks every read."""

import random
from collections import Counter

import pytest

from specdec import SamplingParams
from specdec.engine.cache import CacheManager
from specdec.engine.executor import CacheGroup, CacheNeeds, CatchUp
from specdec.engine.hashes import PrefixHasher
from specdec.engine.request import Request
from specdec.engine.scheduler import Scheduler
from specdec.engine.snapshots import SnapshotStore
from tests.support.pretend import STOP, Rig, spec_of

LONGEST = 40
NEEDS = [
    CacheNeeds(),
    CacheNeeds(lag=1, catch_up=CatchUp.SKIPPED_TOKENS),
    CacheNeeds(catch_up=CatchUp.SKIPPED_TOKENS),
    CacheNeeds(lookahead=1, catch_up=CatchUp.LAST_TOKEN),
]


def random_rig(seed, windows, state):
    """Its pool is the least that the workers promise, or little more."""
    rng = random.Random(seed)
    k, size, slots, needs = rng.choice([0, 1, 3, 5]), rng.choice([1, 2, 4]), rng.randint(1, 5), rng.choice(NEEDS)
    spans = [rng.randint(1, 12), *rng.choices([None, 3, 8], k=rng.randint(0, 2))] if windows else [None]
    rng.shuffle(spans)
    drafter = rng.randrange(len(spans)) if needs != CacheNeeds() else None
    least = sum(min(LONGEST // size, -(-((span or LONGEST) + k + 2) // size) + 2) for span in spans)
    return Rig(
        seed,
        depths=rng.choice([[k], [0, k]]),
        block_size=size,
        num_blocks=-(-least // len(spans)) + rng.choice([0, 0, 2, 6, 30]),
        cache_groups=tuple(CacheGroup(span, at == drafter) for at, span in enumerate(spans)),
        snapshots=rng.choice([0, 1, 2, 4, 16]) if state else None,
        max_num_seqs=slots,
        token_budget=slots * (1 + k) + rng.choice([0, 3, 9, 40]),
        prefix_caching=rng.random() < 0.9,
        oversubscribed_blocks=windows or rng.random() < 0.7,
        overlap=rng.random() < 0.5,
        cache_needs=needs,
        mixed_sizes=(4, 8, 16) if seed % 2 else (),
    )


def simulate(seed, windows=False, state=False):
    rig = random_rig(seed, windows, state)
    rng, risk = rig.rng, rig.rng.choice([0, 0, 0.02])
    rig.device.spoils = lambda slot: rng.random() < risk
    for _ in range(60):
        while rng.random() < 0.2:
            base = rng.choice(rig.requests).tokens if rig.requests and rng.random() < 0.7 else []
            prompt = [t for t in base[: rng.randint(0, 26)] if t != STOP] + rng.choices(range(3), k=rng.randint(1, 12))
            rig.add(prompt, rng.randint(1, LONGEST - len(prompt)), rng.choice([1, 1, 1, 3]), {STOP})
        if rig.live and rng.random() < 0.06:
            rig.abort(rng.choice(rig.live))
        rig.step(prompt_tokens=rng.choice([None, None, None, 0, 2]))
    return rig.finish()


@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("windows", [False, True])
def test_no_block_or_snapshot_is_lost_or_shared_wrongly(windows, state):
    totals = sum((simulate(seed, windows, state) for seed in range(100)), Counter())
    assert min(totals["preemptions"], totals["rechecks"]) > 20
    assert totals["cached"] > 200
    assert totals["restores"] > 100 or not state
    assert totals["released"] > 1000 or not windows


def with_attribute(cls, name, value):
    """A constructor that ends by spoiling one attribute."""
    construct = cls.__init__
    return cls, "__init__", lambda self, *args: construct(self, *args) or setattr(self, name, value)


FAULTS = {
    "a hash that ignores the following token": with_attribute(PrefixHasher, "_lookahead", 0),
    "a window that ignores the drafter's second look": with_attribute(CacheManager, "_reread", 0),
    "a snapshot restored from the wrong place": (SnapshotStore, "use", lambda self, digest, protect: 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_notices(monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(AssertionError):
        [simulate(seed, windows=True, state=True) for seed in range(100)]


def test_drafts_count_against_the_token_budget():
    scheduler = Scheduler(spec_of(depths=[3], block_size=16, token_budget=32))
    for _ in range(6):
        scheduler.add(Request([1], SamplingParams(), 99))
    scheduler.schedule(3)
    scheduler.add(Request([1] * 200, SamplingParams(), 256))
    plan = scheduler.schedule(3).plan
    assert (len(plan.decode_slots), [chunk.count for chunk in plan.prefills]) == (6, [8])


def test_the_outlook_is_bounded_by_each_limit_and_by_what_was_written():
    scheduler = Scheduler(spec_of(max_num_seqs=2))
    near, far, waiting = (Request([1, 2], SamplingParams(), limit) for limit in (10, 200, 200))
    for request in (near, far, waiting):
        scheduler.add(request)
    scheduler.schedule(0)
    for request in (near, far):
        request.tokens += [1] * 5
    assert scheduler.ahead == 3 + 4 * 5


@pytest.mark.parametrize(
    ("queued", "length", "chunks"),
    [(2, 20, [15, 5]), (1, 20, [20, 0]), (2, 40, [40, 0]), (2, 5, [5, 0])],
    ids=["cut to a graph", "nobody queues", "past the graphs", "below them"],
)
def test_a_saturated_step_fills_a_graph(queued, length, chunks):
    rig = Rig(max_num_seqs=2, mixed_sizes=(16, 32), prefix_caching=False)
    rig.add([0], outputs=20)
    rig.step()
    rig.add([1] * length, outputs=20, samples=queued)
    assert [sum(chunk.count for chunk in rig.step().prefills) for _ in chunks] == chunks
    rig.finish()
