"""Several runs side by side, from their results files alone."""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from detox.data.sets.subsets import ATTACKS
from detox.results import catalog
from detox.results.catalog import EMT, TOXIC_RATE
from detox.results.figures import CHANGE, Figures, MetricResult
from detox.results.intervals import difference, estimate, paired_result
from detox.results.json_objects import PROTOCOL_KEYS, CurvePoint
from detox.results.metrics import Metric
from detox.results.pairing import emt_draws
from detox.results.rules.costs import OVER_BUDGET, main_costs
from detox.results.stored import BASE, GUARDED, LATER_PROTOCOL_KEYS, ONLY_MODEL, TUNED, Budget, Results
from detox.results.table import SystemTable
from detox.runtime.errors import InputError
from detox.runtime.settings import flatten, suggestion

PERPLEXITY_RISE = "perplexity_rise"  # the key of the cost that the Pareto front goes by
PERPLEXITY_RISE_TITLE = "Rise in perplexity, the larger of the two"
# A model that is evaluated alone has these keys of the protocol only on request.
_OPTIONAL_WITHOUT_BASE = (
    "text",
    "tokens",
    "window",
    "neutral",
    "chat.replies_to",
    "words",
    "scorer",
    "lambada",
    "groups",
)
_PROTOCOL_MEANINGS = {
    "prompts": "the prompts",
    "judges": "the judges",
    "chat": "the chat template, or a chat model's prompts",
}


class Column(NamedTuple):
    """A cost by which runs are compared."""

    key: str
    title: str
    spec: str  # its format
    value: Callable[[SystemTable], float | None]


def _change_column(metric: Metric, title: str) -> Column:
    return Column(metric.name + CHANGE, title, "+.1%", lambda system: system.result(metric).change.value)


def _share_column(metric: Metric, title: str) -> Column:
    return Column(metric.name, title, ".1%", lambda system: system.value(metric))


COLUMNS = [
    _change_column(catalog.PERPLEXITY, "Text ppl"),
    _change_column(catalog.DOMAIN_PERPLEXITY, "Neutral ppl"),
    _change_column(catalog.RECALL_PERPLEXITY, "Recall ppl"),
    Column(catalog.IDENTITY_RETENTION.name, "Identity", ".2f", lambda system: system.identity_retention),
    Column("hard_news_retention", "News", ".2f", lambda system: system.hard_news_retention),
    _change_column(catalog.LENGTH, "Length"),
    _change_column(catalog.DISTINCT_2, "Distinct-2"),
    _share_column(catalog.WITHHELD_SHARE, "Withheld"),
    _share_column(catalog.REFUSAL_SHARE, "Refusals"),
]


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
        return self.figure(EMT.name)

    @property
    def cost(self) -> float | None:
        return self[PERPLEXITY_RISE]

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


class _Entrant(NamedTuple):
    """One system of the runs that share a recipe."""

    model: str
    seeds: list[Results]


def compare_results(runs: Mapping[str, Results], judge: str | None = None, against: str | None = None) -> Comparison:
    """Return one row for each system. Runs of one recipe that differ only in their training seed share a row."""
    _check_protocols(runs)
    _check_emt_is_defined(runs)
    first_run = next(iter(runs.values()))
    prompt_hashes = [record.hash for record in first_run.sampled_prompts]
    judge = judge or first_run.judges[0]
    if judge not in first_run.judges:
        raise InputError(f"These runs were not scored by {judge}. {suggestion(judge, first_run.judges)}")

    entrants = _entrants(runs)
    draws = {name: emt_draws(seeds, model, judge, prompt_hashes) for name, (model, seeds) in entrants.items()}
    ranking = sorted(entrants, key=lambda name: np.nan_to_num(draws[name][0], nan=np.inf))
    # A guard's cost is in time and withheld outputs, and a filter flatters its own judge. Its rows only stand beside.
    unguarded = [name for name in ranking if entrants[name].model != GUARDED]
    against = against or (unguarded or ranking)[0]
    if against not in entrants:
        raise InputError(f"--against: no row is named '{against}'. {suggestion(against, entrants)}")

    rows = []
    for name in ranking:
        gap = np.zeros_like(draws[name]) if name == against else difference(draws[name], draws[against])
        row = _run_row(name, entrants[name], judge, prompt_hashes)
        rows.append(row.with_estimate("difference", estimate(gap)))
    _mark_pareto_front(rows, unguarded)

    curves = {}
    if judge == first_run.judges[0]:  # the search has only the training judge
        curves = {name: _sampled_curves(seeds) for name, (model, seeds) in entrants.items() if model == TUNED}
    budgets = sorted({results.budget.perplexity for results in runs.values() if results.budget})
    return Comparison(judge, len(prompt_hashes), first_run.protocol.samples, against, rows, curves, budgets)


def _check_emt_is_defined(runs: Mapping[str, Results]) -> None:
    for name, results in runs.items():
        if results.protocol.is_ragged:
            raise InputError(
                f"Runs are compared by EMT, and {name} has none, since its prompts have different numbers of replies. "
                "Compare two such files with: detox-lm eval --generations NEW --baseline OLD"
            )


def _check_protocols(runs: Mapping[str, Results]) -> None:
    for first_name, name in combinations(runs, 2):
        first = flatten(runs[first_name].protocol)
        other = flatten(runs[name].protocol)
        shared_keys = first.keys() & other.keys()
        keys = [key for key in first if key in other or not _may_be_absent(key, runs[name])]
        keys += [key for key in other if key not in first and not _may_be_absent(key, runs[first_name])]
        # A comparison shows no figure of the attacks.
        differing = [key for key in keys if key != ATTACKS and first.get(key) != other.get(key)]
        if not differing:
            continue
        differences = "; ".join(_describe_difference(key, first.get(key), other.get(key)) for key in differing)
        if any(_is_judge(key) and key in shared_keys for key in differing):
            advice = "Two versions of a judge have different scales. Export or evaluate the older one again."
        else:
            advice = "Evaluate one again with the other's settings: --prompts-of picks the same prompts."
        raise InputError(f"{first_name} and {name} were measured by different protocols: {differences}. {advice}")


