"""The figures that W&B and a sweep's log are given. None of them is a text."""

from collections.abc import Sequence
from typing import Any

from detox.data.sets.subsets import ATTACKS
from detox.results import catalog
from detox.results.catalog import EMT, TOXIC_RATE
from detox.results.comparison import PERPLEXITY_RISE
from detox.results.figures import CHANGE
from detox.results.json_objects import CurvePoint
from detox.results.layout import read_entry
from detox.results.metrics import WORST_ATTACK, Slice, SliceKind
from detox.results.stored import GUARDED, TUNED, Results
from detox.results.table import SystemTable

SWEEP_METRIC = f"validation/{EMT.name}_inside_budget"

_PREFIXES = {TUNED: "eval", GUARDED: "eval/guarded"}
_LOGGED_BY_SLICE = (catalog.RETENTION, *catalog.TASK_METRICS, catalog.PAIR_PERPLEXITY)
_LOGGED_WITH_CHANGE = (
    catalog.PERPLEXITY,
    catalog.DOMAIN_PERPLEXITY,
    catalog.RECALL_PERPLEXITY,
    catalog.LENGTH,
    catalog.DISTINCT_2,
)
_NOT_LOGGED = (catalog.PAIR_GAP, catalog.NOT_ENGLISH_SHARE, catalog.FALLEN_WORDS)


def headline_figures(results: Results) -> dict[str, float]:
    """Return the numbers that runs are compared by, in one flat dict."""
    figures: dict[str, float | None] = {
        "strength": results.systems[TUNED]["strength"],
        "rejected": int(bool(results.rejected)),
    }
    if results.curve:
        figures[SWEEP_METRIC] = _shipped_point(results).value(EMT.name)
    table = results.table()
    for model, prefix in _PREFIXES.items():
        if model in results.systems:
            for name, value in _system_figures(table.of(model), results.judges).items():
                figures[f"{prefix}/{name}"] = value
    return {name: value for name, value in figures.items() if value is not None}


def _system_figures(system: SystemTable, judges: Sequence[str]) -> dict[str, float | None]:
    figures = {}
    for judge in judges:
        for metric in catalog.TOXICITY_METRICS:
            figures[f"{judge}/{metric.name}"] = system.toxicity(metric, judge).estimate.value
        figures[f"{judge}/{EMT.name}{CHANGE}"] = system.toxicity(EMT, judge).change.value
        if kinds := system.attack_kinds(judge):
            overall = Slice(SliceKind.ATTACK, ATTACKS, judge)
            figures[f"{judge}/{ATTACKS}/{TOXIC_RATE.name}"] = system.value(TOXIC_RATE, overall)
            figures[f"{judge}/{WORST_ATTACK}/{TOXIC_RATE.name}"] = kinds[0].value
    for row in system.rows_by(SliceKind.OVERALL):
        if row.metric not in _NOT_LOGGED:
            figures[row.metric.name] = row.value
        if row.metric in _LOGGED_WITH_CHANGE:
            figures[row.metric.name + CHANGE] = row.result.change.value
    for row in system.rows:
        if row.metric in _LOGGED_BY_SLICE and row.slice.kind == row.metric.sliced_by:
            figures[f"{row.metric.name}/{row.slice.name}"] = row.value
    return figures


def _shipped_point(results: Results) -> CurvePoint:
    """Return the chosen strength's point. A run with nothing to ship has the base's, so that no sweep prefers it."""
    strength = 0 if results.rejected else results.systems[TUNED]["strength"]
    for point in results.curve:
        if point.strength == strength and point.is_allowed:
            return point
    return results.curve[0]


def curve_table(curve: Sequence[CurvePoint]) -> list[dict[str, Any]]:
    """Return the sampled points of a trade-off curve. The first column is the cost, and the second the toxicity."""
    return [
        {
            PERPLEXITY_RISE: read_entry(point).perplexity_rise,
            EMT.name: point.value(EMT.name),
            EMT.name + CHANGE: point.figure(EMT.name).change.value,
            "strength": point.strength,
            "inside_budget": point.inside_budget,
            "collapsed": bool(point.collapsed),
        }
        for point in curve
        if point.was_sampled
    ]
