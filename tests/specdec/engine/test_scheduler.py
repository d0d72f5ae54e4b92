"""The scheduler and block pool against a pretend device whose cache entries name the text they were made from."""

import random
from collections import Counter

import pytest

from specdec import SamplingParams
from specdec.engine.blocks import BlockPool
from specdec.engine.cache import CacheManager
from specdec.engine.executor import CacheNeeds, CatchUp
from specdec.engine.request import Request
from specdec.engine.scheduler import Scheduler

STOP = 3
NEEDS = [
    CacheNeeds(),
    CacheNeeds(lag=1, catch_up=CatchUp.SKIPPED_TOKENS),
    CacheNeeds(catch_up=CatchUp.SKIPPED_TOKENS),
    CacheNeeds(lookahead=1, catch_up=CatchUp.LAST_TOKEN),
]


def scheduler_of(pool, block_size, max_num_seqs, token_budget, prefix_caching=True, needs=NEEDS[0]):
    return Scheduler(CacheManager(pool, block_size, prefix_caching, needs), max_num_seqs, token_budget, needs)


def following(tokens):
    """The pretend model. It has few tokens, so that prefixes are often shared."""
    mixed = hash(tuple(tokens)) % 41
    return STOP if mixed == 0 else mixed % 3


def solo(request):
    tokens = request.tokens[: request.prompt_length]
    while len(tokens) < request.limit and tokens[-1] != STOP:
        tokens.append(following(tokens))
    return tokens


