"""Requests that arrive over time, as a server's do, and the latency that each of them sees."""

import asyncio
import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from specdec.bench.sweep import checked, stream_batch
from specdec.bench.workload import Item
from specdec.llm import LLM

ENOUGH_FOR_P99 = 100  # of fewer values, the 99th percentile is the largest


class Served(NamedTuple):
    """One request. Times are in seconds since the first arrival."""

    planned: float
    sent: float
    first_token: float
    last_token: float
    tokens: int
    steps: int  # after its first token
    category: str | None = None


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Seconds from the first arrival. An infinite `rate` puts them all at 0.

    Given their count, a Poisson process's arrivals are uniform over its span. Drawn that way, even a short run has
    the rate that was asked for, and one seed gives every rate the same bursts.
    """
    generator = random.Random(seed)
    return [0.0, *sorted(generator.random() * count / rate for _ in range(count - 1))]


def warm_up(llm: LLM, items: Sequence[Item]) -> None:
    """One request, then a batch whose requests end one by one, since a device may prepare each size on first use."""
    batch = [
        replace(item, params=replace(item.params, max_tokens=2 + at, min_tokens=0, ignore_eos=True))
        for at, item in enumerate(items[: llm.stats()["max_num_seqs"]])
    ]
    for each in (batch[:1], batch):
        stream_batch(llm, each, lambda index, tokens: None)


async def send(
    llm: LLM, items: Sequence[Item], arrivals: Sequence[float], done: Callable[[], None] = lambda: None
) -> list[Served]:
    """Each item is sent at its time, whether or not earlier ones have been answered."""
    clock = asyncio.get_running_loop().time
    start = clock()

    async def follow(item: Item, planned: float) -> Served:
        sent, times, tokens = clock() - start, [], 0
        async with aclosing(llm.astream(item.prompt, item.params)) as deltas:
            async for delta in deltas:
                times.append(clock() - start)
                tokens += len(checked(delta).token_ids)
        done()
        return Served(planned, sent, times[0], times[-1], tokens, len(times) - 1, item.category)

    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            for item, planned in zip(items, arrivals, strict=True):
                await asyncio.sleep(start + planned - clock())
                tasks.append(group.create_task(follow(item, planned)))
    except ExceptionGroup as failures:  # the first is the cause, and keeps its own type
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    return [task.result() for task in tasks]


def figures(passes: Sequence[Sequence[Served]]) -> dict[str, Any]:
    """Of all the passes' requests together. Each pass lasts from its first arrival to its last token."""
    requests = [request for each in passes for request in each]
    seconds = sum(max(request.last_token for request in each) for each in passes)
    names = dict.fromkeys(request.category for request in requests if request.category is not None)
    return {
        **_latencies(requests),
        "seconds": seconds,
        "achieved_rate": len(requests) / seconds,
        "tokens_per_s": sum(request.tokens for request in requests) / seconds,
        "latest_send_ms": 1000 * max(request.sent - request.planned for request in requests),
        "categories": {name: _latencies([each for each in requests if each.category == name]) for name in names},
    }


def _latencies(requests: Sequence[Served]) -> dict[str, Any]:
    """A first token is timed from the planned arrival, so a client that falls behind hides no waiting."""
    decoded = [each for each in requests if each.tokens > 1 and each.steps]
    steps = sum(each.steps for each in decoded)
    return {
        "requests": len(requests),
        "decoded_requests": len(decoded),
        **_percentiles("ttft", [each.first_token - each.planned for each in requests]),
        **_percentiles("tpot", [(each.last_token - each.first_token) / (each.tokens - 1) for each in decoded]),
        "tokens_per_step": sum(each.tokens - 1 for each in decoded) / steps if steps else None,
    }


def _percentiles(name: str, seconds: Sequence[float]) -> dict[str, float | None]:
    """The 99th is by nearest rank, so it is a time that some request saw."""
    return {
        f"median_{name}_ms": 1000 * statistics.median(seconds) if seconds else None,
        f"p99_{name}_ms": 1000 * float(np.percentile(seconds, 99, method="inverted_cdf")) if seconds else None,
    }
