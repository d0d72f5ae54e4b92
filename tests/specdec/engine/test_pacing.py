"""The share of a step that prompts get while requests decode."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from specdec import SamplingParams
from specdec.engine import core
from specdec.engine.executor import Depth
from specdec.engine.pacing import Pacer
from specdec.engine.plan import SlotResult, StepResult
from specdec.engine.request import Request
from tests.support.pretend import spec_of

STEP, TOKEN = 0.01, 0.0002  # seconds


@pytest.fixture
def unpaced():
    """Here the pacer is as users have it."""


def paced(decode_seconds, token_seconds):
    pacer = Pacer(2048, retimes=False)
    pacer.read(1024, 1024 * token_seconds, mixed=False)
    pacer.decoded(decode_seconds)
    return pacer


def test_there_is_no_limit_before_a_prompt_has_been_timed():
    pacer = Pacer(2048, retimes=False)
    pacer.decoded(0.01)
    assert pacer.prompt_tokens() is None


@pytest.mark.parametrize(
    ("decode_seconds", "token_seconds", "tokens"),
    [(1 / 64, 1 / 1024, 128), (1 / 1024, 1 / 2**16, 3276), (1 / 64, 1, 32)],
    ids=["eight usual steps", "50 ms", "never too few"],
)
def test_the_share_follows_the_measured_times(decode_seconds, token_seconds, tokens):
    assert paced(decode_seconds, token_seconds).prompt_tokens() == tokens


def test_one_slow_decode_step_does_not_widen_it():
    pacer = paced(1 / 64, 1 / 1024)
    pacer.decoded(2.0)
    assert pacer.prompt_tokens() == 128


def test_a_short_chunk_does_not_narrow_it_and_a_full_one_does():
    pacer = paced(1 / 64, 1 / 1024)
    pacer.read(4, 1 / 64, mixed=True)
    assert pacer.prompt_tokens() == 128
    pacer.read(128, 1 / 4, mixed=True)
    assert pacer.prompt_tokens() == 64


def test_a_chunk_that_fills_the_budget_corrects_any_share():
    pacer = paced(1 / 64, 1 / 2**20)
    pacer.read(2000, 2000 / 1024, mixed=True)
    assert pacer.prompt_tokens() == 128


@pytest.mark.parametrize(("retimes", "held"), [(False, [2]), (True, [2, 35, 68])])
def test_under_constant_arrivals_prompts_wait_for_a_decode_step_to_be_timed(retimes, held):
    pacer, steps = Pacer(2048, retimes), []
    for step in range(100):
        if pacer.prompt_tokens() == 0:
            steps.append(step)
            pacer.decoded(0.01)
        else:
            pacer.read(100, 0.05, mixed=True)
    assert steps == held


class Clocked:
    """An executor that takes simulated time. Its drafts cost a tenth of a step each, and are all right or all wrong."""

    def __init__(self, monkeypatch, depths=(0,), overlap=False):
        self.spec = spec_of(depths, overlap=overlap, num_blocks=4096, max_model_len=8192, token_budget=2048)
        self.spec.depths.update({depth: Depth(weight_bytes=10 + depth, graphed_requests=0) for depth in depths})
        self.now, self.busy_until, self.right, self.plans, self.prompts = 0.0, 0.0, False, [], {}
        self.host_bound = False
        monkeypatch.setattr(core, "time", SimpleNamespace(perf_counter=lambda: self.now))
        self.engine = core.Engine(self)

    def add(self, prompt, outputs):
        request = Request([len(self.plans)] * prompt, SamplingParams(), prompt + outputs, frozenset(), 0)
        self.engine.add([request])
        return request

    def submit(self, plan):
        self.plans.append(plan)
        self.prompts |= {each.slot: len(each.tokens) for each in plan.admissions}
        seconds = STEP * (1 + plan.depth / 10) + TOKEN * sum(chunk.count for chunk in plan.prefills)
        until = self.busy_until = max(self.now, self.busy_until) + seconds
        if self.host_bound and plan.prefills:
            self.now = until - TOKEN
        results = {slot: SlotResult([5] * (1 + self.right * plan.depth), plan.depth) for slot in plan.decode_slots}
        for chunk in plan.prefills:
            results[chunk.slot] = SlotResult([5] * (chunk.start + chunk.count == self.prompts[chunk.slot]))

        def wait():
            self.now = max(self.now, until)
            return StepResult(results, plan.depth)

        return wait


@pytest.mark.parametrize("overlap", [False, True])
def test_a_long_prompt_does_not_freeze_a_stream_and_is_not_slowed_when_alone(monkeypatch, overlap):
    device = Clocked(monkeypatch, overlap=overlap)
    stream, times = device.add(100, 40), []
    stream.on_update = lambda: times.append(device.now)
    while not stream.finish_reason:
        if len(device.plans) == 5:
            long = device.add(6000, 1)
        device.engine.step()
    assert long.finish_reason
    assert 6 * STEP < max(after - before for before, after in pairwise(times)) <= 9 * STEP

    alone, before = device.add(6000, 1), len(device.plans)
    while not alone.finish_reason:
        device.engine.step()
    assert [plan.prefills[0].count for plan in device.plans[before:]] == [2048, 2048, 1904]


def test_a_pass_that_waits_on_the_host_is_not_taken_for_a_fast_one(monkeypatch):
    device = Clocked(monkeypatch, overlap=True)
    device.add(400, 40)
    for step in range(12):
        device.host_bound = step == 5
        if step in (5, 10):
            device.add(300 if step == 5 else 6000, 1)
        device.engine.step()
    assert TOKEN * device.plans[10].prefills[0].count <= 8 * STEP


@pytest.mark.parametrize("overlap", [False, True])
def test_auto_follows_the_drafter_while_a_prompt_arrives_in_every_step(monkeypatch, overlap):
    device = Clocked(monkeypatch, (0, 1, 2, 3), overlap)
    for device.right, best in ((True, 3), (False, 0), (True, 3)):
        for _ in range(700):
            if not device.engine.scheduler.waiting:
                device.add(20, 6)
            device.engine.step()
        last = device.plans[-100:]
        assert sum(bool(plan.prefills) for plan in last) > 90
        assert sum(plan.depth == best for plan in last) > 75
