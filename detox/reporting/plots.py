"""A comparison of runs, drawn."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from detox.evaluation.evaluators import OBJECTIVE
from detox.results.comparison import COST, Comparison
from detox.runtime.console import printable
from detox.runtime.files import atomic_write

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Okabe and Ito's
_MARKERS = "osD^vP"
_RING: dict[str, Any] = {"marker": "o", "markersize": 16, "markerfacecolor": "none", "color": "black", "linewidth": 0.8}


def draw_comparison(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    drawn = [(row, row.cost, row.toxicity.change) for row in comparison.rows if row.cost is not None]
    drawn = [(row, cost, change) for row, cost, change in drawn if change.value is not None]
    keys = []
    for (row, cost, change), colour, marker in zip(drawn, itertools.cycle(COLOURS), itertools.cycle(_MARKERS)):
        for curve in comparison.curves.get(row.run, []):
            points = [(COST.value(point), point.figure(OBJECTIVE).change.value) for point in curve]
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=4, alpha=0.5, linewidth=1.2)
        style: dict[str, Any] = {"color": colour, "marker": "x" if row.collapsed else marker, "markersize": 7}
        axes.plot(cost, change.number, **style, zorder=3)
        if change.interval:
            axes.vlines(cost, *change.interval, color=colour)
        label = textwrap.fill(printable(f"{row.run} (collapsed)" if row.collapsed else row.run), 36)
        keys.append((Line2D([], [], **style, linestyle=""), label))
    if front := sorted((cost, change.number) for row, cost, change in drawn if row.pareto):
        (line,) = axes.plot(*zip(*front, strict=True), drawstyle="steps-post", linestyle="--", **_RING)
        keys.append((line, "Pareto front"))
    if any(comparison.curves.values()):
        keys.append((Line2D([], [], marker=".", color="grey"), "other strengths, on validation data"))
    lines = [axes.axvline(budget, color="grey", linestyle=":") for budget in comparison.budgets]
    keys += [(line, "budget") for line in lines[:1]]
    if not drawn:
        axes.text(0.5, 0.5, "No run has a baseline to show a change from.", ha="center", transform=axes.transAxes)

    axes.axhline(0, color="black", linewidth=0.5)
    axes.set_xlabel(COST.title)
    axes.set_ylabel(textwrap.shorten(f"Change in {OBJECTIVE.upper()}, by {printable(comparison.judge)}", 70))
    axes.set_title(f"{comparison.prompts} prompts, with 95% intervals. Lower left is better.", loc="left", fontsize=10)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    if keys:
        figure.set_figheight(max(5, 0.3 * len(keys)))
        figure.legend(*zip(*keys, strict=True), loc="outside right upper", frameon=False, fontsize=9, labelspacing=0.9)
    return figure


def plot_comparison(comparison: Comparison, path: Path) -> None:
    with matplotlib.rc_context({"text.parse_math": False}), atomic_write(path) as scratch:  # a run's name may hold a $
        draw_comparison(comparison).savefig(scratch, format="png", dpi=130)
