"""SmolLM2-360M on the CPU, by `specdec bench`'s method, against the bandwidth floor and transformers.

    python benchmarks/cpu_targets.py

A shared machine's speed drifts by a third within minutes. So every contender runs each prompt in turn, just after a
reading of the bandwidth, and each figure is the median of those rounds' own ratios.
"""

import statistics
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

import hal
from specdec import LLM, SamplingParams
from specdec.bench.bandwidth import read_bandwidth
from specdec.bench.peer import Peer
from specdec.bench.sweep import stream_batch
from specdec.bench.timing import measure
from specdec.bench.workload import Workload, from_file
from specdec.preflight import Preflight

MODEL, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTERS = {
    "plain": None,
    "n-gram, k=3": {"method": "ngram", "num_speculative_tokens": 3},
    "n-gram, auto": {"method": "ngram"},
    "135M, k=3": {"model": SMALL, "num_speculative_tokens": 3},
    "135M, auto": {"model": SMALL},
}
ROUNDS = 2


def step_beside_read(llm: LLM, size: int, steps: int = 100) -> tuple[float, float]:
    """Median seconds of a step, and of just reading as many bytes, timed turn about so that both see the same load."""
    data, marks = torch.ones(size // 4), [time.perf_counter()]
    for _ in llm.stream("Once upon a time " * 10, SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)):
        marks.append(time.perf_counter())
        data.sum()
        marks.append(time.perf_counter())
    spans = [later - earlier for earlier, later in pairwise(marks)]
    return statistics.median(spans[0::2]), statistics.median(spans[1::2])


def main() -> None:
    options = {"backend": "cpu", "max_model_len": 1024, "enable_prefix_caching": False}
    engines = {name: LLM(MODEL, **options, speculative_config=config) for name, config in DRAFTERS.items()}
    preflight, reads = Preflight({"model": MODEL}), engines["plain"].stats()["step_bytes"]
    peer = Peer(preflight.source, torch.bfloat16, torch.device("cpu"))
    contenders = {name: partial(stream_batch, llm) for name, llm in engines.items()} | {"transformers": peer}
    params = SamplingParams(temperature=0, max_tokens=64)
    step, read = step_beside_read(engines["plain"], reads["weights"])
    print(f"a step takes {step * 1000:.1f} ms, and a read beside it {read * 1000:.1f} ms: {step / read:.2f}x")
    for kind in ("chat", "copy"):
        items = from_file(preflight, params, str(Path(__file__).parent / f"prompts/{kind}.jsonl"), False, None).items
        seen = defaultdict(list)
        for generate in contenders.values():
            generate(items[:1], lambda index, tokens: None)
        for item in items * ROUNDS:
            bandwidth = read_bandwidth(hal.load_backend("cpu"))
            runs = {
                name: measure(generate, Workload([item]), 1, 1, reads, lambda: None, warm_up=False)
                for name, generate in contenders.items()
            }
            plain = runs["plain"]
            seen["bandwidth, GB/s"].append(bandwidth / 1e9)
            seen["plain, ms a token"].append(plain.step_ms)
            seen["plain, x floor"].append(plain.step_ms / 1000 * bandwidth / plain.step_bytes)
            seen["n-gram step, k=3, x plain step"].append(runs["n-gram, k=3"].step_ms / plain.step_ms)
            for name, run in runs.items():
                seen[f"{name}: x plain tokens/s"].append(run.tokens_per_s / plain.tokens_per_s)
        for name, values in seen.items():
            print(f"{kind}, {name:40} {statistics.median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
