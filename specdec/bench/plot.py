"""A report as a picture."""

import io
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError

FORMATS = (".png", ".svg", ".pdf")
# A cell's key, its axis's title, and the key of its range.
_PANELS = {
    "speedup_over_plain": ("tokens/s over plain decoding's", "speedup_range"),
    "floor_ratio": ("step time over the floor", "floor_ratio_range"),
}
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
    heading = f"{report['model']} on {report['backend']}, {report['dtype']}"
    heading += ", random weights" * report["dummy_weights"] + "\nThese timings are noisy" * bool(report["noise"])
    figure.suptitle(heading, parse_math=False)
    figure.savefig(file := io.BytesIO(), format=suffix[1:], dpi=150)
    return file.getvalue()
