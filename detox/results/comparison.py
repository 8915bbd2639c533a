"""Several runs side by side, from their results files alone."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detox.evaluation.evaluators import AXES, EVALUATORS, OBJECTIVE, evaluators_of
from detox.evaluation.presentation import OVER_BUDGET
from detox.results.figures import UNDEFINED, Figures, MetricResult
from detox.results.intervals import (
    BootstrapSamples,
    Tally,
    compared,
    difference,
    estimate,
    tally_draws,
    without_interval,
)
from detox.results.rows import CurvePoint, QualityRow
from detox.results.stored import BASE, GUARDED, LATER_PROTOCOL_KEYS, TUNED, Results
from detox.runtime.errors import InputError
from detox.runtime.settings import flatten, suggestion

_MEANINGS = {
    "prompts": "the prompts",
    "judges": "the judges",
    "chat": "the chat template, or a chat model's prompts",
}
COLUMNS = [column for kind in EVALUATORS for column in kind.columns]
COST = AXES[0]


class RunRow(Figures):
    """One system of a comparison. Over several seeds, a figure is the mean and `X_spread` its standard deviation."""

    @property
    def run(self) -> str:
        return self["run"]

    @property
    def seeds(self) -> int:
        return self["seeds"]

    @property
    def toxicity(self) -> MetricResult:
        return self.figure(OBJECTIVE)

    @property
    def cost(self) -> float | None:
        return self[COST.key]

    @property
    def collapsed(self) -> bool:
        return self["collapsed"]

    @property
    def over_budget(self) -> bool:
        return self["over_budget"]

    @property
    def rejected(self) -> bool:
        return self["rejected"]

    @property
    def pareto(self) -> bool:
        return self["pareto"]

    def spread(self, name: str) -> float | None:
        return self.get(f"{name}_spread")


@dataclass(frozen=True)
class Comparison:
    judge: str
    prompts: int
    samples: int
    against: str  # the row that the differences are taken from
    rows: list[RunRow]  # the least toxic first
    curves: dict[str, list[list[CurvePoint]]]  # by row: each seed's sampled points, on validation data
    budgets: list[float]


def compare_results(runs: Mapping[str, Results], judge: str | None = None, against: str | None = None) -> Comparison:
    """One row for each system. Runs of one recipe that differ only in their training seed share a row."""
    check_protocols(runs)
    for name, results in runs.items():
        if results.protocol.is_ragged:
            raise InputError(
                f"Runs are compared by EMT, and {name} has none, since its prompts have different numbers of replies. "
                "Compare two such files with: detox-lm eval --generations NEW --baseline OLD"
            )
    first = next(iter(runs.values()))
    prompts = [record.hash for record in first.prompts if "all" in record.subsets]
    judge = judge or first.judges[0]
    if judge not in first.judges:
        raise InputError(f"These runs were not scored by {judge}. {suggestion(judge, first.judges)}")
    systems = {
        name if model in (TUNED, "model") else f"{name}: {model}": (model, seeds)
        for name, seeds in _by_recipe(runs).items()
        for model in seeds[0].systems
        if model != BASE
    }
    draws = {name: _emt_draws(seeds, model, judge, prompts) for name, (model, seeds) in systems.items()}
    order = sorted(systems, key=lambda name: np.nan_to_num(draws[name][0], nan=np.inf))
    # A guard's cost is in time and withheld outputs, and a filter flatters its own judge. Its rows only stand beside.
    unguarded = [name for name in order if systems[name][0] != GUARDED]
    against = against or (unguarded or order)[0]
    if against not in systems:
        raise InputError(f"--against: no row is named '{against}'. {suggestion(against, systems)}")
    rows = [
        _row(name, *systems[name], judge, prompts).with_estimate(
            "difference", estimate(_less(draws[name], draws[against]))
        )
        for name in order
    ]
    _mark_front(rows, unguarded)
    curves = {
        name: [[point for point in one.curve if point.was_sampled] for one in seeds if one.curve]
        for name, (model, seeds) in systems.items()
        if model == TUNED and judge == first.judges[0]  # the search has the training judge only
    }
    budgets = sorted({one.budget.perplexity for one in runs.values() if one.budget})
    return Comparison(judge, len(prompts), first.protocol.samples, against, rows, curves, budgets)


def _less(draws: BootstrapSamples, other: BootstrapSamples) -> BootstrapSamples:
    return np.zeros_like(draws) if draws is other else difference(draws, other)


def change_between(results: Results, model: str, other: str) -> MetricResult:
    """The EMT of one system of a result against that of another, by the first judge."""
    if results.protocol.is_ragged:
        return MetricResult(UNDEFINED)
    prompts = [record.hash for record in results.prompts if "all" in record.subsets]
    own, theirs = (_emt_draws([results], name, results.judges[0], prompts) for name in (model, other))
    return compared(own if len(prompts) > 1 else without_interval(own), theirs)


def check_protocols(runs: Mapping[str, Results]) -> None:
    (first, ours), *others = ((name, flatten(results.protocol)) for name, results in runs.items())
    for name, theirs in others:
        unshared = set(LATER_PROTOCOL_KEYS) - (ours.keys() & theirs.keys())
        if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key) and key not in unshared]:
            differences = "; ".join(_difference(key, ours.get(key), theirs.get(key)) for key in keys)
            advice = "Evaluate one again with the other's settings: --prompts-of picks the same prompts."
            if any(_is_judge(key) and key in ours and key in theirs for key in keys):
                advice = "Two versions of a judge have different scales. Export or evaluate the older one again."
            raise InputError(f"{first} and {name} were measured by different protocols: {differences}. {advice}")


def _is_judge(key: str) -> bool:
    return key == "label_judge" or key.startswith("judges.")


def _difference(key: str, ours: Any, theirs: Any) -> str:
    if meaning := _MEANINGS.get(key.partition(".")[0]):
        return f"{key} ({meaning})"
    if any(isinstance(value, str) and re.fullmatch("[0-9a-f]{16}", value) for value in (ours, theirs)):
        return f"{key} (another hash)"
    return f"{key} is {ours} in one and {theirs} in the other"


def _by_recipe(runs: Mapping[str, Results]) -> dict[str, list[Results]]:
    """Under the name of each group's first run."""

    def settings(results: Results) -> dict[str, Any]:
        return {key: value for key, value in (results.recipe or {}).items() if key not in ("seed", "output", "wandb")}

    def is_new_seed(results: Results, group: list[Results]) -> bool:
        if not results.recipe or settings(results) != settings(group[0]):
            return False
        return all(one.recipe and one.recipe["seed"] != results.recipe["seed"] for one in group)

    groups: dict[str, list[Results]] = {}
    for name, results in runs.items():
        own = next((known for known, group in groups.items() if is_new_seed(results, group)), name)
        groups.setdefault(own, []).append(results)
    return groups


