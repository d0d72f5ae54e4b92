"""Steps, first tokens and offline throughput of Llama-3.1-8B's shapes with quantized weights.

    python benchmarks/gpu_quantized.py [--profile] CASE...

The weights are random, and quantized as they load. The output head stays in bfloat16.
"""

import argparse
import gc
import time
from collections.abc import Callable
from functools import partial

import gpu_targets
import torch
from gpu_kit import LLAMA, bandwidth, drafter
from gpu_targets import engine, profile, report, workload

from specdec.bench.sweep import checked

OFFLINE = ((128, 128, 4096), (1000, 1000, 448), (2048, 128, 400))  # tokens in, tokens out, requests


def steps(quantization: str) -> None:
    options = {"quantization": quantization, "max_num_seqs": 1, "max_model_len": 4096}
    bandwidth()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with engine(LLAMA, **options) as llm:
        torch.cuda.empty_cache()
        sizes = llm.stats()["weight_bytes"], torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()
        print(
            f"{quantization}: loaded in {time.perf_counter() - start:.1f} s; GB of weights, reserved with the cache "
            "and graphs, and at the peak:",
            *(f"{size / 1e9:.2f}" for size in sizes),
        )
        report(f"{quantization}, plain", llm)
        report(f"{quantization}, 2,048-token prompt", llm, prompt=2048)
    with engine(LLAMA, **options, **drafter("ngram", 15)) as llm:
        report(f"{quantization}, verifying 16 tokens", llm)


def offline() -> None:
    """Equal requests, all at once. The figure is output tokens over the whole time."""
    with engine(LLAMA, quantization="fp8", kv_cache_dtype="fp8", max_num_seqs=1024, max_model_len=4096) as llm:
        gc.freeze()  # as `specdec serve` does
        for prompt, answer, requests in OFFLINE:
            items = workload(requests, prompt, answer).items
            before, start = llm.stats(), time.perf_counter()
            deltas = llm.stream([item.prompt for item in items], [item.params for item in items])
            rate = sum(len(checked(delta).token_ids) for delta in deltas) / (time.perf_counter() - start)
            counts = {key: llm.stats()[key] - before[key] for key in ("target_passes", "eager_passes", "preemptions")}
            print(f"fp8 weights and cache, {requests} x {prompt}/{answer}: {rate:.0f} tokens/s; {counts}")
        if gpu_targets.profiling:
            profile(llm, workload(1024, 128, 64))


CASES: dict[str, Callable[[], None]] = {
    "bfloat16": partial(steps, "auto"),
    **{name: partial(steps, name) for name in ("fp8", "int8", "int4")},
    "offline": offline,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    gpu_targets.profiling = arguments.profile
    for name in arguments.cases:
        CASES[name]()
