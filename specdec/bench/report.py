"""Comparing a sweep's cells with the floor and with each other. The report is plain data, ready for JSON."""

import statistics
from importlib import metadata
from typing import Any

from specdec.bench.sweep import PEER, PLAIN, Cell, Results, Sweep, label

# A drafter that gains less than this is within the noise, and not worth its memory.
WORTHWHILE = 1.03

Row = dict[str, Any]


def report(sweep: Sweep, results: Results) -> dict[str, Any]:
    dummy, items = sweep.preflight.source.dummy, sweep.workload.items
    rows = [_row(cell, results, dummy) for cell in results.cells]
    return {
        "model": sweep.preflight.config.model,
        "backend": results.backend,
        "dtype": results.dtype,
        "dummy_weights": dummy,
        "versions": {name: metadata.version(name) for name in ("specdec-hal", "torch", "transformers")},
        "bandwidth_gb_per_s": results.bandwidth / 1e9,
        "prompts": len(items),
        "mean_prompt_tokens": statistics.mean(len(item.tokens) for item in items),
        "sampling": {name: value for name, value in vars(items[0].params).items() if name != "seed"},
        "repeats": sweep.repeats,
        "cells": rows,
        "recommendation": None if dummy else recommend(rows, sweep.options),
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
    """The contender with the best geometric mean of its speed-ups, or plain decoding if none is worthwhile."""
    gains: dict[str, list[float]] = {}
    ours = [row for row in rows if row["name"] != PEER and row["speedup_over_plain"]]
    for row in ours:
        gains.setdefault(row["label"], []).append(row["speedup_over_plain"])
    if PLAIN not in gains:
        return None
    means = {name: statistics.geometric_mean(own) for name, own in gains.items() if len(own) == len(gains[PLAIN])}
    best = max(means, key=lambda name: means[name] / (1 if name == PLAIN else WORTHWHILE))
    chosen = [row for row in ours if row["label"] == best]
    drafter = chosen[0]["speculative_config"]
    return {
        "label": best,
        "speedup_over_plain": means[best],
        "loses_at_concurrency": [row["concurrency"] for row in chosen if row["speedup_over_plain"] < 1],
        "config": options | ({"speculative_config": drafter} if drafter else {}),
    }


def _row(cell: Cell, results: Results, dummy: bool) -> Row:
    own, others = cell.figures, {c.name: c.figures for c in results.cells if c.concurrency == cell.concurrency}
    plain, peer = others[PLAIN], others.get(PEER)
    floor_ms, cost = _ratio(own.step_bytes, results.bandwidth / 1000), _ratio(own.step_ms, plain.step_ms)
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
        "step_cost_over_plain": cost,
        "break_even_acceptance": break_even(cost, cell.k) if cost and isinstance(cell.k, int) and cell.k else None,
        "steps_per_depth": list(cell.steps_per_depth),
        "tokens_per_s": own.tokens_per_s if known else None,
        "tokens_per_step": own.tokens_per_step if known else None,
        "speedup_over_plain": None if dummy else _ratio(own.tokens_per_s, plain.tokens_per_s),
        "speedup_over_transformers": None if dummy or not peer else _ratio(own.tokens_per_s, peer.tokens_per_s),
        "categories": {} if dummy else _categories(own.categories, plain.categories),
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
