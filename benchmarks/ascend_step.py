"""What a decode step asks of an Ascend card, counted on the emulator at published sizes. Nothing here is a time.

    python -m benchmarks.ascend_step launches | int8 | memory

It runs from the repository's root, since the emulator is in `tests`.
"""

import argparse
import logging
from itertools import product
from pathlib import Path

from tests.support.npu.meter import Cost, dry_engine, step_costs

SHAPES = Path(__file__).parent / "shapes"
EAGER = {"graph_config": {"mode": "none"}, "max_model_len": 4096, "memory": 2**37}
DRAFTERS = {"qwen3-8b": "ngram", "qwen3-30b-a3b": "ngram", "qwen3.5-9b": "mtp", "deepseek-v3-cut": "mtp"}
STEPS = [(1, 0), (64, 3)]  # requests, and drafts for each
WEIGHTS = {
    "bfloat16": {},
    "W8A8": {"quantization": "int8"},
    "W8A8, NaNs guarded": {"quantization": "int8", "drops_nan": True},
}
GRAPHS = {
    "plain": {},
    "plain, mode full": {"graph_config": {"mode": "full"}},
    "n-gram, adaptive depth": {"speculative_config": {"method": "ngram", "num_speculative_tokens": "auto"}},
}


def launches() -> None:
    print(f"{'Model':16} {'Batch':7} {'Part':32} {'Launches':>8} {'MB':>10}  (for one call)")
    for model, method in DRAFTERS.items():
        drafter = {"method": method, "num_speculative_tokens": 3}
        with dry_engine(SHAPES / model, speculative_config=drafter, **EAGER) as (npu, llm):
            for requests, depth in STEPS:
                parts = {}
                for promise in ("greedy", "small_top_k", None):
                    for name, cost in step_costs(npu, llm, requests, depth, promise).items():
                        parts[f"{name}, {promise or 'any options'}" if name in ("step", "sample") else name] = cost
                for name, cost in sorted(parts.items()):
                    print(f"{model:16} {f'{requests} x {1 + depth}':7} {name:32} {_figures(cost)}")
        print(f"{model}: on the AI CPU: {', '.join(npu.ai_cpu_ops) or 'nothing'}")


def int8() -> None:
    print(f"{'Model':16} {'Batch':7} {'Weights':20} {'Part':24} {'Launches':>8} {'MB':>10}  (for one call)")
    for model, (weights, options) in product(("qwen3-8b", "qwen3-30b-a3b"), WEIGHTS.items()):
        drafter = {"method": "ngram", "num_speculative_tokens": 3}
        with dry_engine(SHAPES / model, speculative_config=drafter, **options, **EAGER) as (npu, llm):
            for requests, depth in STEPS:
                costs = step_costs(npu, llm, requests, depth, "greedy")
                for name in sorted(costs.keys() - {"sample"}):
                    print(f"{model:16} {f'{requests} x {1 + depth}':7} {weights:20} {name:24} {_figures(costs[name])}")


def _figures(cost: Cost) -> str:
    return f"{cost.launches / cost.calls:8.0f} {cost.bytes / cost.calls / 1e6:10.1f}"


def memory() -> None:
    print(f"{'Qwen3-8B, 64 requests':24} {'Graphs':>6} {'GiB':>6} {'Budget':>6}")
    for name, options in GRAPHS.items():
        with dry_engine(SHAPES / "qwen3-8b", **options) as (_, llm):
            stats = llm.stats()
        taken, budget = (stats[key] / 2**30 for key in ("graph_bytes", "estimated_graph_bytes"))
        print(f"{name:24} {sum(stats['graphs'].values()):6} {taken:6.2f} {budget:6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = {table.__name__: table for table in (launches, int8, memory)}
    parser.add_argument("table", choices=tables)
    logging.getLogger("specdec").setLevel(logging.ERROR)
    tables[parser.parse_args().table]()


if __name__ == "__main__":
    main()
