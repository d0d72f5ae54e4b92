import asyncio
import math
import selectors
import statistics
from itertools import pairwise

import pytest

from specdec import SamplingParams
from specdec.bench.traffic import Served, figures, poisson_arrivals, send
from specdec.bench.workload import Item
from specdec.errors import SpecdecError
from specdec.outputs import Delta


class Clock(selectors.DefaultSelector):
    """An event loop's waits move this on, and take no time."""

    now = 50.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(0)


class Pretend:
    """Gives a first token after 1 s, and then two tokens every 0.5 s. Prompt 8 blocks the loop, and prompt 9 fails."""

    def __init__(self):
        self.clock, self.open = Clock(), 0

    async def astream(self, prompt, params):
        (token,) = prompt["prompt_token_ids"]
        self.clock.now += 10 * (token == 8)
        self.open += 1
        try:
            await asyncio.sleep(1)
            yield Delta(0, 0, "", [0], None, finish_reason="error" if token == 9 else None, stop_reason="A NaN.")
            for _ in range(params.max_tokens // 2):
                await asyncio.sleep(0.5)
                yield Delta(0, 0, "", [0, 0], None)
        finally:
            self.open -= 1

    def serve(self, prompts, arrivals):
        loop = asyncio.SelectorEventLoop(self.clock)
        loop.time = lambda: self.clock.now
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(send(self, [Item([each], SamplingParams(max_tokens=5)) for each in prompts], arrivals))


def test_arrivals_are_a_seeded_poisson_process():
    times = poisson_arrivals(20_000, 4, seed=1)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert (len(times), times[0], min(gaps) >= 0) == (20_000, 0, True)
    assert statistics.mean(gaps) == pytest.approx(0.25, rel=0.001)
    assert statistics.quantiles(gaps) == pytest.approx([-math.log(left) / 4 for left in (0.75, 0.5, 0.25)], rel=0.05)
    assert poisson_arrivals(9, 4, 1) == [time / 2 for time in poisson_arrivals(9, 2, 1)] != poisson_arrivals(9, 4, 2)
    assert poisson_arrivals(3, math.inf, 1) == [0, 0, 0]


def test_a_request_does_not_wait_for_earlier_answers():
    assert Pretend().serve([1, 1, 1], [0, 0.25, 7]) == [Served(at, at, at + 1, at + 2, 5, 2) for at in (0, 0.25, 7)]


def test_a_late_client_hides_no_waiting():
    found = figures([Pretend().serve([8, 1], [0, 2])])
    assert (found["latest_send_ms"], found["median_ttft_ms"], found["p99_ttft_ms"]) == (8000, 10_000, 11_000)
    assert (found["median_tpot_ms"], found["tokens_per_step"]) == (250, 2)


def test_a_failure_ends_the_run_at_once():
    engine = Pretend()
    with pytest.raises(SpecdecError, match=r"has stopped\. A NaN"):
        engine.serve([9, 1, 1], [0, 0.5, 1000])
    assert (engine.open, engine.clock.now) == (0, Clock.now + 1)


def test_passes_are_pooled_and_a_lone_token_has_no_pace():
    found = figures([[Served(0, 0, 1, 3, 5, 4, "a"), Served(2, 2, 4, 4, 1, 0, "b")], [Served(0, 0, 4, 6, 3, 1, "a")]])
    assert (found["requests"], found["decoded_requests"], found["seconds"]) == (3, 2, 10)
    assert (found["achieved_rate"], found["tokens_per_s"], found["tokens_per_step"]) == (0.3, 0.9, 1.2)
    assert (found["median_ttft_ms"], found["median_tpot_ms"], found["p99_tpot_ms"]) == (2000, 750, 1000)
    a, b = found["categories"].values()
    assert (a["median_ttft_ms"], b["median_ttft_ms"], b["median_tpot_ms"]) == (2500, 2000, None)


@pytest.mark.parametrize(("count", "rank"), [(1, 1), (99, 99), (100, 99), (1000, 990)])
def test_the_99th_percentile_is_by_nearest_rank(count, rank):
    served = [Served(0, 0, at, at, 1, 0) for at in range(count, 0, -1)]
    assert figures([served])["p99_ttft_ms"] == 1000 * rank