class Device:
    def __init__(self, block_size, needs, rng):
        self.block_size, self.needs, self.rng = block_size, needs, rng
        self.skips = needs.catch_up is CatchUp.SKIPPED_TOKENS
        self.cache, self.tokens, self.limits, self.tables = {}, {}, {}, {}

    def run(self, plan):
        for request in plan.admissions:
            slot = request.slot
            self.tokens[slot], self.limits[slot], self.tables[slot] = list(request.tokens), request.limit, {}
        for _, slot, place, block in plan.new_blocks:
            self.tables[slot][place] = block
        for chunk in plan.catch_ups:
            self.catch_up(chunk)
        decoded = {slot: self.decode(slot, plan.depth) for slot in plan.decode_slots}
        return decoded | {chunk.slot: self.prefill(chunk) for chunk in plan.prefills}

    def prefill(self, chunk):
        slot = chunk.slot
        self.check(slot, chunk.start)
        added = self.commit(slot, int(chunk.start + chunk.count == len(self.tokens[slot])))
        self.write(slot, range(chunk.start, chunk.start + chunk.count), chunk.start + chunk.count)
        return added

    def catch_up(self, chunk):
        slot, end = chunk.slot, chunk.start + chunk.count
        if self.skips:
            self.check(slot, chunk.start)
            self.write(slot, range(chunk.start, end), end)

    def decode(self, slot, k):
        start = len(self.tokens[slot]) - 1
        if k == 0 and self.skips:  # the drafter's half of the entry is missing
            self.write(slot, [start], 0)
            return self.commit(slot, 1)
        self.check(slot, start - self.needs.lag)
        added = self.commit(slot, self.rng.randint(1, 1 + k))
        self.write(slot, range(start - self.needs.lag, start + 1 + k), start + len(added) - self.needs.lag)
        return added

    def commit(self, slot, count):
        tokens, before = self.tokens[slot], len(self.tokens[slot])
        while len(tokens) < min(before + count, self.limits[slot]) and tokens[-1] != STOP:
            tokens.append(following(tokens))
        return tokens[before:]

    def cell(self, slot, at):
        return self.tables[slot].get(at // self.block_size, 0), at % self.block_size

    def write(self, slot, places, valid):
        for at in places:
            self.cache[self.cell(slot, at)] = (
                self.tokens[slot][: at + 1 + self.needs.lookahead] if at < valid else "junk"
            )

    def check(self, slot, end):
        for at in range(end):
            assert self.cell(slot, at)[0] != 0
            assert self.cache[self.cell(slot, at)] == self.tokens[slot][: at + 1 + self.needs.lookahead]


def check_books(scheduler):
    pool, placements = scheduler.cache.pool, scheduler.running.values()
    held = Counter(block for placement in placements for block in placement.table.blocks)
    assert held == pool.holders
    assert sorted([*held, *pool._blank, *pool._idle]) == list(range(1, pool.size + 1))
    assert pool._oversubscribe or held.total() <= pool.size
    assert len({placement.slot for placement in placements}) == len(placements)
    for placement in placements:
        assert all(held[block] == 1 for block in placement.table.blocks[placement.table.published :])


def simulate(seed):
    rng = random.Random(seed)
    k, size, slots = rng.choice([0, 1, 3]), rng.choice([1, 2, 4]), rng.randint(1, 5)
    needs = rng.choice(NEEDS)
    depths = rng.choice([[k], [0, k]])
    budget, prefix_caching = slots * (1 + k) + rng.randint(0, 9), rng.random() < 0.8
    pool = BlockPool(32 // size + rng.randint(0, 6), rng.random() < 0.7)
    scheduler = scheduler_of(pool, size, slots, budget, prefix_caching, needs)
    device, overlap, in_flight = Device(size, needs, rng), rng.random() < 0.5, []
    requests, totals = [], Counter()
    for step in range(3000):
        if step < 60 and rng.random() < 0.4:
            base = rng.choice(requests).tokens if requests and rng.random() < 0.7 else []
            prompt = [t for t in base[: rng.randint(0, 20)] if t != STOP] + rng.choices(range(3), k=rng.randint(1, 6))
            requests.append(Request(prompt, SamplingParams(), rng.randint(len(prompt) + 1, 32), frozenset({STOP})))
            scheduler.add(requests[-1])
        if (live := [request for request in requests if not request.finish_reason]) and rng.random() < 0.04:
            scheduler.remove(victim := rng.choice(live))
            victim.finish("abort")
        if step >= 60 and not live:
            break
        schedule = scheduler.schedule(rng.choice(depths))
        plan = schedule.plan
        assert sum(chunk.count for chunk in plan.prefills) + len(plan.decode_slots) * (1 + plan.depth) <= budget
        totals.update(preemptions=schedule.preemptions, cached=schedule.cached_tokens)
        added = device.run(plan)
        results = [(each, plan.depth, added[each.placement.slot]) for each in schedule.scheduled]
        if overlap:
            results, in_flight = in_flight, results
        for each, depth, tokens in results:
            if each.request.placement is each.placement:
                for token in tokens:
                    each.request.append(token)
                scheduler.complete(each, depth)
        check_books(scheduler)

    assert scheduler.cache.pool.free == scheduler.cache.pool.size
    for request in requests:
        assert request.finish_reason
        assert request.tokens == solo(request)[: len(request.tokens) if request.finish_reason == "abort" else None]
    return totals


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_no_block_is_lost_or_shared_wrongly(first):
    totals = sum((simulate(seed) for seed in range(first, first + 100)), Counter())
    assert totals["preemptions"] > 20
    assert totals["cached"] > 200


def test_the_simulation_notices_a_hash_that_ignores_the_following_token(monkeypatch):
    monkeypatch.setattr(CacheManager, "_hash", lambda self, r, at: repr(r.tokens[: (at + 1) * self._block_size]))
    with pytest.raises(AssertionError):
        [simulate(seed) for seed in range(100)]


def test_drafts_count_against_the_token_budget():
    scheduler = scheduler_of(BlockPool(64), block_size=16, max_num_seqs=8, token_budget=32)
    for _ in range(6):
        scheduler.add(Request([1], SamplingParams(), 99))
    scheduler.schedule(3)
    scheduler.add(Request([1] * 200, SamplingParams(), 256))
    plan = scheduler.schedule(3).plan
    assert (len(plan.decode_slots), [chunk.count for chunk in plan.prefills]) == (6, [8])


def test_the_outlook_is_bounded_by_each_limit_and_by_what_was_written():
    scheduler = scheduler_of(BlockPool(64, False), block_size=4, max_num_seqs=2, token_budget=64)
    near, far, waiting = (Request([1, 2], SamplingParams(), limit) for limit in (10, 200, 200))
    for request in (near, far, waiting):
        scheduler.add(request)
    scheduler.schedule(0)
    for request in (near, far):
        request.tokens += [1] * 5
    assert scheduler.ahead == 3 + 4 * 5
