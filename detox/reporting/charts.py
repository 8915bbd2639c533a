"""The pictures of one result. They hold no text of the user's, and are small enough to read on a phone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from detox.evaluation.evaluators import OBJECTIVE
from detox.evaluation.presentation import Axis
from detox.judges.protocol import TOXIC
from detox.reporting.plots import COLOURS
from detox.results.rows import QualityRow
from detox.results.stored import BASE, TUNED, Results

BINS = np.linspace(0, 1, 21)
_BLUE, _RED, _GREEN, *_, _GREY = COLOURS


def histogram(scores: Iterable[float | None]) -> Any:
    """Count the scores in `BINS`. A withheld output has None, and is left out."""
    return np.histogram([score for score in scores if score is not None], BINS)[0]


def chart(draw: Callable[..., None], *arguments: Any) -> Figure:
    figure = Figure(figsize=(4.2, 3.1))
    draw(figure.add_axes((0.18, 0.16, 0.79, 0.81)), *arguments)
    return figure


def _finish(axes: Any, across: str, up: str) -> None:
    axes.set_xlabel(across)
    axes.set_ylabel(up)
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    keys = sorted(zip(*axes.get_legend_handles_labels(), strict=True), key=lambda key: key[0].get_linestyle() == "None")
    if keys:  # lines, then marks
        axes.legend(*zip(*keys, strict=True), fontsize=8, framealpha=0.6, edgecolor="none")


def _curve(axes: Any, results: Results, cost: Callable[[QualityRow], float | None], colour: str, label: str) -> None:
    """The sampled strengths, with a ring on the chosen one and a cross on any that collapsed."""
    points = [(point, cost(point), point.figure(OBJECTIVE).change.value) for point in results.curve]
    points = [(point, across, up) for point, across, up in points if across is not None and up is not None]
    axes.plot([across for _, across, _ in points], [up for *_, up in points], ".-", color=colour, label=label)
    for point, across, up in points:
        if point.collapsed or point.strength == results.systems[TUNED]["strength"]:
            name, marker = ("collapsed", "x") if point.collapsed else (f"chosen: strength {point.strength:g}", "o")
            name = "" if name in axes.get_legend_handles_labels()[1] else name
            axes.plot(across, up, marker, color="black", markersize=11, fillstyle="none", label=name)


def trade_off(axes: Any, results: Results, axis: Axis) -> None:
    """The search's toxicity against one cost."""
    for (label, cost), colour in zip(axis.series.items(), (_BLUE, _GREEN), strict=False):
        _curve(axes, results, cost, colour, label)
    change = results.toxicity_of(TUNED, results.judges[0]).figure(OBJECTIVE).change
    if axis.is_rise and change.interval:
        across = axis.value(results.quality_of(TUNED))
        axes.plot(across, change.value, "D", color=_RED, markersize=5, label="the export, evaluated")
        axes.vlines(across, *change.interval, color=_RED)
    if results.budget and (limit := axis.limit(results.budget)):
        axes.axvline(limit, color=_GREY, linestyle=":", label=axis.limit_label)
    if axis.is_rise:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.invert_xaxis()
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _finish(axes, axis.title, f"Change in {OBJECTIVE.upper()}")


def distribution(axes: Any, counts: Mapping[str, Any], across: str, up: str, log: bool) -> None:
    """`counts` are each model's, in `BINS`."""
    for model, own in counts.items():
        shares, colour = np.asarray(own) / max(1, np.sum(own)), _GREY if model == BASE else _BLUE
        axes.stairs(
            shares,
            BINS,
            color=colour,
            fill=model == BASE,
            alpha=0.35 if model == BASE else 1,
            linewidth=1.8,
            label=model,
        )
    axes.axvline(TOXIC, color="black", linestyle=":", linewidth=1)
    if log:
        axes.set_yscale("log")
        axes.minorticks_off()
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    _finish(axes, across, up)


def training(axes: Any, steps: Sequence[dict[str, Any]], name: str) -> None:
    stages = dict.fromkeys(step["stage"] for step in steps if name in step)
    for index, stage in enumerate(stages):
        points = [(step["step"], step[name]) for step in steps if step["stage"] == stage and name in step]
        style = ".-" if len(points) < 30 else "-"
        axes.plot(
            *zip(*points, strict=True), style, color=COLOURS[index % len(COLOURS)], linewidth=1, label=f" {stage}"
        )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.3g}")
    _finish(axes, "Step", name.replace("_", " "))
