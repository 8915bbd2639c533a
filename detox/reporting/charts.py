"""The pictures of one result. They hold no text of the user's, and are small enough to read on a phone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from detox.evaluation.results import BASE, TUNED, Results, Row, identity_retention, perplexity_rise
from detox.judges.protocol import TOXIC
from detox.reporting.plots import COLOURS

BINS = np.linspace(0, 1, 21)
_BLUE, _RED, _GREEN, *_, _GREY = COLOURS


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


def _curve(axes: Any, results: Results, cost: Callable[[Row], float | None], colour: str, label: str) -> None:
    """The sampled strengths, with a ring on the chosen one and a cross on any that collapsed."""
    rows = [row for row in results.curve if row.get("emt_change") is not None and cost(row) is not None]
    axes.plot([cost(row) for row in rows], [row["emt_change"] for row in rows], ".-", color=colour, label=label)
    for row in rows:
        if row["collapsed"] or row["strength"] == results.systems[TUNED]["strength"]:
            name, marker = ("collapsed", "x") if row["collapsed"] else (f"chosen: strength {row['strength']:g}", "o")
            name = "" if name in axes.get_legend_handles_labels()[1] else name
            axes.plot(cost(row), row["emt_change"], marker, color="black", markersize=11, fillstyle="none", label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def against_perplexity(axes: Any, results: Results) -> None:
    _curve(axes, results, perplexity_rise, _BLUE, "strengths tried")
    own = results.toxicity_of(TUNED, next(iter(results.protocol["judges"])))
    if interval := own["emt_change_interval"]:
        rise = perplexity_rise(results.quality_of(TUNED))
        axes.plot(rise, own["emt_change"], "D", color=_RED, markersize=5, label="the export, evaluated")
        axes.vlines(rise, *interval, color=_RED)
    if results.budget:
        axes.axvline(results.budget.perplexity, color=_GREY, linestyle=":", label="budget")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    _finish(axes, "Rise in perplexity, the larger of the two", "Change in EMT")


def against_retention(axes: Any, results: Results) -> None:
    _curve(axes, results, identity_retention, _BLUE, "identity words, the lowest list")
    _curve(axes, results, lambda row: row["retention"]["hard_news"]["ratio"], _GREEN, "hard news")
    if results.budget and results.budget.retention:
        axes.axvline(results.budget.retention, color=_GREY, linestyle=":", label="limit for identity words")
    axes.invert_xaxis()
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    _finish(axes, "Retention", "Change in EMT")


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


def training(axes: Any, steps: Sequence[Row], name: str) -> None:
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
