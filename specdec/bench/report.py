"""Comparing a sweep's cells with the floor and with each other. The report is plain data, ready for JSON."""

import statistics
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from specdec.bench.sweep import PEER, PLAIN, Cell, Results, Sweep, label
from specdec.bench.timing import Figures, Range
from specdec.bench.workload import Item
from specdec.frontend.preflight import Preflight

# A drafter that gains less than this is within the noise, and not worth its memory.
WORTHWHILE = 1.03
WIDE_SPREAD = 0.15  # of tokens/s over the timed passes, as a share of their median

Row = dict[str, Any]


def report(sweep: Sweep, results: Results) -> dict[str, Any]:
    dummy, items = sweep.preflight.source.dummy, sweep.workload.items
    rows = [_row(cell, results, dummy) for cell in results.cells]
    noise = [f"{row['label']}, {row['concurrency']} at once: {sign}" for row in rows for sign in row["noise"]]
    return conditions(sweep.preflight, items, results.backend, results.dtype, sweep.repeats) | {
        "bandwidth_gb_per_s": results.bandwidth / 1e9,
        "cells": rows,
        "noise": noise,
        "recommendation": None if dummy or noise else recommend(rows, sweep.options),
    }


def conditions(preflight: Preflight, items: Sequence[Item], backend: str, dtype: str, repeats: int) -> dict[str, Any]:
    """What every report starts with."""
    return {
        "model": preflight.config.model,
        "backend": backend,
        "dtype": dtype,
        "dummy_weights": preflight.source.dummy,
        "versions": {name: metadata.version(name) for name in ("specdec-hal", "torch", "transformers")},
        "prompts": len(items),
        "mean_prompt_tokens": statistics.mean(len(item.tokens) for item in items),
        "sampling": {name: value for name, value in vars(items[0].params).items() if name != "seed"},
        "repeats": repeats,
    }


def break_even(cost: float, k: int) -> float | None:
    """The chance a of accepting each draft at which a step yields `cost` tokens: 1 + a + ... + a^k. None if never."""
    if cost > 1 + k:
        return None
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(middle**at for at in range(1 + k)) < cost else (low, middle)
    return low


def recommend(rows: list[Row], options: dict[str, Any]) -> Row | None:
    """The contender with the best geometric mean of its speed-ups, or plain decoding if none is clearly faster."""
    gains: dict[str, list[float]] = {}
    ours = [row for row in rows if row["name"] != PEER and row["speedup_over_plain"]]
    for row in ours:
        gains.setdefault(row["label"], []).append(row["speedup_over_plain"])
    if PLAIN not in gains:
        return None
    means = {name: statistics.geometric_mean(own) for name, own in gains.items() if len(own) == len(gains[PLAIN])}
    clear = [name for name in means if means[name] > WORTHWHILE and _slowest_gain(ours, name) > 1]
    best = max(clear, key=means.__getitem__, default=PLAIN)
    chosen = [row for row in ours if row["label"] == best]
    drafter = chosen[0]["speculative_config"]
    return {
        "label": best,
        "speedup_over_plain": means[best],
        "loses_at_concurrency": [row["concurrency"] for row in chosen if row["speedup_over_plain"] < 1],
        "config": options | ({"speculative_config": drafter} if drafter else {}),
    }


def _slowest_gain(rows: list[Row], name: str) -> float:
    """The mean speed-up of a contender's slow passes over plain decoding's fast ones."""

    def mean(name: str, end: int) -> float:
        own = [row for row in rows if row["label"] == name]
        return statistics.geometric_mean((row.get("speedup_range") or [row["speedup_over_plain"]])[end] for row in own)

    return mean(name, 0) / mean(PLAIN, -1)


def _spread(figures: Figures) -> float | None:
    ends = _scaled(figures.tokens_per_s_range, figures.tokens_per_s)
    return ends[1] - ends[0] if ends else None


def _noise(cell: Cell, plain: Figures, dummy: bool) -> list[str]:
    """The signs that other work on the machine spoilt this cell's times, or plain decoding's."""
    own, signs = cell.figures, []
    if (spread := _spread(own)) and spread > WIDE_SPREAD:
        signs.append(f"its passes differ by {spread:.0%}")
    speedup, cost = _ratio(own.tokens_per_s, plain.tokens_per_s), _ratio(own.step_ms, plain.step_ms)
    # A step with drafts does all that a plain one does, so it cannot be quicker. The speed-up alone proves nothing:
    # a batch ends with its longest answer, which may gain more tokens a step than the average.
    if cell.k and speedup and cost and min(speedup / (own.tokens_per_step or 1), 1 / cost) > WORTHWHILE:
        excess = f"a speed-up of {speedup:.2f}x cannot come from {own.tokens_per_step:.2f} tokens per step"
        signs.append("its steps were quicker than plain ones, which do less" if dummy else excess)
    return signs


def _row(cell: Cell, results: Results, dummy: bool) -> Row:
    own, others = cell.figures, {c.name: c.figures for c in results.cells if c.concurrency == cell.concurrency}
    plain, peer = others[PLAIN], others.get(PEER)
    floor_ms, cost = _ratio(own.step_bytes, results.bandwidth / 1000), _ratio(own.step_ms, plain.step_ms)
    chain = cell.k if isinstance(cell.k, int) and not cell.has_trees else 0
    known = not (dummy and cell.k)  # random weights say nothing about acceptance
    return {
        "label": label(cell.name, cell.k),
        "name": cell.name,
        "k": cell.k,
        "speculative_config": cell.speculative_config,
        "concurrency": cell.concurrency,
        "ttft_ms": own.ttft_ms,
        "step_ms": own.step_ms,
        "step_bytes": own.step_bytes,
        "floor_ms": floor_ms,
        "floor_ratio": _ratio(own.step_ms, floor_ms),
        "floor_ratio_range": _scaled(own.step_ms_range, floor_ms),
        "step_cost_over_plain": cost,
        "break_even_acceptance": break_even(cost, chain) if cost and chain else None,
        "steps_per_depth": list(cell.steps_per_depth),
        "tokens_per_s": own.tokens_per_s if known else None,
        "tokens_per_step": own.tokens_per_step if known else None,
        "speedup_over_plain": None if dummy else _ratio(own.tokens_per_s, plain.tokens_per_s),
        "speedup_range": None if dummy else _scaled(own.tokens_per_s_range, plain.tokens_per_s),
        "speedup_over_transformers": None if dummy or not peer else _ratio(own.tokens_per_s, peer.tokens_per_s),
        "categories": {} if dummy else _categories(own.categories, plain.categories),
        "spread": _spread(own),
        "noise": _noise(cell, plain, dummy),
        "note": cell.note,
    }


def _categories(own: dict[str, Row], plain: dict[str, Row]) -> dict[str, Row]:
    rate = "request_tokens_per_s"
    return {
        name: figures | {"speedup_over_plain": _ratio(figures[rate], plain.get(name, {}).get(rate))}
        for name, figures in own.items()
    }


def _ratio(over: float | None, under: float | None) -> float | None:
    return over / under if over and under else None


def _scaled(ends: Range | None, under: float | None) -> list[float] | None:
    return [end / under for end in ends] if ends and under else None
