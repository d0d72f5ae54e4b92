"""GGUF files on the CPU, beside llama.cpp on the same files and threads: speed, and memory against the file's size.

    pip install llama-cpp-python    # from source, so that it is compiled for this chip
    python benchmarks/cpu_quantized.py FILE.gguf [FILE.gguf ...] [--threads N] [--rounds N]

A shared machine's speed drifts. So the engines take turns at each case, and a ratio is the median of the rounds' own.
Our step of four tokens is four requests'. llama.cpp's is one request's, with logits for each token, as in verifying.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import torch

from specdec import LLM, SamplingParams
from specdec.bench.sweep import stream_batch
from specdec.bench.timing import Figures, measure
from specdec.bench.workload import Item, Workload, synthetic
from specdec.frontend.preflight import Preflight

CONTEXT, STEPS, PROMPT, LONGEST = 32, 32, 256, 512
OPTIONS = {"backend": "cpu", "max_model_len": LONGEST, "enable_prefix_caching": False}


def ours(llm: LLM, items: list[Item]) -> Figures:
    generate, reads = partial(stream_batch, llm), llm.stats()["step_bytes"]
    return measure(generate, Workload(items), len(items), 1, reads, lambda: None, warm_up=False)


def theirs(llama, context: list[int], step: list[int], steps: int) -> float:
    """Milliseconds for each of `steps` steps that follow `context`."""
    llama.reset()
    llama.eval(context)
    start = time.perf_counter()
    for _ in range(steps):
        llama.eval(step)
    return 1000 * (time.perf_counter() - start) / steps


def cases(path: Path, llm: LLM, threads: int) -> dict[str, tuple[Callable[[], float], Callable[[], float]]]:
    """For each, what times us and what times llama.cpp, in milliseconds."""
    from llama_cpp import Llama

    def items(length: int, count: int, tokens: int) -> list[Item]:
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=tokens)
        return list(synthetic(Preflight({"model": str(path)}), params, length, count, True).items)

    # llama.cpp is a little faster with flash attention, which its Python binding leaves off.
    settings = {"n_ctx": LONGEST, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    load = partial(Llama, str(path), **settings, verbose=False)
    llama, verifier = load(), load(logits_all=True)
    short, long = items(CONTEXT, 4, 1 + STEPS), items(PROMPT, 1, 1)
    context, prompt = list(short[0].tokens), list(long[0].tokens)
    return {
        "one token": (lambda: ours(llm, short[:1]).step_ms, partial(theirs, llama, context, context[:1], STEPS)),
        "four tokens": (lambda: ours(llm, short).step_ms, partial(theirs, verifier, context, context[:4], STEPS // 4)),
        f"a prompt of {PROMPT}": (lambda: ours(llm, long).ttft_ms, partial(theirs, llama, [], prompt, 1)),
    }


def speed(path: Path, threads: int, rounds: int) -> None:
    with LLM(str(path), **OPTIONS) as llm:
        for name, engines in cases(path, llm, threads).items():
            _, *times = [[engine() for engine in engines] for _ in range(1 + rounds)]  # the first warms up
            (own, other), ratios = map(statistics.median, zip(*times, strict=True)), [b / a for a, b in times]
            spread = f"{statistics.median(ratios):.2f}x as fast ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"  {name:18} {own:7.1f} ms, llama.cpp {other:7.1f} ms: {spread}", flush=True)


def memory(path: Path, threads: int) -> dict[str, int]:
    """For a new process. Resident memory is all of it: Python, the libraries and the cache too."""
    torch.set_num_threads(threads)
    with LLM(str(path), **OPTIONS) as llm:
        llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {
            "weights held": llm.stats()["weight_bytes"],
            "resident, settled": psutil.Process().memory_info().rss,
            "resident, peak": peak,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for path in arguments.files:
        size = path.stat().st_size
        print(f"{path.name}, {size / 1e6:.0f} MB")
        speed(path, arguments.threads, arguments.rounds)  # first, so that the new process finds the kernels compiled
        # A spawned process would start with this one's peak as its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            for name, used in pool.submit(memory, path, arguments.threads).result().items():
                print(f"  {name:18} {used / 1e6:7.0f} MB, {used / size:.2f}x the file")


if __name__ == "__main__":
    main()
