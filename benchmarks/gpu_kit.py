"""What the GPU benchmarks share: engines with random weights, the card's bandwidth, and kernels' times."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import hal
from specdec import LLM
from specdec.bench.bandwidth import read_bandwidth
from specdec.bench.sweep import stream_batch
from specdec.bench.timing import Figures, measure
from specdec.bench.workload import Workload

SHAPES = Path(__file__).parent / "shapes"
LLAMA, SMALL, EAGLE = "llama-3.1-8b", "llama-3.2-1b", "llama-3.1-8b-eagle3"
SAMPLED = {"temperature": 0.8, "top_p": 0.95}


@triton.jit
def _sum_blocks(data, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(data + block * BLOCK + tl.arange(0, BLOCK))))


@cache
def bandwidth() -> float:
    """A kernel of our own can read faster than any of torch's, and the floor goes by the fastest."""
    by_torch, data = read_bandwidth(hal.load_backend("cuda")), torch.rand(2**31, device="cuda")
    sums = data.new_empty(len(data) // 4096)
    least = triton.testing.do_bench(lambda: _sum_blocks[(len(sums),)](data, sums, 4096), return_mode="min")
    rate = max(by_torch, data.nbytes / least * 1000)
    print(f"{torch.cuda.get_device_name()}: reads {rate / 1e12:.2f} TB/s ({by_torch / 1e12:.2f} by torch's kernels)")
    data = sums = torch.empty(0)
    torch.cuda.empty_cache()
    return rate


def drafter(name: str, k: int | str = 3, shapes: Path = SHAPES) -> dict[str, Any]:
    source = {"method": name} if name in ("ngram", "mtp") else {"model": shapes / name}
    return {"speculative_config": source | {"num_speculative_tokens": k}}


@contextmanager
def dummy_engine(folder: Path, **options: Any) -> Iterator[LLM]:
    with LLM(folder, **{"backend": "cuda", "load_format": "dummy", "enable_prefix_caching": False} | options) as llm:
        yield llm
    gc.collect()


def timed(llm: LLM, work: Workload, repeats: int, warm_up: bool = True) -> Figures:
    reads = llm.stats()["step_bytes"]
    return measure(partial(stream_batch, llm), work, len(work.items), repeats, reads, lambda: None, warm_up)


def device_events(trace: torch.profiler.profile, device: str = "cuda") -> list[Any]:
    """Kernels and copies, without the host's calls that launched them."""
    return [event for event in trace.events() if event.device_type.name.lower() == device]


def print_costliest(events: Sequence[Any], steps: int = 1) -> None:
    """Kernels' time and calls in each of `steps`. One that starts early is timed from the end of the one before."""
    times, reached = defaultdict(list), -float("inf")
    for event in sorted(events, key=lambda event: event.time_range.end):
        times[event.key].append(event.time_range.end - max(event.time_range.start, reached))
        reached = event.time_range.end
    for name, own in sorted(times.items(), key=lambda entry: -sum(entry[1]))[:16]:
        print(f"    {sum(own) / steps:8.1f} us {len(own) / steps:6.1f}x {name[:70]}", flush=True)


def busy_seconds(events: Sequence[Any]) -> float:
    """Kernels may overlap, so this is the union of their spans."""
    busy, reached = 0.0, -float("inf")
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return busy / 1e6
