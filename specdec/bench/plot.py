"""A report as a picture."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.bench.traffic import ENOUGH_FOR_P99
from specdec.errors import SpecdecError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")
# A cell's key, its axis's title, and the key of its range.
_PANELS = {
    "speedup_over_plain": ("tokens/s over plain decoding's", "speedup_range"),
    "floor_ratio": ("step time over the floor", "floor_ratio_range"),
}
_LATENCIES = {"ttft": "time to first token, ms", "tpot": "time a token, ms"}
_WHISKER: dict[str, Any] = {"color": "black", "linewidth": 1, "marker": "|"}
_NOISY: dict[str, Any] = {"hatch": "///", "edgecolor": "white", "alpha": 0.6}


def check_plottable(path: str) -> None:
    if Path(path).suffix.lower() not in FORMATS:
        raise SpecdecError(f"A plot's file name ends in one of {', '.join(FORMATS)}; {path} does not.")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise SpecdecError("A plot needs matplotlib, which is in the `bench` extra: pip install matplotlib") from error


def picture(report: dict[str, Any], suffix: str) -> bytes:
    """The contents of a file whose name ends in `suffix`."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    cells = report["cells"]
    panels = [key for key in _PANELS if any(cell[key] for cell in cells)] or ["floor_ratio"]
    labels, sizes = (list(dict.fromkeys(cell[key] for cell in cells)) for key in ("label", "concurrency"))
    figure = Figure(figsize=(3 + 4 * len(panels), 1.9 + 0.3 * len(cells)), layout="constrained")
    thickness = 0.8 / len(sizes)
    for axes, key in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
        title, range_key = _PANELS[key]
        for cell in cells:
            if value := cell[key]:
                at = sizes.index(cell["concurrency"])
                place = labels.index(cell["label"]) - 0.4 + (at + 0.5) * thickness
                axes.barh(place, value, thickness, color=f"C{at}", **_NOISY if cell["noise"] else {})
                if ends := cell[range_key]:
                    axes.plot(ends, [place, place], **_WHISKER)
                end = max(ends or [value]), place
                axes.annotate(f"{value:.2f}x", end, (4, 0), textcoords="offset points", va="center", size="small")
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        axes.set(xlabel=title, ylim=(len(labels) - 0.5, -0.5), xmargin=0.15)
    legend: list[Any] = [Patch(color=f"C{at}", label=f"{size} at once") for at, size in enumerate(sizes)]
    if report["repeats"] > 1:
        legend.append(Line2D([], [], label=f"spread of {report['repeats']} passes", **_WHISKER))
    if report["noise"]:
        legend.append(Patch(facecolor="grey", label="noisy", **_NOISY))
    figure.legend(handles=legend, loc="outside lower center", ncols=min(len(legend), 5), frameon=False, numpoints=2)
    return _titled(figure, report, "\nThese timings are noisy" * bool(report["noise"]), suffix)


def traffic_picture(report: dict[str, Any], suffix: str) -> bytes:
    """Latency against the rate achieved, which also gives `inf` a place. Each point names the rate that was sent."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import LogFormatter

    cells = sorted(report["cells"], key=lambda cell: float(cell["request_rate"]))
    labels = list(dict.fromkeys(cell["label"] for cell in cells))
    panels = [key for key in _LATENCIES if any(cell[f"median_{key}_ms"] for cell in cells)]
    figure = Figure(figsize=(3 + 4 * len(panels), 4.5 + 0.08 * len(labels)), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for at, name in enumerate(labels):
            own = [cell for cell in cells if cell["label"] == name and cell[f"median_{key}_ms"]]
            rates = [cell["achieved_rate"] for cell in own]
            axes.plot(rates, [cell[f"median_{key}_ms"] for cell in own], "o-", color=f"C{at}")
            axes.plot(rates, [cell[f"p99_{key}_ms"] for cell in own], "^--", color=f"C{at}", alpha=0.6)
            for cell in own:
                point, sent = (cell["achieved_rate"], cell[f"median_{key}_ms"]), f"{float(cell['request_rate']):g}"
                axes.annotate(sent, point, (5, -10), textcoords="offset points", color=f"C{at}", size="small")
        axes.set(xlabel="requests/s achieved (at each point: sent)", ylabel=_LATENCIES[key], yscale="log")
        axes.margins(0.1)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    count = cells[0]["requests"]
    tail = f"99th percentile of {count}" if count >= ENOUGH_FOR_P99 else f"slowest of {count}"
    legend = [Line2D([], [], color=f"C{at}", label=name) for at, name in enumerate(labels)]
    legend.append(Line2D([], [], color="grey", marker="o", label="median"))
    legend.append(Line2D([], [], color="grey", marker="^", linestyle="--", label=tail))
    for text in figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False).get_texts():
        text.set_parse_math(False)
    return _titled(figure, report, "", suffix)


def _titled(figure: "Figure", report: dict[str, Any], warning: str, suffix: str) -> bytes:
    heading = f"{report['model']} on {report['backend']}, {report['dtype']}"
    figure.suptitle(heading + ", random weights" * report["dummy_weights"] + warning, parse_math=False)
    figure.savefig(file := io.BytesIO(), format=suffix[1:], dpi=150)
    return file.getvalue()
