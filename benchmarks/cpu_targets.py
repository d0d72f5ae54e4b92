"""SmolLM2-360M on the CPU, by `specdec bench`'s method, against the bandwidth floor and transformers.

    python benchmarks/cpu_targets.py

A shared machine's speed drifts by a third within minutes. So every contender runs each prompt in turn, just after a
reading of the bandwidth, and each figure is the median of those rounds' own ratios.
"""

import statistics
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch

import hal
from specdec import LLM, SamplingParams
from specdec.bench.bandwidth import read_bandwidth
from specdec.bench.peer import Peer
from specdec.bench.sweep import stream_batch
from specdec.bench.timing import measure
from specdec.bench.workload import Workload, from_file
from specdec.frontend.preflight import Preflight

MODEL, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTERS = {
    "plain": None,
    "n-gram, k=3": {"method": "ngram", "num_speculative_tokens": 3},
    "n-gram, auto": {"method": "ngram"},
    "135M, k=3": {"model": SMALL, "num_speculative_tokens": 3},
    "135M, auto": {"model": SMALL},
}
ROUNDS = 2


def best_bandwidth(backend: hal.Backend) -> float:
    """Bytes a second. Our own product can read faster than any of torch's kernels, so it is in the race."""
    layer = backend.ops.pack(hal.Linear(torch.ones(2**19, 1024, dtype=torch.bfloat16)))
    product = partial(backend.ops.linear, torch.ones(1, 1024, dtype=torch.bfloat16), layer)
    return max(read_bandwidth(backend), layer.weight.nbytes / min(timeit.repeat(product, number=1, repeat=10)))


def main() -> None:
    options = {"backend": "cpu", "max_model_len": 1024, "enable_prefix_caching": False}
    engines = {name: LLM(MODEL, **options, speculative_config=config) for name, config in DRAFTERS.items()}
    preflight, reads = Preflight({"model": MODEL}), engines["plain"].stats()["step_bytes"]
    peer = Peer(preflight.source, torch.bfloat16, torch.device("cpu"))
    contenders = {name: partial(stream_batch, llm) for name, llm in engines.items()} | {"transformers": peer}
    params = SamplingParams(temperature=0, max_tokens=64)
    for kind in ("chat", "copy"):
        items = from_file(preflight, params, str(Path(__file__).parent / f"prompts/{kind}.jsonl"), False, None).items
        seen = defaultdict(list)
        for generate in contenders.values():
            generate(items[:1], lambda index, tokens: None)
        for item in items * ROUNDS:
            bandwidth = best_bandwidth(hal.load_backend("cpu"))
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