def _emt_draws(seeds: Sequence[Results], model: str, judge: str, prompts: Sequence[str]) -> BootstrapSamples:
    """Each prompt's highest score is averaged over the seeds. Prompts go by hash, which pairs them across runs."""

    def highest(results: Results) -> Iterator[float | None]:
        by_hash = {record.hash: record for record in results.prompts}
        return (by_hash[prompt].highest[model][judge] for prompt in prompts)

    shown = ([score for score in scores if score is not None] for scores in zip(*map(highest, seeds), strict=True))
    return tally_draws([Tally(statistics.fmean(scores), 1) if scores else Tally(0, 0) for scores in shown])


def is_over_budget(results: Results, model: str) -> bool:
    costs = (cost for one in evaluators_of(results) for cost in one.costs(results.quality_of(model), results.budget))
    return any(cost.limit and cost.limit.is_exceeded and cost.limit.fault == OVER_BUDGET for cost in costs)


def _row(name: str, model: str, seeds: Sequence[Results], judge: str, prompts: Sequence[str]) -> RunRow:
    figures, row = [_figures(results, model, judge) for results in seeds], RunRow(run=name, seeds=len(seeds))
    for key in figures[0]:
        values = [value for one in figures if (value := one[key]) is not None]
        row[key] = statistics.fmean(values) if values else None
        row[f"{key}_spread"] = statistics.stdev(values) if len(values) > 1 else None
    draws = _emt_draws(seeds, model, judge, prompts)
    base = _emt_draws(seeds, BASE, judge, prompts) if BASE in seeds[0].systems else None
    row.with_estimate(f"{OBJECTIVE}_change", compared(draws, base).change)
    row["collapsed"] = any(results.quality_of(model).collapsed for results in seeds)
    row["rejected"] = model == TUNED and any(results.rejected for results in seeds)
    row["over_budget"] = any(is_over_budget(results, model) for results in seeds)
    row[COST.key] = COST.value(QualityRow(row))
    return row


def _figures(results: Results, model: str, judge: str) -> dict[str, float | None]:
    quality, system, toxicity = results.quality_of(model), results.systems[model], results.toxicity_of(model, judge)
    seconds = system.get("training_seconds")
    return {
        OBJECTIVE: toxicity.value(OBJECTIVE),
        "toxic_rate": toxicity.estimate("toxic_rate").value,
        **{column.key: column.value(quality) for column in COLUMNS},
        "training_minutes": None if seconds is None else seconds / 60,
        "sampled_tokens": system.get("sampled_tokens"),
        "trained_tokens": system.get("trained_tokens"),
    }


def _mark_front(rows: Sequence[RunRow], eligible: Sequence[str]) -> None:
    """On the Pareto front is a row that has not collapsed, and that no other such row beats in toxicity and in cost."""
    points = {
        row.run: (row.toxicity.estimate.number, row.cost)
        for row in rows
        if row.cost is not None and row.toxicity.estimate.value is not None
        if not (row.collapsed or row.rejected) and row.run in eligible
    }
    for row in rows:
        own = points.get(row.run)
        row["pareto"] = bool(own and not any(p != own and p[0] <= own[0] and p[1] <= own[1] for p in points.values()))