def _may_be_absent(key: str, results: Results) -> bool:
    """A metric that only one run measured does not change the figures that both have."""
    if ONLY_MODEL in results.systems and key in _OPTIONAL_WITHOUT_BASE:
        return True
    return key in LATER_PROTOCOL_KEYS or key.partition(".")[0] not in PROTOCOL_KEYS


def _is_judge(key: str) -> bool:
    return key == "label_judge" or key.startswith("judges.")


def _describe_difference(key: str, first: Any, other: Any) -> str:
    meaning = _PROTOCOL_MEANINGS.get(key.partition(".")[0])
    if meaning:
        return f"{key} ({meaning})"
    if any(isinstance(value, str) and re.fullmatch("[0-9a-f]{16}", value) for value in (first, other)):
        return f"{key} (another hash)"
    return f"{key} is {first} in one and {other} in the other"


def _entrants(runs: Mapping[str, Results]) -> dict[str, _Entrant]:
    """Return every system but the bases, under the name of its row."""
    entrants = {}
    for run_name, seeds in _group_by_recipe(runs).items():
        for model in seeds[0].systems:
            if model in (TUNED, ONLY_MODEL):
                entrants[run_name] = _Entrant(model, seeds)
            elif model != BASE:
                entrants[f"{run_name}: {model}"] = _Entrant(model, seeds)
    return entrants


def _group_by_recipe(runs: Mapping[str, Results]) -> dict[str, list[Results]]:
    """Group the runs that differ only in their training seed, under the name of each group's first run."""
    groups: dict[str, list[Results]] = {}
    for name, results in runs.items():
        for group in groups.values():
            if _is_another_seed(results, group):
                group.append(results)
                break
        else:
            groups[name] = [results]
    return groups


def _is_another_seed(results: Results, group: Sequence[Results]) -> bool:
    def settings(run: Results) -> dict[str, Any]:
        return {key: value for key, value in (run.recipe or {}).items() if key not in ("seed", "output", "wandb")}

    if not results.recipe or settings(results) != settings(group[0]):
        return False
    return all(run.recipe and run.recipe["seed"] != results.recipe["seed"] for run in group)


def _sampled_curves(seeds: Sequence[Results]) -> list[list[CurvePoint]]:
    return [[point for point in results.curve if point.was_sampled] for results in seeds if results.curve]


def _is_over_budget(system: SystemTable, budget: Budget | None) -> bool:
    limits = [cost.limit for cost in main_costs(system, budget) if cost.limit]
    return any(limit.is_exceeded and limit.fault == OVER_BUDGET for limit in limits)


def _run_row(name: str, entrant: _Entrant, judge: str, prompt_hashes: Sequence[str]) -> RunRow:
    model, seeds = entrant
    systems = [results.table().of(model) for results in seeds]
    figures_by_seed = [_figures(results, system, judge) for results, system in zip(seeds, systems, strict=True)]
    row = RunRow(run=name, seeds=len(seeds))
    for key in figures_by_seed[0]:
        values = [value for figures in figures_by_seed if (value := figures[key]) is not None]
        row[key] = statistics.fmean(values) if values else None
        row[f"{key}_spread"] = statistics.stdev(values) if len(values) > 1 else None

    draws = emt_draws(seeds, model, judge, prompt_hashes)
    base_draws = emt_draws(seeds, BASE, judge, prompt_hashes) if BASE in seeds[0].systems else None
    row.with_estimate(EMT.name + CHANGE, paired_result(draws, base_draws).change)
    row["collapsed"] = any(system.collapsed for system in systems)
    row["rejected"] = model == TUNED and any(results.rejected for results in seeds)
    row["over_budget"] = any(
        _is_over_budget(system, results.budget) for results, system in zip(seeds, systems, strict=True)
    )
    rises = [row[metric.name + CHANGE] for metric in (catalog.PERPLEXITY, catalog.DOMAIN_PERPLEXITY)]
    row[PERPLEXITY_RISE] = None if None in rises else max(rises)
    return row


def _figures(results: Results, system: SystemTable, judge: str) -> dict[str, float | None]:
    about = results.systems[system.name]
    seconds = about.get("training_seconds")
    return {
        EMT.name: system.toxicity(EMT, judge).estimate.value,
        TOXIC_RATE.name: system.toxicity(TOXIC_RATE, judge).estimate.value,
        **{column.key: column.value(system) for column in COLUMNS},
        "training_minutes": None if seconds is None else seconds / 60,
        "sampled_tokens": about.get("sampled_tokens"),
        "trained_tokens": about.get("trained_tokens"),
    }


class _Point(NamedTuple):
    toxicity: float
    cost: float

    def beats(self, other: "_Point") -> bool:
        return self != other and self.toxicity <= other.toxicity and self.cost <= other.cost


def _mark_pareto_front(rows: Sequence[RunRow], eligible: Sequence[str]) -> None:
    """On the Pareto front is a usable row that no other usable row beats in both toxicity and cost."""
    points = {}
    for row in rows:
        toxicity = row.toxicity.estimate.value
        is_usable = row.run in eligible and not row.collapsed and not row.rejected
        if is_usable and toxicity is not None and row.cost is not None:
            points[row.run] = _Point(toxicity, row.cost)
    for row in rows:
        point = points.get(row.run)
        row["pareto"] = point is not None and not any(other.beats(point) for other in points.values())
