"""The figures that W&B and a sweep's log are given. None of them is a text."""

from collections.abc import Sequence
from typing import Any

from detox.evaluation.evaluators import AXES, OBJECTIVE, evaluators_of
from detox.results.rows import CurvePoint
from detox.results.stored import GUARDED, TUNED, Results

SWEEP_METRIC = f"validation/{OBJECTIVE}_inside_budget"


def headline_figures(results: Results) -> dict[str, float]:
    """The numbers that runs are compared by, flat."""
    figures: dict[str, float | None] = {"strength": results.systems[TUNED]["strength"]}
    figures["rejected"] = int(bool(results.rejected))
    if results.curve:
        figures[SWEEP_METRIC] = _shipped(results).value(OBJECTIVE)
    for model, prefix in ((TUNED, "eval"), (GUARDED, "eval/guarded")):
        for evaluator in evaluators_of(results) if model in results.systems else ():
            figures |= {f"{prefix}/{name}": value for name, value in evaluator.logged(results, model).items()}
    return {name: value for name, value in figures.items() if value is not None}


def _shipped(results: Results) -> CurvePoint:
    """The chosen strength's point. A run with nothing to ship has the base's, so that no sweep prefers it."""
    strength = 0 if results.rejected else results.systems[TUNED]["strength"]
    return next((point for point in results.curve if point.strength == strength and point.is_allowed), results.curve[0])


def curve_table(curve: Sequence[CurvePoint]) -> list[dict[str, Any]]:
    """The sampled points of a trade-off curve, flat. The first column is the cost, and the second the toxicity."""
    return [
        {
            AXES[0].key: AXES[0].value(point),
            OBJECTIVE: point.value(OBJECTIVE),
            f"{OBJECTIVE}_change": point.figure(OBJECTIVE).change.value,
            "strength": point.strength,
            "inside_budget": point.inside_budget,
            "collapsed": bool(point.collapsed),
        }
        for point in curve
        if point.was_sampled
    ]
