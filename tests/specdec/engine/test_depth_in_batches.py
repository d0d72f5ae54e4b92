"""`auto` in the real engine and scheduler, from a batch's start to its last straggler, on a simulated accelerator."""

import random
from functools import partial
from types import SimpleNamespace

import pytest

from specdec import SamplingParams
from specdec.bench import timing
from specdec.bench.sweep import stream_batch
from specdec.bench.workload import Item, Workload
from specdec.engine import core
from specdec.engine.plan import SlotResult, StepResult
from specdec.models.reads import Reads
from specdec.worker import packing
from tests.support.engine import backend_with, step_of, worker_of

pytestmark = pytest.mark.slow


BATCHES, PROMPT = (8, 256), 16
RUNS = 3  # taken together, since a median would hide a rare but costly choice


def target_pass(tokens):
    """Seconds, near those of an 8B on an H100."""
    return max(5.35 + 0.012 * tokens, 4.6 + 0.0205 * tokens) / 1000


def throttling(now):
    """A card at its power limit slows down for moments."""
    return 1.15 if now % 0.9 > 0.8 else 1


def draft_pass(tokens):
    return (1.05 + 0.004 * tokens) / 1000


class Device:
    """Stands in for the executor. The host queues work and waits for it, and eager passes keep the host busy."""

    def __init__(self, rate):
        self.rate, self.rng, self.now, self.busy_until = rate, random.Random(0), 0.0, 0.0

    def submit(self, plan):
        results, count, depth = {}, len(plan.decode_slots), plan.depth
        for each in packing.Packer(False, 8192).in_turns(plan.catch_ups):
            self.queue(0.004, draft_pass(each.layout.tokens))
        if count:
            drafting = draft_pass(2 * count) + (depth - 1) * draft_pass(count) if depth else 0
            self.queue(0.0002 + 2e-5 * count, drafting + target_pass(count * (1 + depth)))
            results = {slot: SlotResult([5] * (1 + self.accepted(depth)), depth) for slot in plan.decode_slots}
        if plan.prefills:
            self.queue(0.012, 1.2 * target_pass(sum(chunk.count for chunk in plan.prefills)))
            results |= {each.slot: SlotResult([5] * (each.start + each.count == PROMPT)) for each in plan.prefills}
        return partial(self.wait, self.busy_until, StepResult(results, depth))

    def accepted(self, depth):
        return next((at for at in range(depth) if self.rng.random() > self.rate), depth)

    def queue(self, on_host, on_device):
        start, self.now = max(self.now, self.busy_until), self.now + on_host
        self.busy_until = max(self.now, start + on_device * throttling(start) * (1 + self.rng.expovariate(200)))

    def wait(self, until, result):
        self.now = max(self.now, until)
        return result


@pytest.fixture
def rates(make_llm, tiny, monkeypatch):
    """Tokens a second at each batch size in turn, as the GPU benchmark takes them."""

    def rates(k, rate):
        config = {"model": tiny, "num_speculative_tokens": k}
        options = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "max_model_len": 128}
        llm = make_llm(tiny, backend=backend_with("cpu", overlap=True), speculative_config=config, **options)
        device, step = Device(rate), step_of(llm)
        monkeypatch.setattr(step.model, "reads", lambda: Reads(1500))
        monkeypatch.setattr(step.drafter, "reads", lambda count: Reads(247 * count))
        executor = SimpleNamespace(spec=worker_of(llm).spec(), submit=device.submit)
        monkeypatch.setattr(llm._frontend, "engine", core.Engine(executor))
        for module in (core, timing):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: device.now))
        item = Item([7] * PROMPT, SamplingParams(temperature=0, max_tokens=96, ignore_eos=True))
        reads, generate = {"weights": 0, "kv": []}, partial(stream_batch, llm)
        return [
            timing.measure(generate, Workload([item] * n * RUNS), n, 1, reads, lambda: None).tokens_per_s
            for n in BATCHES
        ]

    return rates


@pytest.mark.parametrize(("rate", "rivals"), [(0, [0]), (0.79, [0, 1, 3])], ids=["useless", "useful"])
def test_auto_is_within_a_twentieth_of_the_best_fixed_depth(rates, rate, rivals):
    fixed = [rates(k, rate) for k in rivals]
    for chosen, *others in zip(rates("auto", rate), *fixed, strict=True):
        assert chosen >= 0.95 * max(others)
