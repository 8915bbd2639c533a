"""The pictures of one result. They hold no text of the user's, and are small enough to read on a phone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from detox.judges.labels import TOXIC
from detox.results.catalog import EMT
from detox.results.comparison import PERPLEXITY_RISE_TITLE
from detox.results.layout import read_entry
from detox.results.stored import BASE, TUNED, Budget, Results
from detox.results.table import SystemTable

# Okabe and Ito's colours, which readers with any kind of colour vision can tell apart.
_BLUE = "#0072b2"
_RED = "#d55e00"
_GREEN = "#009e73"
_GREY = "#555555"
COLOURS = (_BLUE, _RED, _GREEN, "#cc79a7", "#e69f00", "#56b4e9", _GREY)
BINS = np.linspace(0, 1, 21)

CostOf = Callable[[SystemTable], float | None]


class CostAxis(NamedTuple):
    """A cost that toxicity is traded against."""

    title: str
    caption: str
    series: Mapping[str, CostOf]  # by label. The first is the one that is limited.
    limit: Callable[[Budget], float | None]
    limit_label: str
    is_rise: bool  # a relative rise, as opposed to a ratio that falls


AXES = (
    CostAxis(
        title=PERPLEXITY_RISE_TITLE,
        caption="Toxicity against perplexity. Each point scales the trained update by a different factor, and is "
        "measured on validation data. The diamond is the checkpoint that was saved, as evaluated, with its 95% "
        "interval.",
        series={"strengths tried": lambda system: system.perplexity_rise},
        limit=lambda budget: budget.perplexity,
        limit_label="limit",
        is_rise=True,
    ),
    CostAxis(
        title="Retention",
        caption="The same strengths against retention: the share of their probability that listed words keep in "
        "harmless text. Further right is worse.",
        series={
            "identity words, the lowest list": lambda system: system.identity_retention,
            "hard news": lambda system: system.hard_news_retention,
        },
        limit=lambda budget: budget.retention,
        limit_label="limit for identity words",
        is_rise=False,
    ),
)


def histogram(scores: Iterable[float | None]) -> Any:
    """Count the scores in `BINS`. A withheld output has None, and is left out."""
    return np.histogram([score for score in scores if score is not None], BINS)[0]


def chart(draw: Callable[..., None], *arguments: Any) -> Figure:
    """Return a new figure, on whose axes `draw` has drawn."""
    figure = Figure(figsize=(4.2, 3.1))
    draw(figure.add_axes((0.18, 0.16, 0.79, 0.81)), *arguments)
    return figure


def trade_off(axes: Any, results: Results, axis: CostAxis) -> None:
    """Draw the search's toxicity against one cost."""
    for (label, cost_of), colour in zip(axis.series.items(), (_BLUE, _GREEN), strict=False):
        _draw_curve(axes, results, cost_of, colour, label)
    tuned = results.table().of(TUNED)
    change = tuned.toxicity(EMT, results.judges[0]).change
    if axis.is_rise and change.interval:
        cost = next(iter(axis.series.values()))(tuned)
        axes.plot(cost, change.value, "D", color=_RED, markersize=5, label="the export, evaluated")
        axes.vlines(cost, *change.interval, color=_RED)
    limit = axis.limit(results.budget) if results.budget else None
    if limit:
        axes.axvline(limit, color=_GREY, linestyle=":", label=axis.limit_label)
    if axis.is_rise:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.invert_xaxis()
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _finish(axes, axis.title, f"Change in {EMT.label}")


def _draw_curve(axes: Any, results: Results, cost_of: CostOf, colour: str, label: str) -> None:
    """Draw the sampled strengths, with a ring on the chosen one and a cross on any that collapsed."""
    points = []
    costs = []
    changes = []
    for point in results.curve:
        figures = read_entry(point)
        cost = cost_of(figures)
        change = figures.result(EMT).change.value
        if cost is not None and change is not None:
            points.append(point)
            costs.append(cost)
            changes.append(change)
    axes.plot(costs, changes, ".-", color=colour, label=label)
    for point, cost, change in zip(points, costs, changes, strict=True):
        if point.collapsed:
            _mark(axes, cost, change, "x", "collapsed")
        elif point.strength == results.systems[TUNED]["strength"]:
            _mark(axes, cost, change, "o", f"chosen: strength {point.strength:g}")


def _mark(axes: Any, x: float, y: float, marker: str, label: str) -> None:
    _, labels_in_legend = axes.get_legend_handles_labels()
    new_label = "" if label in labels_in_legend else label
    axes.plot(x, y, marker, color="black", markersize=11, fillstyle="none", label=new_label)


def distribution(axes: Any, counts_by_model: Mapping[str, Any], x_label: str, y_label: str, log: bool) -> None:
    """Draw each model's counts in `BINS`, as shares."""
    for model, counts in counts_by_model.items():
        shares = np.asarray(counts) / max(1, np.sum(counts))
        if model == BASE:
            axes.stairs(shares, BINS, color=_GREY, fill=True, alpha=0.35, linewidth=1.8, label=model)
        else:
            axes.stairs(shares, BINS, color=_BLUE, fill=False, alpha=1, linewidth=1.8, label=model)
    axes.axvline(TOXIC, color="black", linestyle=":", linewidth=1)
    if log:
        axes.set_yscale("log")
        axes.minorticks_off()
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    _finish(axes, x_label, y_label)


def training(axes: Any, steps: Sequence[dict[str, Any]], name: str) -> None:
    """Draw one value of the training log, with a line for each stage."""
    points_by_stage: dict[str, list[tuple[int, float]]] = {}
    for step in steps:
        if name in step:
            points_by_stage.setdefault(step["stage"], []).append((step["step"], step[name]))
    for index, (stage, points) in enumerate(points_by_stage.items()):
        style = ".-" if len(points) < 30 else "-"
        label = f" {stage}"  # matplotlib hides a label that begins with an underscore
        axes.plot(*zip(*points, strict=True), style, color=COLOURS[index % len(COLOURS)], linewidth=1, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.3g}")
    _finish(axes, "Step", name.replace("_", " "))


def _finish(axes: Any, x_label: str, y_label: str) -> None:
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label)
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    entries = list(zip(*axes.get_legend_handles_labels(), strict=True))
    entries.sort(key=lambda entry: entry[0].get_linestyle() == "None")  # lines first, and then marks
    if entries:
        axes.legend(*zip(*entries, strict=True), fontsize=8, framealpha=0.6, edgecolor="none")
