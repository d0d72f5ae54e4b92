"""A benchmark's report, for people."""

from typing import Any

import yaml

from specdec.cli import terminal

_COLUMNS = {
    "concurrency": ("at\nonce", "{}"),
    "tokens_per_s": ("tokens\n/s", "{:.1f}"),
    "spread": ("spread", "{:.0%}"),
    "ttft_ms": ("first\nms", "{:.1f}"),
    "step_ms": ("step\nms", "{:.2f}"),
    "tokens_per_step": ("tokens\n/step", "{:.2f}"),
    "floor_ratio": ("x\nfloor", "{:.2f}"),
    "speedup_over_plain": ("x\nplain", "{:.2f}"),
    "speedup_over_transformers": ("x\nHF", "{:.2f}"),
    "break_even_acceptance": ("breaks\neven", "{:.0%}"),
}
_CATEGORY_COLUMNS = {
    "concurrency": _COLUMNS["concurrency"],
    "request_tokens_per_s": ("tokens/s\na request", "{:.1f}"),
    "tokens_per_step": _COLUMNS["tokens_per_step"],
    "speedup_over_plain": _COLUMNS["speedup_over_plain"],
}
_LATENCY_COLUMNS = {
    "median_ttft_ms": ("first ms\nmedian", "{:.1f}"),
    "p99_ttft_ms": ("\np99", "{:.1f}"),
    "median_tpot_ms": ("token ms\nmedian", "{:.2f}"),
    "p99_tpot_ms": ("\np99", "{:.2f}"),
    "tokens_per_step": _COLUMNS["tokens_per_step"],
}
_RATE_COLUMN = {"request_rate": ("sent\n/s", "{:g}")}
_TRAFFIC_COLUMNS = {
    **_RATE_COLUMN,
    "achieved_rate": ("done\n/s", "{:.2f}"),
    "tokens_per_s": _COLUMNS["tokens_per_s"],
    **_LATENCY_COLUMNS,
}
_TRAFFIC_CATEGORY_COLUMNS = {
    **_RATE_COLUMN,
    "requests": ("requests", "{}"),
    **{key: column for key, column in _LATENCY_COLUMNS.items() if not key.startswith("p99")},  # too few for a tail
}


def print_report(report: dict[str, Any]) -> None:
    cells = sorted(report["cells"], key=lambda cell: cell["concurrency"])
    terminal.result(
        f"{report['model']} on {report['backend']}, {report['dtype']}, "
        f"reading {report['bandwidth_gb_per_s']:.1f} GB/s\n"
        f"{_workload(report)} Median of {report['repeats']}.\n"
    )
    _table([_with_never(cell) for cell in cells], ["label"], _COLUMNS)
    for cell in cells:
        if cell["note"]:
            terminal.result(f"{cell['label']}, {cell['concurrency']} at once: {cell['note']}.")
    _category_table(cells, _CATEGORY_COLUMNS)
    terminal.result("\n" + _advice(report))


def print_traffic_report(report: dict[str, Any]) -> None:
    cells = sorted(report["cells"], key=lambda cell: float(cell["request_rate"]))
    terminal.result(
        f"{report['model']} on {report['backend']}, {report['dtype']}, prefix caching off\n"
        f"{_workload(report)} Each row is of {cells[0]['requests']} request(s).\n"
    )
    _table(cells, ["label"], _TRAFFIC_COLUMNS)
    for note in dict.fromkeys(note for cell in cells for note in cell["notes"]):
        rows = [f"{cell['label']} at {float(cell['request_rate']):g}/s" for cell in cells if note in cell["notes"]]
        terminal.result(f"{'Every row' if len(rows) == len(cells) else ', '.join(rows)}: {note}.")
    _category_table(cells, _TRAFFIC_CATEGORY_COLUMNS)
    if report["dummy_weights"] and any(cell["k"] for cell in cells):
        terminal.result("\nRandom weights give no true acceptance, so a drafter's rows do not show what it would gain.")


def _workload(report: dict[str, Any]) -> str:
    return (
        f"Prompts: {report['prompts']}, of {report['mean_prompt_tokens']:.0f} tokens on average. "
        f"Output: up to {report['sampling']['max_tokens']} tokens at temperature {report['sampling']['temperature']:g}."
    )


def _category_table(cells: list[dict[str, Any]], columns: dict[str, tuple[str, str]]) -> None:
    parts = [cell | own | {"category": name} for cell in cells for name, own in cell["categories"].items()]
    if parts:
        terminal.result("")
        _table(sorted(parts, key=lambda part: part["category"]), ["category", "label"], columns)


def _with_never(cell: dict[str, Any]) -> dict[str, Any]:
    never = cell["k"] not in (0, "auto") and cell["step_cost_over_plain"] and cell["break_even_acceptance"] is None
    return cell | {"break_even_acceptance": "never"} if never else cell


def _table(rows: list[dict[str, Any]], names: list[str], columns: dict[str, tuple[str, str]]) -> None:
    shown = {key: column for key, column in columns.items() if any(row[key] is not None for row in rows)}
    entries = [[*(row[key] for key in names), *(_entry(row[key], shown[key][1]) for key in shown)] for row in rows]
    terminal.table([*[""] * len(names), *(heading for heading, _ in shown.values())], entries, len(names))


def _entry(value: float | str | None, form: str) -> str:
    return "-" if value is None else value if isinstance(value, str) else form.format(value)


def _advice(report: dict[str, Any]) -> str:
    if report["noise"]:
        signs = "".join(f"  {sign}.\n" for sign in report["noise"])
        return (
            f"These timings are noisy, so there is no recommendation:\n{signs}"
            "Run again when the machine is idle, or with more --repeats."
        )
    if report["dummy_weights"]:
        return "Random weights give true step times but no acceptance, so there is no speed-up and no recommendation."
    if (best := report["recommendation"]) is None:
        return "Nothing was decoded, so there is no recommendation."
    if "speculative_config" in best["config"]:
        verdict = f"{best['label']}, at {best['speedup_over_plain']:.2f}x plain decoding on these prompts"
    else:
        tried = any(cell["k"] for cell in report["cells"])
        verdict = f"plain decoding, as no drafter {'is clearly faster' if tried else 'was given (try --drafter ngram)'}"
    losses = ", ".join(map(str, best["loses_at_concurrency"]))
    caveat = f" It loses at a concurrency of {losses}." if losses else ""
    caveat += " One pass cannot show noise, so check it with more --repeats." * (report["repeats"] == 1)
    return (
        f"Recommended: {verdict}.{caveat} For --config:\n\n{yaml.safe_dump(best['config'], sort_keys=False).rstrip()}"
    )
