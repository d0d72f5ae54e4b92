"""How fast the CPU reads a prompt, and how long that stalls a running stream, with the engine's default settings.

    python benchmarks/cpu_prompts.py [--model NAME] [--short N] [--long N] [--rounds N]

Each figure is the median of the rounds, with their range.
"""

import argparse
import asyncio
import gc
import statistics
import time
from collections import defaultdict
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import pairwise

from specdec import LLM, SamplingParams
from specdec.bench import traffic
from specdec.bench.sweep import checked, stream_batch
from specdec.bench.timing import measure
from specdec.bench.workload import Item, Workload, synthetic
from specdec.frontend.preflight import Preflight

USUAL_STEPS = 32  # that the stream takes alone, before the prompt comes


async def gaps(llm: LLM, running: Item, prompt: Item) -> tuple[list[float], list[float], float]:
    """Seconds between a stream's tokens before `prompt` comes, and while it is read; and to its first token."""
    times, reading = [], None
    async with aclosing(llm.astream(running.prompt, replace(running.params, max_tokens=None))) as deltas:
        async for delta in deltas:
            times += [time.perf_counter()] * len(checked(delta).token_ids)
            if reading and reading.done():
                between = [later - earlier for earlier, later in pairwise(times)]
                return between[:USUAL_STEPS], between[USUAL_STEPS:], reading.result()[0].first_token
            if not reading and len(times) > USUAL_STEPS:
                reading = asyncio.create_task(traffic.send(llm, [prompt], [0]))
    raise RuntimeError("The stream filled its context before the prompt had been read.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, default in (("--short", 256), ("--long", 2000), ("--rounds", 3)):
        parser.add_argument(flag, type=int, default=default)
    arguments, seen = parser.parse_args(), defaultdict(list)
    preflight = Preflight({"model": arguments.model})
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=1)
    running, short, long = (
        synthetic(preflight, params, n, 1, True).items[0] for n in (32, arguments.short, arguments.long)
    )
    with LLM(arguments.model, backend="cpu", enable_prefix_caching=False) as llm:
        generate, reads = partial(stream_batch, llm), llm.stats()["step_bytes"]
        asyncio.run(gaps(llm, running, short))  # warms up
        gc.freeze()  # as `specdec serve` does
        for _ in range(arguments.rounds):
            for item in (short, long):
                alone = measure(generate, Workload([item]), 1, 1, reads, lambda: None, warm_up=False)
                seen[f"{len(item.tokens)} alone, prompt tokens/s"].append(1000 * len(item.tokens) / alone.ttft_ms)
            usual, during, first_token = asyncio.run(gaps(llm, running, long))
            seen[f"{arguments.long} beside a stream, prompt tokens/s"].append(arguments.long / first_token)
            seen["the stream's usual step, ms"].append(1000 * statistics.median(usual))
            seen["its longest gap, ms"].append(1000 * max(during))
            seen["its longest gap, in usual steps"].append(max(during) / statistics.median(usual))
    for name, values in seen.items():
        print(f"{name:40} {statistics.median(values):8.1f} ({min(values):.1f} to {max(values):.1f})")


if __name__ == "__main__":
    main()
