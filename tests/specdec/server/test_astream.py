"""`LLM.astream`, which needs nothing of the server's extra."""

import asyncio
import gc
import threading
import weakref
from contextlib import aclosing

import pytest

from specdec import LLM, SamplingParams, SpecdecError
from tests.support.engine import backend_with, engine_of, worker_of
from tests.support.waiting import PATIENCE, until

PARAMS = SamplingParams(seed=1, n=2, max_tokens=12, logprobs=1, stop=["zz"])
LONG = SamplingParams(max_tokens=100)


@pytest.fixture
def llm(make_llm, tiny):
    return make_llm(tiny, sanitize=False, enable_prefix_caching=False)


async def collect(llm, prompts, params):
    return [delta async for delta in llm.astream(prompts, params)]


def hold_after_first_step(llm):
    """Later steps wait for the returned event, holding the engine's lock."""
    go, step = threading.Event(), engine_of(llm).step

    def held():
        with engine_of(llm)._lock:
            assert not llm.stats()["generated_tokens"] or go.wait(PATIENCE)
            step()

    engine_of(llm).step = held
    return go


@pytest.mark.parametrize("overlap", [False, True])
def test_it_yields_the_deltas_of_stream(make_llm, tiny, backend_name, overlap):
    """The depth is fixed: `auto` goes by the clock, and a pass's width shows in the last bits of its logprobs."""
    backend, drafter = backend_with(backend_name, overlap=overlap), {"method": "ngram", "num_speculative_tokens": 3}
    llm = make_llm(tiny, backend=backend, speculative_config=drafter, enable_prefix_caching=False)
    deltas = asyncio.run(collect(llm, ["abab", "c"], PARAMS))
    assert deltas == list(llm.stream(["abab", "c"], PARAMS))
    for last in (delta for delta in deltas if delta.output):
        for sample in last.output.outputs:
            own = [
                each for each in deltas if (each.prompt_index, each.sample_index) == (last.prompt_index, sample.index)
            ]
            assert [entry for delta in own for entry in delta.logprobs] == sample.logprobs
            assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [sample.finish_reason]


def test_concurrent_calls_share_steps_and_wake_the_loop_once_a_step(llm):
    wakers = []

    async def main():
        loop, go = asyncio.get_running_loop(), hold_after_first_step(llm)
        wake, add, added = loop.call_soon_threadsafe, llm._frontend.stepper.add, []
        loop.call_soon_threadsafe = lambda *a, **k: (wakers.append(threading.current_thread().name), wake(*a, **k))[1]
        llm._frontend.stepper.add = lambda feed: (add(feed), added.append(feed), len(added) == 6 and go.set())
        return await asyncio.gather(*(collect(llm, prompt, LONG) for prompt in "abcdef"))

    assert [len(deltas) for deltas in asyncio.run(main())] == [100] * 6
    assert 100 <= sum(name.startswith("specdec-engine") for name in wakers) <= 104


def test_leaving_early_aborts_and_does_not_wait_for_the_step(llm):
    go = hold_after_first_step(llm)

    async def main():
        async with aclosing(llm.astream("a", LONG)) as deltas:
            await anext(deltas)

    asyncio.run(main())
    go.set()
    until(lambda: llm.stats()["free_blocks"] == llm.stats()["num_blocks"])
    assert llm.stats()["generated_tokens"] <= 3


def test_generate_may_run_beside_it(llm):
    params = SamplingParams(seed=1, max_tokens=60)

    async def main():
        return await asyncio.gather(collect(llm, "a", params), asyncio.to_thread(llm.generate, "a", params))

    deltas, outputs = asyncio.run(main())
    assert "".join(delta.text for delta in deltas) == outputs[0].outputs[0].text


def test_it_recovers_from_a_failure_and_gives_the_cause(llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker_of(llm).runner, "submit", lambda _: 1 / 0)
        with pytest.raises(SpecdecError, match="dropped") as caught:
            asyncio.run(collect(llm, "a", PARAMS))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert asyncio.run(collect(llm, "a", PARAMS))[-1].output


def test_bad_prompts_and_a_closed_llm_are_errors(llm):
    with pytest.raises(SpecdecError, match=r"prompts\[1\]"):
        asyncio.run(collect(llm, ["a", ""], PARAMS))
    assert asyncio.run(collect(llm, [], PARAMS)) == []
    llm.close()
    with pytest.raises(SpecdecError, match="closed"):
        asyncio.run(collect(llm, "a", PARAMS))


def test_its_thread_ends_with_the_llm(tiny, backend_name):
    llm = LLM(tiny, backend=backend_name, max_num_seqs=2, memory_utilization=0.3)
    asyncio.run(collect(llm, "a", PARAMS))
    (thread,), engine = llm._frontend.stepper._thread._threads, weakref.ref(engine_of(llm))
    del llm
    until(lambda: (gc.collect(), engine() is None and not thread.is_alive())[1])
