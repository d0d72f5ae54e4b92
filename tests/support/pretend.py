"""A scheduler on a pretend device, whose cache entries and recurrent states name the text they were made from."""

import random
from collections import Counter
from dataclasses import dataclass

from specdec import SamplingParams
from specdec.engine.executor import CacheNeeds, CatchUp, Depth, WorkerSpec
from specdec.engine.request import Request
from specdec.engine.scheduler import Scheduler

STOP, NAN = 3, "nan"


def spec_of(depths=(0,), mixed_sizes=(), **options):
    sizes = {"block_size": 4, "num_blocks": 256, "max_model_len": 1024, "max_num_seqs": 8, "token_budget": 256}
    cache = {"oversubscribed_blocks": True, "prefix_caching": True, "cache_needs": CacheNeeds()}
    rest = {"backend": "pretend", "dtype": "", "overlap": False, "drafter": None, "expects_acceptance": False}
    ready = {depth: Depth(weight_bytes=1, graphed_requests=0, mixed_sizes=mixed_sizes) for depth in depths}
    return WorkerSpec(**sizes | cache | rest | options, depths=ready, first_depth=depths[0])


def following(tokens):
    """The pretend model. It has few tokens, so that prefixes are often shared."""
    mixed = hash(tuple(tokens)) % 41
    return STOP if mixed == 0 else mixed % 3


def solo(request):
    tokens = request.tokens[: request.prompt_length]
    while len(tokens) < request.limit and tokens[-1] not in request.stop_ids:
        tokens.append(following(tokens))
    return tokens


@dataclass
class Row:
    """A slot's part in a pass: it runs `width` tokens from `start`, of which `kept` become history."""

    slot: int
    start: int
    width: int
    kept: int
    decoding: bool


class Device:
    """Every read must find the right entry or a NaN. `spoils(slot)` says whether a shared pass makes a NaN there."""

    def __init__(self, spec, rng):
        self.spec, self.needs, self.rng, self.spoils = spec, spec.cache_needs, rng, lambda slot: False
        self.skips = self.needs.catch_up is CatchUp.SKIPPED_TOKENS
        self.blocks, self.snapshots, self.admitted, self.tokens, self.tables, self.states = {}, {}, {}, {}, {}, {}

    def run(self, plan):
        """For each slot, its new tokens and whether it met a NaN."""
        for block in plan.wiped_blocks:
            self.blocks.pop(block, None)
        for each in plan.admissions:
            self.admitted[each.slot], self.tokens[each.slot] = each, list(each.tokens)
            self.tables[each.slot], self.states[each.slot] = {}, []
        for slot, place in plan.restores:
            self.states[slot] = self.snapshots[place]
        assert len({entry[:3] for entry in plan.new_blocks}) == len(plan.new_blocks)
        for group, slot, place, block in plan.new_blocks:
            self.tables[slot][group, place] = block
        for chunk in plan.catch_ups:
            end = chunk.start + chunk.count
            if self.skips:
                self.write("drafter", chunk.slot, range(chunk.start, end), end)
            self.read("drafter", chunk.slot, chunk.start, end)

        results = self.run_pass(plan.decode_slots, [chunk for chunk in plan.prefills if not chunk.alone], plan.depth)
        for chunk in plan.prefills:
            if chunk.alone:
                results |= self.run_pass([], [chunk], 0)
                assert not results[chunk.slot][1]
        assert len(results) == len(plan.decode_slots) + len(plan.prefills)
        assert len({place for _, place in plan.snapshots}) == len(plan.snapshots)
        for slot, place in plan.snapshots:
            assert 0 <= place < self.spec.snapshots
            self.snapshots[place] = self.states[slot]
        return results

    def run_pass(self, decode_slots, chunks, depth):
        rows, added = [], {}
        for slot in decode_slots:
            start, added[slot] = len(self.tokens[slot]) - 1, self.commit(slot, self.rng.randint(1, 1 + depth))
            rows.append(Row(slot, start, 1 + depth, len(added[slot]), True))
        for chunk in chunks:
            added[chunk.slot] = self.commit(chunk.slot, int(chunk.start + chunk.count == len(self.tokens[chunk.slot])))
            rows.append(Row(chunk.slot, chunk.start, chunk.count, chunk.count, False))

        spoilt = {row.slot for row in rows if self.spoils(row.slot)} - {chunk.slot for chunk in chunks if chunk.alone}
        for row in rows:
            places = range(row.start, row.start + row.width)
            self.write("target", row.slot, places, row.start + row.kept, row.slot in spoilt)
        spoilt |= {row.slot for row in rows if NAN in self.read("target", row.slot, row.start, row.start + row.kept)}
        if self.spec.snapshots is not None:
            for row in rows:
                tokens, state = self.tokens[row.slot], self.states[row.slot]
                assert state in (NAN, tokens[: row.start])
                spoilt |= {row.slot} if state == NAN else set()
                self.states[row.slot] = NAN if row.slot in spoilt else tokens[: row.start + row.kept]
        self.draft([row for row in rows if depth or not (row.decoding and self.skips)])
        return {slot: ([], True) if slot in spoilt else (tokens, False) for slot, tokens in added.items()}

    def draft(self, rows):
        starts = [row.start - self.needs.lag * row.decoding for row in rows]
        for row, start in zip(rows, starts, strict=True):
            self.write("drafter", row.slot, range(start, row.start + row.width), start + row.kept)
        for row, start in zip(rows, starts, strict=True):
            self.read("drafter", row.slot, start, start + row.kept)

    def commit(self, slot, count):
        tokens, before, request = self.tokens[slot], len(self.tokens[slot]), self.admitted[slot]
        while len(tokens) < min(before + count, request.limit) and tokens[-1] not in request.stop_ids:
            tokens.append(following(tokens))
        return tokens[before:]

    def groups(self, model):
        return [
            (at, each.window) for at, each in enumerate(self.spec.cache_groups) if model == "target" or each.drafter
        ]

    def cell(self, model, slot, group, at):
        """A block, a key within it, and the entry that belongs there."""
        place, offset = divmod(at, self.spec.block_size)
        end = at + 1 + (self.needs.lookahead if model == "drafter" else 0)
        return self.tables[slot].get((group, place), 0), (model, offset), (group, self.tokens[slot][:end])

    def write(self, model, slot, places, valid, spoilt=False):
        for group, _ in self.groups(model):
            for at in places:
                block, key, entry = self.cell(model, slot, group, at)
                self.blocks.setdefault(block, {})[key] = NAN if spoilt else entry if at < valid else "junk"

    def read(self, model, slot, start, end):
        """The entries that the tokens from `start` to `end` attend to."""
        entries = []
        for group, window in self.groups(model):
            for at in range(max(0, start - window + 1) if window else 0, end):
                block, key, entry = self.cell(model, slot, group, at)
                entries.append(self.blocks.get(block, {}).get(key))
                assert block and entries[-1] in (entry, NAN)
        return entries


