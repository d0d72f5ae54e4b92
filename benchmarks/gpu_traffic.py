"""First tokens, throughput, latency under load and memory, on real models' shapes with the engine's default settings.

    python benchmarks/gpu_traffic.py [--profile] CASE...

Cases that can share an engine do, so they run in this file's order. The weights are random, so acceptance means
nothing. `--profile` adds the costliest kernels of the first-token and mixed cases, from a run that is not timed.
To try the script with no GPU, give `--backend cpu`, a `--shapes` folder of tiny configs, and `--shrink 16`.
"""

import argparse
import asyncio
import gc
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import groupby, islice
from operator import sub
from pathlib import Path
from typing import Any

import gpu_kit
import torch
from gpu_kit import EAGLE, LLAMA, SAMPLED, SMALL
from traffic_floor import ITEM_BYTES, Floor

import hal
from specdec import LLM, SamplingParams
from specdec.bench import traffic
from specdec.bench.bandwidth import read_bandwidth
from specdec.bench.sweep import checked, stream_batch
from specdec.bench.workload import Item, Workload
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.source import ModelSource
from specdec.worker.settings import BLOCK_SIZE

NEW_LENGTHS = (1, 2, 3, 7, 16, 17, 33, 64, 100, 129, 256, 300, 513, 777, 1024, 1500, 2049, 3000, 4096, 6001, 8193, 9000)
COUNTERS = ("target_passes", "eager_passes", "preemptions")
say = partial(print, flush=True)


@cache
def bandwidth(backend: str) -> float:
    return gpu_kit.bandwidth() if backend == "cuda" else read_bandwidth(hal.load_backend(backend))


class Rig:
    """A loaded engine, and what its cases need."""

    def __init__(self, llm: LLM, model: str, arguments: argparse.Namespace) -> None:
        self.llm, self.arguments, self.on_gpu = llm, arguments, arguments.backend == "cuda"
        self.source = ModelSource(Checkpoint(str(arguments.shapes / model)), dummy=True)
        self.floor = Floor.of(self.source, llm.stats(), bandwidth(arguments.backend))

    def shrunk(self, size: int) -> int:
        return -(-size // self.arguments.shrink)

    def item(self, prompt: int, answer: int, seed: int = 0, **sampling: Any) -> Item:
        params = SamplingParams(**{"temperature": 0} | sampling, ignore_eos=True, max_tokens=answer, seed=seed)
        return Item(random.Random(seed).choices(range(self.source.arch.vocabulary), k=prompt), params)

    def mixed_items(self, count: int) -> list[Item]:
        draw, items = random.Random(0).lognormvariate, []
        for seed in range(self.shrunk(count)):
            prompt, answer = min(4000, int(draw(5.5, 1.0)) + 8), min(1000, int(draw(5.0, 0.8)) + 4)
            items.append(self.item(self.shrunk(prompt), self.shrunk(answer), seed))
        return items

    def first_token_ms(self, length: int, repeats: int = 1, warm_up: bool = False) -> float:
        """A second token is asked for, since the engine may queue its step before it hands over the first."""
        return gpu_kit.timed(self.llm, Workload([self.item(length, 2)]), repeats, warm_up).ttft_ms

    def stream(self, items: Sequence[Item]) -> closing:
        return closing(self.llm.stream([item.prompt for item in items], [item.params for item in items]))

    def counted_since(self, before: dict[str, Any]) -> str:
        after = self.llm.stats()
        return ", ".join(f"{key} {after[key] - before[key]}" for key in COUNTERS)

    @contextmanager
    def profiled(self) -> Iterator[None]:
        device = "cuda" if self.on_gpu else "cpu"
        wait = torch.cuda.synchronize if self.on_gpu else torch.cpu.synchronize
        wait()
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.upper())]) as trace:
            start = time.perf_counter()
            yield
            wait()
            wall = time.perf_counter() - start
        events = gpu_kit.device_events(trace, device)
        say(f"    profiled {1000 * wall:.1f} ms, {device} busy for {gpu_kit.busy_seconds(events) / wall:.1%} of it")
        gpu_kit.print_costliest(events)


def new_length(name: str, rig: Rig) -> None:
    """Kernels that an earlier process left in Triton's cache shorten this."""
    sizes = sorted({*map(rig.shrunk, NEW_LENGTHS)})
    extra = {size: rig.first_token_ms(size) - rig.first_token_ms(size) for size in sizes}
    worst = ", ".join(f"{extra[size]:.1f} ms at {size}" for size in sorted(extra, key=lambda size: -extra[size])[:4])
    say(f"{name}: first time minus the repeat, the worst of {len(extra)} lengths: {worst}")


def first_token(length: int, name: str, rig: Rig) -> None:
    length = rig.shrunk(length)
    measured = rig.first_token_ms(length, 5 if length <= 2048 else 2, warm_up=True)
    floor = 1000 * rig.floor.seconds([(length, 1)])
    say(f"{name}: first token of {length} in {measured:.2f} ms, floor {floor:.2f}, {measured / floor:.3f}x")
    if rig.arguments.profile:
        item = rig.item(length, 1)
        with rig.profiled():
            stream_batch(rig.llm, [item], lambda index, tokens: None)


