"""Step times of block drafters, trees and suffix lookup, for one request.

    python benchmarks/gpu_blocks.py [--profile] CASE...

The target has Qwen3-8B's shapes, or for EAGLE-3 those of Llama-3.1-8B. The weights are random, so acceptance means
nothing, and a rate is a projection: a published figure of tokens a step over the time measured here. `--profile` adds
the kernels that a step waits for longest.
"""

import argparse
from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from gpu_kit import EAGLE, LLAMA, SAMPLED, SHAPES, bandwidth, device_events, timed
from gpu_targets import engine, workload

from specdec import LLM

PUBLISHED_TOKENS_A_STEP = 7.25  # of DFlash 2 on Qwen3-8B and GSM8K
PROMPT, ANSWER = 256, 64
PROFILED_STEPS = 8
# Only decode steps are timed, after a batch that warms them up.
OPTIONS = {"max_num_seqs": 1, "max_model_len": 4096, "num_blocks": 1024, "warm_up": False}


class Case(NamedTuple):
    drafter: dict[str, Any] | None
    quantization: str | None = None
    target: str = "qwen3-8b"
    projected: bool = False


def head(name: str, depth: int, **options: Any) -> dict[str, Any]:
    return {"model": SHAPES / name, "num_speculative_tokens": depth, "tree_nodes": 0} | options


DFLASH, DFLASH2, DSPARK = head("qwen3-8b-dflash", 15), head("qwen3-8b-dflash2", 15), head("qwen3-8b-dspark", 16)
TREE, INT4 = {"tree_nodes": 32}, {"quantization": "int4"}
CASES = {
    "plain": Case(None),
    "dflash": Case(DFLASH, projected=True),
    "dflash-tree": Case(DFLASH | TREE),
    "dflash-tree-64": Case(DFLASH | {"tree_nodes": 64}),
    "dflash-lookup": Case(DFLASH | {"lookup": True}),
    "int4-plain": Case(None, "int4"),
    "int4-dflash": Case(DFLASH | INT4, "int4", projected=True),
    "int4-dflash-tree": Case(DFLASH | INT4 | TREE, "int4"),
    "dspark": Case(DSPARK),
    "dspark-tree": Case(DSPARK | TREE),
    "dflash2": Case(DFLASH2),
    "dflash2-tree": Case(DFLASH2 | TREE),
    "eagle3": Case(head(EAGLE, 4), target=LLAMA),
    "eagle3-tree": Case(head(EAGLE, 4, tree_nodes=15), target=LLAMA),
    "suffix": Case({"method": "suffix", "num_speculative_tokens": 15}),
}


def report(title: str, llm: LLM, projected: bool, **sampling: Any) -> None:
    figures = timed(llm, workload(1, PROMPT, ANSWER, **sampling), 3)
    assert figures.step_ms and figures.step_bytes
    floor, rate = 1000 * figures.step_bytes / bandwidth(), 1000 * PUBLISHED_TOKENS_A_STEP / figures.step_ms
    print(
        f"{title:26} {figures.step_ms:6.3f} ms, floor {floor:5.3f}, {figures.step_ms / floor:.3f}x; "
        f"tokens a step {figures.tokens_per_step:.2f}; eager steps {llm.stats()['eager_decode_steps']}"
        + (f"; projection at {PUBLISHED_TOKENS_A_STEP} tokens a step: {rate:.0f} tokens/s" if projected else ""),
        flush=True,
    )


def waits(llm: LLM) -> list[tuple[str, float]]:
    """Each kernel of a few steps, and the microseconds from the end of the one before to its own.

    A kernel starts up while others still run, so its whole span would count their time too.
    """
    (item,) = workload(1, PROMPT, 1024, **SAMPLED).items
    deltas = llm.stream([item.prompt], [item.params])
    for _ in range(16):
        next(deltas)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(PROFILED_STEPS):
            next(deltas)
    deltas.close()
    ends = sorted((event.time_range.end, event.key) for event in device_events(trace))
    return [(name, end - before) for (before, _), (end, name) in pairwise(ends)]


def profile(llm: LLM) -> None:
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for name, microseconds in waits(llm):
        kind = "torch's kernels" if "at::" in name else name[:70]
        times[kind] += microseconds
        calls[kind] += 1
    for name, total in times.most_common(16):
        print(f"    {total / PROFILED_STEPS:8.1f} us {calls[name] / PROFILED_STEPS:6.1f}x {name}", flush=True)


def run(name: str, profiling: bool) -> None:
    case = CASES[name]
    with engine(case.target, **OPTIONS, quantization=case.quantization, speculative_config=case.drafter) as llm:
        report(name, llm, case.projected)
        report(f"{name}, sampled", llm, False, **SAMPLED)
        if profiling:
            profile(llm)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "all"])
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    for each in CASES if "all" in arguments.cases else arguments.cases:
        run(each, arguments.profile)
