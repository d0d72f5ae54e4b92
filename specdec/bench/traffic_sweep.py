"""Running every contender at every request rate. The report is plain data, ready for JSON."""

import asyncio
import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import sub
from typing import Any

from specdec.bench import traffic
from specdec.bench.report import Row, conditions
from specdec.bench.sweep import PLAIN, label
from specdec.bench.workload import Item
from specdec.common.progress import progress
from specdec.frontend.preflight import Preflight
from specdec.llm import LLM

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrafficSweep:
    preflight: Preflight
    options: dict[str, Any]  # for `LLM`, with no drafter
    drafters: Sequence[tuple[str, dict[str, Any]]]  # a name and a `speculative_config`
    rates: Sequence[float]  # requests a second
    items: Sequence[Item]
    repeats: int
    seed: int  # of the arrivals

    def run(self) -> dict[str, Any]:
        if self.options.get("enable_prefix_caching"):
            log.warning("Prefix caching stays off: the prompts are sent again for every rate and pass.")
        rows: list[Row] = []
        for name, config in [(PLAIN, None), *self.drafters]:
            own, stats = self._engine_rows(name, config)
            rows += own
            gc.collect()
        return conditions(self.preflight, self.items, stats["backend"], stats["dtype"], self.repeats) | {
            "arrival_seed": self.seed,
            "prefix_caching": False,
            "cells": rows,
        }

    def _engine_rows(self, name: str, config: dict[str, Any] | None) -> tuple[list[Row], dict[str, Any]]:
        options: dict[str, Any] = self.options | {"speculative_config": config, "enable_prefix_caching": False}
        options["revision"] = self.preflight.source.checkpoint.commit
        with LLM(**options) as llm:
            llm.encode(max(self.items, key=lambda item: len(item.tokens)).prompt)  # memory may have cut the context
            traffic.warm_up(llm, self.items)
            stats = llm.stats()
            k = stats["num_speculative_tokens"]
            contender = {
                "label": label(name, k),
                "name": name,
                "k": k,
                "speculative_config": config and config | {"num_speculative_tokens": k},
                "max_num_seqs": stats["max_num_seqs"],
            }
            gc.freeze()  # as `specdec serve` does, or a full collection would stall every stream
            try:
                return [contender | self._measure(llm, contender["label"], rate) for rate in self.rates], stats
            finally:
                gc.unfreeze()

    def _measure(self, llm: LLM, name: str, rate: float) -> Row:
        title, before, passes = f"{name}, {rate:g} requests/s", llm.stats(), []
        with progress(title, self.repeats * len(self.items)) as advance:
            for repeat in range(self.repeats):
                arrivals = traffic.poisson_arrivals(len(self.items), rate, self.seed + repeat)
                passes.append(asyncio.run(traffic.send(llm, self.items, arrivals, partial(advance, 1))))
        row, after = traffic.figures(passes), llm.stats()
        log.info("%s: first token in %.1f ms at the median.", title, row["median_ttft_ms"])
        if self.preflight.source.dummy and after["num_speculative_tokens"]:  # random weights say nothing of acceptance
            for part in (row, *row["categories"].values()):
                part["tokens_per_step"] = None
        row |= {key: after[key] - before[key] for key in ("preemptions", "eager_decode_steps")}
        row["graphs_captured"] = sum(after["graphs"].values()) - sum(before["graphs"].values())
        return {
            "request_rate": rate if math.isfinite(rate) else "inf",  # JSON has no infinity
            **row,
            "steps_per_depth": list(map(sub, after["steps_per_depth"], before["steps_per_depth"])),
            "notes": _notes(row),
        }


def _notes(row: Row) -> list[str]:
    notes = []
    if (count := row["requests"]) < traffic.ENOUGH_FOR_P99:
        notes.append(f"p99 is only the slowest of {count} request(s): raise --num-prompts to {traffic.ENOUGH_FOR_P99}")
    elif 0 < (count := row["decoded_requests"]) < traffic.ENOUGH_FOR_P99:
        notes.append(f"p99 of the time a token is only the slowest of the {count} request(s) with a second token")
    if not row["decoded_requests"]:
        notes.append("no request had a second token: raise max_tokens, or set ignore_eos")
    if row["preemptions"]:
        notes.append("requests were preempted: raise num_blocks")
    if row["eager_decode_steps"]:
        notes.append("steps ran without graphs")
    if row["graphs_captured"]:  # the warm-up cannot make `auto` try every depth at every batch size
        notes.append("times include capturing graphs on first use, which weighs less with more requests")
    return notes
