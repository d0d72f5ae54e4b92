"""Step times of real models' shapes against the bandwidth floor, by `specdec bench`'s method.

    python benchmarks/gpu_targets.py [--profile] CASE...

The weights are random, so acceptance means nothing. `--profile` adds each case's costliest kernels.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from statistics import harmonic_mean
from typing import Any

import psutil
import torch
from gpu_kit import (
    EAGLE,
    LLAMA,
    SAMPLED,
    SHAPES,
    SMALL,
    bandwidth,
    device_events,
    drafter,
    dummy_engine,
    print_costliest,
    timed,
)

from specdec import LLM, SamplingParams
from specdec.bench.peer import Peer
from specdec.bench.timing import measure
from specdec.bench.workload import Item, Workload, synthetic
from specdec.frontend.preflight import Preflight
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.source import ModelSource

profiling = False


def engine(model: str, **options: Any) -> AbstractContextManager[LLM]:
    bandwidth()  # before an engine takes the memory
    return dummy_engine(SHAPES / model, **{"max_num_seqs": 32} | options)


def workload(requests: int, prompt: int, tokens: int, run: int = 0, **sampling: Any) -> Workload:
    """Each `run` has prompts and seeds of its own."""
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens} | sampling
    items = [
        Item(random.Random(seed).choices(range(1000, 60000), k=prompt), SamplingParams(seed=seed, **options))
        for seed in range(run * requests, (run + 1) * requests)
    ]
    return Workload(items, one_batch=True)


def report(title: str, llm: LLM, requests: int = 1, prompt: int = 256, **sampling: Any) -> None:
    report_on(title, llm, workload(requests, prompt, 64, **sampling))


def report_on(title: str, llm: LLM, work: Workload) -> None:
    figures = timed(llm, work, 3 if sum(len(item.tokens) for item in work.items) < 10_000 else 1)
    assert figures.step_ms and figures.step_bytes
    floor = 1000 * figures.step_bytes / bandwidth()
    print(
        f"{title:44} {figures.step_ms:7.3f} ms, floor {floor:6.3f}, {figures.step_ms / floor:.3f}x; "
        f"first token {figures.ttft_ms:.1f} ms; eager steps {llm.stats()['eager_decode_steps']}"
    )
    if profiling:
        profile(llm, work)


def profile(llm: LLM, work: Workload, steps: int = 8) -> None:
    deltas = llm.stream(
        [{"prompt_token_ids": item.tokens} for item in work.items], [item.params for item in work.items]
    )
    for _ in range(16 * len(work.items)):
        next(deltas)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(steps * len(work.items)):
            next(deltas)
    deltas.close()
    print_costliest(device_events(trace), steps)


def plain() -> None:
    with engine(LLAMA) as llm:
        report("8B plain", llm)
        report("8B plain, sampled", llm, **SAMPLED)
        report("8B plain, 2,048-token prompt", llm, prompt=2048)


def draft() -> None:
    with engine(LLAMA, **drafter(SMALL), max_num_seqs=1) as llm:
        report("8B + 1B, k=3", llm)


def eagle() -> None:
    with engine(LLAMA, **drafter(EAGLE)) as llm:
        for requests, prompt in ((1, 256), (32, 1024)):
            report(f"8B + EAGLE-3, {requests} x {prompt}", llm, requests, prompt)
            report(f"8B + EAGLE-3, {requests} x {prompt}, sampled", llm, requests, prompt, **SAMPLED)
        report("8B + EAGLE-3, 1 x 32768", llm, prompt=32768)


def exact() -> None:
    for title, options in (("plain", {}), ("+ EAGLE-3", drafter(EAGLE))):
        with engine(LLAMA, exact=True, **options) as llm:
            report(f"8B {title}, exact", llm)
            report(f"8B {title}, exact, 32 x 1024", llm, 32, 1024)


def peer() -> None:
    model = Peer(ModelSource(Checkpoint(str(SHAPES / LLAMA)), dummy=True), torch.bfloat16, torch.device("cuda"))
    figures = measure(model, workload(1, 2048, 8), 1, 5, {"weights": 0, "kv": []}, lambda: None)
    print(f"transformers, 2,048-token prompt: first token {figures.ttft_ms:.1f} ms, {figures.step_ms:.2f} ms a token")


def start() -> None:
    """Run it first in its process: imports are counted from the process's start."""
    born = psutil.Process().create_time()
    imported = time.time() - born
    with LLM(SHAPES / LLAMA, backend="cuda", load_format="dummy", **drafter(EAGLE, "auto")) as llm:
        llm.generate({"prompt_token_ids": list(range(256))}, SamplingParams(max_tokens=1))
        print(f"first token after {time.time() - born:.1f} s, {imported:.1f} of them imports; {llm.stats()['graphs']}")


