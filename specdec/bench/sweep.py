"""Running every contender at every concurrency. Each is loaded once, and is gone before the next."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import sub
from typing import Any

import torch

import hal
from specdec.bench.bandwidth import read_bandwidth
from specdec.bench.peer import Peer
from specdec.bench.timing import Figures, Generate, measure
from specdec.bench.workload import Item, Workload
from specdec.common.progress import progress
from specdec.errors import SpecdecError
from specdec.frontend.preflight import Preflight
from specdec.llm import LLM
from specdec.outputs import Delta

log = logging.getLogger(__name__)

PLAIN, PEER = "plain", "transformers"


@dataclass(frozen=True)
class Cell:
    """One contender at one concurrency."""

    name: str
    speculative_config: dict[str, Any] | None
    k: int | str  # or "auto"
    concurrency: int
    figures: Figures
    note: str = ""
    steps_per_depth: Sequence[int] = ()
    has_trees: bool = False


@dataclass(frozen=True)
class Results:
    cells: list[Cell]
    backend: str
    dtype: str
    bandwidth: float  # bytes a second


@dataclass(frozen=True, kw_only=True)
class Sweep:
    preflight: Preflight
    options: dict[str, Any]  # for `LLM`, with no drafter
    drafters: Sequence[tuple[str, dict[str, Any]]]  # a name and a `speculative_config`
    concurrencies: Sequence[int]
    workload: Workload
    repeats: int
    with_peer: bool

    def run(self) -> Results:
        with self._backend() as backend:
            bandwidth = read_bandwidth(backend)
            log.info("The device reads %.1f GB/s.", bandwidth / 1e9)
            options = self.options | {"backend": backend.name, "revision": self.preflight.source.checkpoint.commit}
        cells, plain = self._engine_cells(PLAIN, options)
        for name, config in self.drafters:
            cells += self._engine_cells(name, options | {"speculative_config": config})[0]
        if self.with_peer:
            with self._backend(options["backend"]) as backend:
                cells += self._peer_cells(backend, plain)
        with self._backend(options["backend"]) as backend:  # again, in case other work slowed the first reading
            return Results(cells, backend.name, plain["dtype"], max(bandwidth, read_bandwidth(backend)))

    @contextmanager
    def _backend(self, name: str | None = None) -> Iterator[hal.Backend]:
        config = self.preflight.config
        with closing(hal.load_backend(name or str(config.backend), **(config.backend_options or {}))) as backend:
            yield backend
            gc.collect()

    def _engine_cells(self, name: str, options: dict[str, Any]) -> tuple[list[Cell], dict[str, Any]]:
        cells = []
        options = {"max_num_seqs": max(self.concurrencies), **options, "enable_prefix_caching": False}
        with LLM(**options) as llm:
            stats = llm.stats()
            self._check_limits(llm, stats["max_num_seqs"])
            k, config = stats["num_speculative_tokens"], options.get("speculative_config")
            if config and stats["tree_nodes"]:  # a small tree is less deep than was asked
                k = config["num_speculative_tokens"]
            for concurrency in self.concurrencies:
                before = llm.stats()
                figures = self._measure(label(name, k), partial(stream_batch, llm), concurrency, stats["step_bytes"])
                cell = Cell(name, config and config | {"num_speculative_tokens": k}, k, concurrency, figures)
                cells.append(_with_counters(cell, before, llm.stats()))
        del llm
        gc.collect()
        return cells, stats

    def _check_limits(self, llm: LLM, max_num_seqs: int) -> None:
        if (most := max(self.concurrencies)) > max_num_seqs:
            raise SpecdecError(
                f"A concurrency of {most} is over the {max_num_seqs} requests that this engine runs at once. "
                "Lower it, or raise max_num_seqs and max_num_batched_tokens."
            )
        llm.encode(max(self.workload.items, key=lambda item: len(item.tokens)).prompt)

    def _peer_cells(self, backend: hal.Backend, plain: dict[str, Any]) -> list[Cell]:
        peer = Peer(self.preflight.source, getattr(torch, plain["dtype"]), backend.device)
        return [Cell(PEER, None, 0, n, self._measure(PEER, peer, n, plain["step_bytes"])) for n in self.concurrencies]

    def _measure(self, name: str, generate: Generate, concurrency: int, reads: dict[str, Any]) -> Figures:
        title = f"{name}, {concurrency} at once"
        with progress(title, 1 + self.repeats * sum(1 for _ in self.workload.batches(concurrency))) as advance:
            figures = measure(generate, self.workload, concurrency, self.repeats, reads, partial(advance, 1))
        log.info("%s: %s.", title, f"{figures.step_ms:.3f} ms a step" if figures.step_ms else "no step to time")
        return figures


def label(name: str, k: int | str) -> str:
    return f"{name} k={k}" if k else name


def stream_batch(llm: LLM, batch: Sequence[Item], on_tokens: Callable[[int, int], None]) -> None:
    prompts = [item.prompt for item in batch]
    with closing(llm.stream(prompts, [item.params for item in batch])) as deltas:
        for delta in deltas:
            on_tokens(delta.prompt_index, len(checked(delta).token_ids))


def checked(delta: Delta) -> Delta:
    if delta.finish_reason == "error":
        raise SpecdecError(f"The benchmark has stopped. {delta.stop_reason}")
    return delta


def _with_counters(cell: Cell, before: dict[str, Any], after: dict[str, Any]) -> Cell:
    cell = replace(cell, steps_per_depth=list(map(sub, after["steps_per_depth"], before["steps_per_depth"])))
    cell = replace(cell, has_trees=bool(after["tree_nodes"]))
    if "auto" in (cell.k, after["tree_nodes"]):  # `step_bytes` is for the deepest step, which would flatter the others
        cell = replace(cell, figures=replace(cell.figures, step_bytes=None))
    if after["preemptions"] > before["preemptions"]:
        figures = replace(cell.figures, step_ms=None, step_ms_range=None, step_bytes=None)
        return replace(cell, figures=figures, note="requests were preempted, so steps are not timed: raise num_blocks")
    if cell.figures.step_ms is None:
        return replace(cell, note="no step held the whole batch: raise max_tokens or num_blocks, or set ignore_eos")
    if after["eager_decode_steps"] > before["eager_decode_steps"]:
        return replace(cell, note="steps ran without graphs")
    return cell