def mixed(name: str, rig: Rig) -> None:
    items = rig.mixed_items(1000)
    traffic.warm_up(rig.llm, items[:48])
    before, start = rig.llm.stats(), time.perf_counter()
    with rig.stream(items) as deltas:
        tokens = sum(len(checked(delta).token_ids) for delta in deltas)
    seconds = time.perf_counter() - start
    floor = rig.floor.seconds([(len(item.tokens), item.params.max_tokens) for item in items])
    say(
        f"{name}: {len(items)} requests, {tokens / seconds:.0f} tokens/s in {seconds:.2f} s, floor {floor:.2f} s "
        f"({tokens / floor:.0f} tokens/s), {seconds / floor:.3f}x; {rig.counted_since(before)}"
    )
    if rig.arguments.profile:  # some 40 steps, once new prompts are taking the places of finished requests
        with rig.stream(items) as deltas:
            next(delta for delta in deltas if delta.prompt_index >= min(rig.floor.seats + 32, len(items) // 2))
            with rig.profiled():
                list(islice(deltas, 40 * rig.floor.seats))


def arrivals(name: str, rig: Rig, rate: int = 32, seconds: int = 10) -> None:
    items = rig.mixed_items(rate * seconds)
    traffic.warm_up(rig.llm, items[:48])
    before, times = rig.llm.stats(), traffic.poisson_arrivals(len(items), rate, 0)
    found = traffic.figures([asyncio.run(traffic.send(rig.llm, items, times))])
    steps = list(map(sub, rig.llm.stats()["steps_per_depth"], before["steps_per_depth"]))
    say(
        "{name}: {requests} at {rate}/s: first token median {median_ttft_ms:.1f} ms, p99 {p99_ttft_ms:.1f}; "
        "a token median {median_tpot_ms:.2f} ms, p99 {p99_tpot_ms:.2f}\n"
        "    {achieved_rate:.1f} done/s, {tokens_per_s:.0f} tokens/s, sent up to {latest_send_ms:.1f} ms late; "
        "steps per depth {steps}; {counts}".format(
            **found, name=name, rate=rate, steps=steps, counts=rig.counted_since(before)
        )
    )


def memory(name: str, rig: Rig) -> None:
    """Every slot decodes with the costliest sampling. Then two requests end, and long prompts take their slots."""
    stats, head = rig.llm.stats(), Checkpoint(str(rig.arguments.shapes / EAGLE)).config
    head_bytes = 2 * head["num_hidden_layers"] * head["num_key_value_heads"] * head["head_dim"] * ITEM_BYTES
    arch = rig.source.arch
    token_bytes = 2 * arch.num_layers * arch.kv_heads * arch.head_size * ITEM_BYTES + head_bytes
    tokens, seats = stats["num_blocks"] * BLOCK_SIZE, stats["max_num_seqs"]
    say(f"{name}: KV cache {tokens * token_bytes / 2**30:.2f} GiB, {tokens} tokens")
    lengths = [(16, 96)] * (seats - 2) + [(16, 8)] * 2 + [(rig.shrunk(16384), 2)] * 4
    items = [rig.item(*each, seed, **SAMPLED, logprobs=20) for seed, each in enumerate(lengths)]
    with rig.stream(items) as deltas:
        ended = [delta.prompt_index for delta in deltas if checked(delta).finish_reason]
    beside = len(ended) - 1 - max(place for place, index in enumerate(ended) if index >= seats)
    peak = "no GPU's memory to read"
    if rig.on_gpu:
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        peak = f"peak reserved {torch.cuda.max_memory_reserved() / 2**30:.2f} of {total:.2f} GiB, {free:.2f} free now"
    say(f"    {peak}; {beside} of {seats} decoded throughout the long prompts; {rig.counted_since(stats)}")


# Each case's engine, as a model and its EAGLE-3 head's depth. `new-length` needs a fresh one, so it is first.
CASES: dict[str, tuple[tuple[str, int | str], Callable[[str, Rig], None]]] = {
    "new-length": ((LLAMA, 0), new_length),
    **{f"first-{size}": ((LLAMA, 0), partial(first_token, size)) for size in (128, 512, 2048, 32768)},
    "mixed": ((LLAMA, 0), mixed),
    "arrivals": ((LLAMA, 0), arrivals),
    "arrivals-eagle": ((LLAMA, "auto"), arrivals),
    "memory": ((LLAMA, 3), memory),
    "mixed-1b": ((SMALL, 0), mixed),
    "first-qwen3.5": (("qwen3.5-9b", 0), partial(first_token, 8192)),
    "first-moe": (("qwen3-30b-a3b", 0), partial(first_token, 8192)),
    "first-deepseek": (("deepseek-v3-cut", 0), partial(first_token, 16384)),
}


def run_on_one_engine(model: str, k: int | str, names: Sequence[str], arguments: argparse.Namespace) -> None:
    if arguments.backend == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start, head = time.perf_counter(), gpu_kit.drafter(EAGLE, k, arguments.shapes) if k else {}
    with gpu_kit.dummy_engine(arguments.shapes / model, backend=arguments.backend, dtype="bfloat16", **head) as llm:
        say(f"{model}{f' + EAGLE-3, k={k}' if k else ''}: loaded in {time.perf_counter() - start:.1f} s")
        rig = Rig(llm, model, arguments)
        gc.freeze()  # as `specdec serve` does
        try:
            for name in names:
                CASES[name][1](name, rig)
        finally:
            gc.unfreeze()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "all"])
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--shapes", type=Path, default=gpu_kit.SHAPES, help="a folder like benchmarks/shapes")
    parser.add_argument("--shrink", type=int, default=1, help="divide lengths and counts of requests by this")
    arguments, status = parser.parse_args(), 0
    if arguments.shrink < 1:
        parser.error("--shrink must be at least 1")
    bandwidth(arguments.backend)  # before an engine takes the memory
    chosen = [name for name in CASES if {name, "all"} & {*arguments.cases}]
    for (model, k), names in groupby(chosen, lambda name: CASES[name][0]):
        try:
            run_on_one_engine(model, k, list(names), arguments)
        except Exception:  # the other engines' cases still run
            traceback.print_exc()
            status = 1
        gc.collect()
    return status


if __name__ == "__main__":
    sys.exit(main())