def graph_memory() -> None:
    for sizes in ([136], list(range(4, 137, 4))):
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        options = {"max_num_seqs": 34, "max_model_len": 1024, "graph_config": {"capture_sizes": sizes}}
        with engine(LLAMA, **drafter(EAGLE), **options) as llm:
            used, stats = free - torch.cuda.mem_get_info()[0], llm.stats()
            print(
                f"{len(sizes)} sizes, {stats['graphs']}: {used / 2**20:.0f} MiB in all, of which graphs "
                f"{stats['graph_bytes'] / 2**20:.0f} MiB and static buffers {stats['static_buffer_bytes']} bytes"
            )


def auto() -> None:
    """Drafter and target share the sampler's noise, so a high temperature makes even a random drafter useful.

    A costly choice is rare, and a median would hide it. So each figure is over all runs, with the slowest beside it.
    """
    batches = (1, 8, 32, 256)
    gc.freeze()  # as `specdec serve` does
    for k, temperature in ((0, 0), ("auto", 0), (0, 4), ("auto", 4), (1, 4), (2, 4), (3, 4), (5, 4)):
        with engine(LLAMA, **drafter(SMALL, k), max_num_seqs=256, max_model_len=512) as llm:
            cells = []
            for requests in batches:
                works = [workload(requests, 16, 96, run, temperature=temperature) for run in range(8)]
                rates = [timed(llm, work, 1, warm_up=work is works[0]).tokens_per_s for work in works]
                cells.append(f"{harmonic_mean(rates):7.0f} ({min(rates):.0f})")
            print(f"k={k:<4} T={temperature}: tokens/s (slowest run) at {batches}:", *cells)


def single(model: str, name: str | None = None, **options: Any) -> None:
    with engine(model, max_num_seqs=1, max_model_len=8192, **(drafter(name) if name else {}), **options) as llm:
        report(", ".join([f"{model} + {name}, k=3" if name else model, *options.values()]), llm)


def gpt_oss() -> None:
    """The floor counts one token's experts, though 32 requests read nearly all of them."""
    with engine("gpt-oss-20b", max_model_len=8192) as llm:
        report("gpt-oss-20b", llm)
        report("gpt-oss-20b, 2,048-token prompt", llm, prompt=2048)
        report("gpt-oss-20b, 32 x 256", llm, 32)


def vision() -> None:
    model, params = "qwen2.5-vl-7b", SamplingParams(temperature=0, ignore_eos=True, max_tokens=64)
    work = synthetic(Preflight({"model": SHAPES / model, "load_format": "dummy"}), params, 256, 1, True, "640x480")
    with engine(model, max_num_seqs=1, max_model_len=8192, **drafter(f"{model}-eagle3")) as llm:
        report_on(f"{model} + EAGLE-3, after an image", llm, work)


def deepseek() -> None:
    """The floor counts one token's experts, though a verifying pass reads those of up to four."""
    for name in (None, "mtp"):
        single("deepseek-v3-cut", name)


CASES: dict[str, Callable[[], None]] = {
    **{case.__name__: case for case in (plain, draft, eagle, exact, peer, start, graph_memory, auto, vision)},
    "qwen3.5": partial(single, "qwen3.5-9b", "mtp"),
    "jamba": partial(single, "jamba-reasoning-3b", "ngram"),
    "moe": partial(single, "qwen3-30b-a3b"),
    "deepseek": deepseek,
    "gemma": partial(single, "gemma-3-12b"),
    "gpt-oss": gpt_oss,
    "qwen3.5-moe": partial(single, "qwen3.5-35b-a3b"),
    "general": partial(single, LLAMA, model_impl="transformers"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    profiling = arguments.profile
    for name in arguments.cases:
        CASES[name]()
