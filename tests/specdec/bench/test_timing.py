from types import SimpleNamespace

import pytest
import torch

import hal
from specdec import SamplingParams
from specdec.bench import bandwidth, timing
from specdec.bench.peer import Peer
from specdec.bench.timing import Arrival, Figures
from specdec.bench.workload import Item, Workload
from specdec.frontend.preflight import Preflight
from tests.support import models

READS = {"weights": 1000, "kv": [{"window": None, "per_token": 10}, {"window": 12, "per_token": 1}]}


def item(length, category=None):
    return Item([0] * length, SamplingParams(), category)


def test_prefill_and_the_draining_batch_stay_out_of_a_steps_time():
    early = [Arrival(1, 1), Arrival(4, 2), Arrival(7, 3), Arrival(9, 1)]  # decodes while the other prompt is read
    late = [Arrival(5, 1), Arrival(7, 1), Arrival(9, 2), Arrival(10, 4)]
    batch = timing.split([item(7, "a"), item(20, "b")], [early, late])
    assert timing.figures([batch], READS) == Figures(
        ttft_ms=3000,
        tokens_per_s=11 / 5,
        tokens_per_step=11 / 5,
        step_ms=2000,
        step_bytes=1000 + (10 * (10 + 13 + 21 + 22) + (10 + 12 + 12 + 12)) / 2,
        categories={
            "a": {"request_tokens_per_s": 1, "tokens_per_step": 2},
            "b": {"request_tokens_per_s": 7 / 5, "tokens_per_step": 7 / 3},
        },
    )


@pytest.mark.parametrize(
    ("timed", "ends"), [([2], None), ([9, 1, 2], (1000, 9000)), ([9, 1, 2, 2, 3], (2000, 3000))], ids=["1", "3", "5"]
)
def test_figures_are_medians_after_a_warm_up(monkeypatch, timed, ends):
    clock, paces = SimpleNamespace(now=0), iter([500, *timed])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def generate(batch, on_tokens):
        pace = next(paces)
        for seconds in (30, pace, pace):
            clock.now += seconds
            on_tokens(0, 1)

    found = timing.measure(generate, Workload([item(1, "a")]), 1, len(timed), READS, lambda: None)
    assert found.step_ms_range == ends
    assert (found.step_ms, found.ttft_ms, found.categories["a"]["request_tokens_per_s"]) == (2000, 30_000, 0.5)


@pytest.mark.parametrize(("one_batch", "lengths"), [(False, [[1, 2], [3, 1]]), (True, [[1, 2]])])
def test_batches_are_full(one_batch, lengths):
    batches = Workload([item(1), item(2), item(3)], one_batch).batches(2)
    assert [[len(each.tokens) for each in batch] for batch in batches] == lengths


def test_bandwidth_counts_the_time_until_queued_work_is_done(monkeypatch):
    """On a device where any kernel takes 1 ms, and the clock moves only while waiting."""
    clock = SimpleNamespace(now=0.0, queued=0)

    class Queueing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            clock.queued += func.__name__ in ("sum", "amax", "matmul", "__matmul__", "dot")
            return func(*args, **kwargs or {})

    def wait():
        clock.now, clock.queued = clock.now + clock.queued / 1000, 0

    backend = hal.Backend()
    backend.fence, backend.memory = lambda: wait, lambda: hal.Memory(2**17, 2**20)
    monkeypatch.setattr(bandwidth, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    with Queueing():
        assert bandwidth.read_bandwidth(backend) == pytest.approx(2**16 * 1000)


def test_the_peer_stops_each_request_where_the_engine_does(make_llm, tiny):
    llm, prompts = make_llm(tiny), models.random_prompts([3, 11])
    stop = models.token_ids(llm.generate(prompts, SamplingParams(temperature=0)))[0][4]
    params = SamplingParams(temperature=0, stop_token_ids=[stop])
    counts = [0, 0]

    def count(index, tokens):
        counts[index] += tokens

    peer = Peer(Preflight({"model": tiny}).source, torch.float32, torch.device("cpu"))
    peer([Item(prompt["prompt_token_ids"], params) for prompt in prompts], count)
    assert counts == list(map(len, models.token_ids(llm.generate(prompts, params))))
    assert counts[0] != counts[1]
