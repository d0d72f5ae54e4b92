"""From the times at which a batch's tokens arrive to its figures.

A batch's prompts are given at once. Its decoding starts when the last of them has its first token, so no prompt's
reading is in a step's time. From then on each step brings one arrival for every unfinished request.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from specdec.bench.workload import Item, Workload

# Runs a batch, telling the callback each time that the request at an index gains some tokens.
Generate = Callable[[Sequence[Item], Callable[[int, int], None]], None]
Range = tuple[float, float]


class Arrival(NamedTuple):
    seconds: float  # since the batch was given
    tokens: int


@dataclass(frozen=True)
class Decoding:
    """What one request did once its batch was decoding."""

    item: Item
    first_token: float
    context: int  # its length at the start
    steps: list[Arrival]  # timed from the start


@dataclass(frozen=True)
class Figures:
    """None where there was nothing to measure."""

    ttft_ms: float
    tokens_per_s: float | None
    tokens_per_step: float | None
    step_ms: float | None  # of the steps that the whole batch was in
    step_bytes: float | None  # what those steps had to read
    categories: dict[str, dict[str, float]]
    # How far the timed passes differ. A single pass has no range.
    tokens_per_s_range: Range | None = None
    step_ms_range: Range | None = None


def measure(
    generate: Generate,
    workload: Workload,
    concurrency: int,
    repeats: int,
    reads: dict[str, Any],
    done: Callable[[], None],
    warm_up: bool = True,
) -> Figures:
    """The median of `repeats` passes over the workload, after one batch of warm-up. `reads` is a `step_bytes`."""

    def run(batch: Sequence[Item]) -> list[Decoding]:
        # Plain tuples, which the collector stops tracking. Enough `Arrival`s would set off a full collection mid-run.
        seen: list[list[tuple[float, int]]] = [[] for _ in batch]
        start = time.perf_counter()
        generate(batch, lambda index, tokens: seen[index].append((time.perf_counter() - start, tokens)))
        done()
        return split(batch, seen)

    batches = list(workload.batches(concurrency))
    if warm_up:
        run(batches[0])
    passes = [vars(figures([run(batch) for batch in batches], reads)) for _ in range(repeats)]
    ranges = {f"{key}_range": _range([each[key] for each in passes]) for key in ("tokens_per_s", "step_ms")}
    return Figures(**_median(passes) | ranges)


def split(batch: Sequence[Item], arrivals: Sequence[Sequence[tuple[float, int]]]) -> list[Decoding]:
    """`arrivals` has the seconds and tokens of each request's deltas."""
    start = max(own[0][0] for own in arrivals)
    return [
        Decoding(
            item,
            first_token=own[0][0],
            context=len(item.tokens) + sum(tokens for seconds, tokens in own if seconds <= start),
            steps=[Arrival(seconds - start, tokens) for seconds, tokens in own if seconds > start],
        )
        for item, own in zip(batch, arrivals, strict=True)
    ]


def figures(batches: Sequence[Sequence[Decoding]], reads: dict[str, Any]) -> Figures:
    requests = [request for batch in batches for request in batch]
    tokens, steps = _tokens(requests), sum(len(request.steps) for request in requests)
    seconds = sum(max((each.steps[-1].seconds for each in batch if each.steps), default=0) for batch in batches)
    full = [(batch, count) for batch in batches if (count := min(len(each.steps) for each in batch))]
    full_steps = sum(count for _, count in full)
    full_seconds = sum(max(each.steps[count - 1].seconds for each in batch) for batch, count in full)
    return Figures(
        ttft_ms=1000 * statistics.median(request.first_token for request in requests),
        tokens_per_s=tokens / seconds if steps else None,
        tokens_per_step=tokens / steps if steps else None,
        step_ms=1000 * full_seconds / full_steps if full else None,
        step_bytes=sum(_bytes_read(batch, count, reads) for batch, count in full) / full_steps if full else None,
        categories=_by_category(requests),
    )


def _tokens(requests: Iterable[Decoding]) -> int:
    return sum(step.tokens for request in requests for step in request.steps)


def _bytes_read(batch: Sequence[Decoding], steps: int, reads: dict[str, Any]) -> int:
    total = steps * reads["weights"]
    for request in batch:
        context = request.context
        for step in request.steps[:steps]:
            total += sum(kv["per_token"] * min(context, kv["window"] or context) for kv in reads["kv"])
            context += step.tokens
    return total


def _by_category(requests: Iterable[Decoding]) -> dict[str, dict[str, float]]:
    """Categories share batches, so the rate here is that of one request."""
    groups: dict[str, list[Decoding]] = {}
    for request in requests:
        if request.item.category is not None and request.steps:
            groups.setdefault(request.item.category, []).append(request)
    return {
        name: {
            "request_tokens_per_s": _tokens(group) / sum(request.steps[-1].seconds for request in group),
            "tokens_per_step": _tokens(group) / sum(len(request.steps) for request in group),
        }
        for name, group in groups.items()
    }


def _range(values: Sequence[float | None]) -> Range | None:
    """Without the lowest and the highest quarter, so that more passes outweigh a stray one as they do in the median."""
    known = sorted(value for value in values if value is not None)
    return (known[len(known) // 4], known[-1 - len(known) // 4]) if len(known) > 1 else None


def _median(values: Sequence[Any]) -> Any:
    """Of numbers, or key by key of mappings."""
    known = [value for value in values if value is not None]
    if known and isinstance(known[0], dict):
        return {key: _median([each.get(key) for each in known]) for key in known[0]}
    return statistics.median(known) if known else None
