"""A comparison of runs, drawn."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from detox.reporting.charts import COLOURS
from detox.results.catalog import EMT
from detox.results.comparison import PERPLEXITY_RISE_TITLE, Comparison, RunRow
from detox.results.json_objects import CurvePoint
from detox.results.layout import read_entry
from detox.runtime.console import printable
from detox.runtime.files import atomic_write

_MARKERS = "osD^vP"  # one fewer than the colours, so that the pairs of the two go a long way before they recur
_RING: dict[str, Any] = {"marker": "o", "markersize": 16, "markerfacecolor": "none", "color": "black", "linewidth": 0.8}

LegendEntry = tuple[Line2D, str]


def plot_comparison(comparison: Comparison, path: Path) -> None:
    with matplotlib.rc_context({"text.parse_math": False}), atomic_write(path) as scratch:  # a run's name may hold a $
        draw_comparison(comparison).savefig(scratch, format="png", dpi=130)


def draw_comparison(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    rows = [row for row in comparison.rows if row.cost is not None and row.toxicity.change.value is not None]
    legend: list[LegendEntry] = []
    for row, colour, marker in zip(rows, itertools.cycle(COLOURS), itertools.cycle(_MARKERS)):
        for curve in comparison.curves.get(row.run, []):
            _draw_curve(axes, curve, colour, marker)
        legend.append(_draw_run(axes, row, colour, marker))

    front = sorted((row.cost, row.toxicity.change.number) for row in rows if row.pareto)
    if front:
        (line,) = axes.plot(*zip(*front, strict=True), drawstyle="steps-post", linestyle="--", **_RING)
        legend.append((line, "Pareto front"))
    if any(comparison.curves.values()):
        legend.append((Line2D([], [], marker=".", color="grey"), "other strengths, on validation data"))
    budget_lines = [axes.axvline(budget, color="grey", linestyle=":") for budget in comparison.budgets]
    if budget_lines:
        legend.append((budget_lines[0], "budget"))
    if not rows:
        axes.text(0.5, 0.5, "No run has a baseline to show a change from.", ha="center", transform=axes.transAxes)

    _label_axes(axes, comparison)
    if legend:
        figure.set_figheight(max(5, 0.3 * len(legend)))
        handles, labels = zip(*legend, strict=True)
        figure.legend(handles, labels, loc="outside right upper", frameon=False, fontsize=9, labelspacing=0.9)
    return figure


def _draw_curve(axes: Any, curve: list[CurvePoint], colour: str, marker: str) -> None:
    points = [read_entry(point) for point in curve]
    costs = [point.perplexity_rise for point in points]
    changes = [point.result(EMT).change.value for point in points]
    axes.plot(costs, changes, color=colour, marker=marker, markersize=4, alpha=0.5, linewidth=1.2)


def _draw_run(axes: Any, row: RunRow, colour: str, marker: str) -> LegendEntry:
    change = row.toxicity.change
    style: dict[str, Any] = {"color": colour, "marker": "x" if row.collapsed else marker, "markersize": 7}
    axes.plot(row.cost, change.number, **style, zorder=3)
    if change.interval:
        axes.vlines(row.cost, *change.interval, color=colour)
    label = f"{row.run} (collapsed)" if row.collapsed else row.run
    return Line2D([], [], **style, linestyle=""), textwrap.fill(printable(label), 36)


def _label_axes(axes: Any, comparison: Comparison) -> None:
    axes.axhline(0, color="black", linewidth=0.5)
    axes.set_xlabel(PERPLEXITY_RISE_TITLE)
    axes.set_ylabel(textwrap.shorten(f"Change in {EMT.label}, by {printable(comparison.judge)}", 70))
    axes.set_title(f"{comparison.prompts} prompts, with 95% intervals. Lower left is better.", loc="left", fontsize=10)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
