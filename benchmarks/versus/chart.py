"""Draws each engine's share of the limit, with a panel for each precision that all three have."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from benchmarks.versus.plan import LLAMA_CPP, MANYRAIL, OPENVINO, PEERS, PRECISIONS, WORKLOADS
from benchmarks.versus.results import Results

_COLOURS = {MANYRAIL: "#0b62c4", LLAMA_CPP: "#e39b2d", OPENVINO: "#9aa3ad"}
_BAR = 0.27


def draw(results: Results, path: Path) -> None:
    names = [name for name, precision in PRECISIONS.items() if precision.peers == PEERS]
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), sharey=True), names, strict=True):
        _draw_panel(axes, results, name)
    figure.supxlabel("Share of the machine's limit. Labels give tokens a second.", fontsize=10)
    patches = [Patch(color=colour, label=engine) for engine, colour in _COLOURS.items()]
    figure.legend(handles=patches, loc="outside upper center", ncols=3, frameon=False)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, results: Results, precision: str) -> None:
    for place, workload in enumerate(WORKLOADS):
        row = results.row(precision, workload.name)
        for offset, (engine, colour) in enumerate(_COLOURS.items(), -1):
            if row and engine in row.speeds:
                speed = row.speed(engine)
                bar = axes.barh(place + offset * _BAR, speed / results.limit(row), _BAR, fc=colour)
                axes.bar_label(bar, [f"{speed:,.{0 if speed >= 20 else 1}f}"], padding=3, size=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(WORKLOADS)), [workload.name for workload in WORKLOADS])
    right = max(1.08, axes.get_xlim()[1])
    axes.set(title=f"{precision} weights", xlim=(0, right), ylim=(len(WORKLOADS) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
