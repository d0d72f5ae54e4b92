"""A report as a picture."""

from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError

FORMATS = (".png", ".svg", ".pdf")
_PANELS = {"speedup_over_plain": "tokens/s over plain decoding's", "floor_ratio": "step time over the floor"}


def check_plottable(path: str) -> None:
    if Path(path).suffix.lower() not in FORMATS:
        raise SpecdecError(f"A plot's file name ends in one of {', '.join(FORMATS)}; {path} does not.")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise SpecdecError("A plot needs matplotlib, which is in the `bench` extra: pip install matplotlib") from error


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    cells = report["cells"]
    panels = [key for key in _PANELS if any(cell[key] for cell in cells)] or ["floor_ratio"]
    labels, sizes = (list(dict.fromkeys(cell[key] for cell in cells)) for key in ("label", "concurrency"))
    figure = Figure(figsize=(3 + 4 * len(panels), 1.6 + 0.3 * len(cells)), layout="constrained")
    thickness = 0.8 / len(sizes)
    for axes, key in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
        for at, size in enumerate(sizes):
            shown = [cell for cell in cells if cell["concurrency"] == size and cell[key]]
            places = [labels.index(cell["label"]) - 0.4 + (at + 0.5) * thickness for cell in shown]
            bars = axes.barh(places, [cell[key] for cell in shown], thickness, label=f"{size} at once", color=f"C{at}")
            axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize="small")
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        axes.set(xlabel=_PANELS[key], ylim=(len(labels) - 0.5, -0.5), xmargin=0.15)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(sizes), frameon=False)
    weights = ", random weights" if report["dummy_weights"] else ""
    figure.suptitle(f"{report['model']} on {report['backend']}, {report['dtype']}{weights}", parse_math=False)
    figure.savefig(path, dpi=150)