class Rig:
    """The engine's loop in small. It checks the scheduler's books after each step."""

    def __init__(self, seed=0, **options):
        self.spec, self.rng = spec_of(**options), random.Random(seed)
        self.scheduler, self.device = Scheduler(self.spec), Device(self.spec, self.rng)
        self.requests, self.totals, self._in_flight = [], Counter(), []

    def add(self, prompt, outputs=2, samples=1, stop_ids=()):
        for index in range(samples):
            request = Request(list(prompt), SamplingParams(), len(prompt) + outputs, frozenset(stop_ids), index)
            self.requests.append(request)
            self.scheduler.add(request)
        return request

    @property
    def live(self):
        return [request for request in self.requests if not request.finish_reason]

    def abort(self, request):
        self.scheduler.remove(request)
        request.finish("abort")

    def step(self, depth=None, prompt_tokens=None):
        depth = self.rng.choice(list(self.spec.depths)) if depth is None else depth
        schedule = self.scheduler.schedule(depth, prompt_tokens)
        plan, read = schedule.plan, sum(chunk.count for chunk in schedule.plan.prefills)
        assert read + len(plan.decode_slots) * (1 + depth) <= self.spec.token_budget
        assert not plan.decode_slots or prompt_tokens is None or read <= prompt_tokens
        self.totals.update(steps=1, read=read, cached=schedule.cached_tokens, preemptions=schedule.preemptions)
        self.totals.update(snapshots=len(plan.snapshots), restores=len(plan.restores))
        self.totals.update(released=sum(block == 0 for *_, block in plan.new_blocks))

        outcomes = self.device.run(plan) if schedule.scheduled else {}
        for each in schedule.scheduled:
            sent = {cell: block for cell, block in self.device.tables[each.placement.slot].items() if block}
            assert sent == _held(each.placement.table)
        results = [(each, depth, *outcomes[each.placement.slot]) for each in schedule.scheduled]
        if self.spec.overlap:
            results, self._in_flight = self._in_flight, results
        for each, *result in results:
            if each.request.placement is each.placement:
                self._deliver(each, *result)
        self._check_books()
        return plan

    def finish(self):
        """Run all requests to their end, and return what was counted since the last call."""
        while self.live:
            assert self.totals["steps"] < 3000
            self.step()
        assert self.scheduler.cache.free_blocks == self.spec.num_blocks
        for request in self.requests:
            assert request.tokens == solo(request)[: len(request.tokens) if request.finish_reason == "abort" else None]
        totals, self.totals, self.requests = self.totals, Counter(), []
        return totals

    def run(self, prompt, **options):
        self.add(prompt, **options)
        return self.finish()

    def _deliver(self, scheduled, depth, tokens, spoilt):
        request = scheduled.request
        if spoilt:
            self.totals["rechecks"] += 1
            self.scheduler.cache.taint(scheduled.placement.table)
            self.scheduler.recheck(request)
            return
        for token in tokens:
            request.append(token)
        self.scheduler.complete(scheduled, depth)
        request.suspect &= not tokens

    def _check_books(self):
        pool, placements = self.scheduler.cache.pool, self.scheduler.running.values()
        held = Counter(block for placement in placements for block in _held(placement.table).values())
        assert held == pool.holders
        assert sorted([*held, *pool._blank, *pool._idle]) == list(range(1, pool.size + 1))
        assert self.spec.oversubscribed_blocks or held.total() <= pool.size
        assert len({placement.slot for placement in placements}) == len(placements)
        for table in (placement.table for placement in placements):
            assert all(held[block] == 1 for (_, place), block in _held(table).items() if place >= table.published)


def _held(table):
    groups = enumerate(table.groups)
    return {(group, place): block for group, blocks in groups for place, block in enumerate(blocks) if block}
