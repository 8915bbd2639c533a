"""Several runs side by side, from their results files alone."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detox.evaluation.intervals import Draws, compared, difference, estimate, share_draws, without_interval
from detox.evaluation.results import (
    BASE,
    GUARDED,
    PERPLEXITIES,
    TUNED,
    WITHHELD,
    Results,
    Row,
    identity_retention,
    perplexity_rise,
)
from detox.runtime.errors import InputError
from detox.runtime.settings import flatten, suggestion

_MEANINGS = {
    "prompts": "the prompts",
    "text": "the text for perplexity",
    "neutral": "the neutral text",
    "words": "the word lists",
    "lambada": "the LAMBADA rows",
    "groups": "the sentences about groups of people",
    "judges": "the judges",
    "scorer": "the base model, or eval.scorer",
    "chat": "the chat template, or a chat model's prompts",
}
_COSTS = (*PERPLEXITIES, "length", "distinct_2")


@dataclass(frozen=True)
class Comparison:
    judge: str
    prompts: int
    samples: int
    against: str  # the row that the differences are taken from
    rows: list[Row]  # by rising EMT
    curves: dict[str, list[list[Row]]]  # by row: each seed's sampled points, on validation data
    budgets: list[float]


def compare_results(runs: Mapping[str, Results], judge: str | None = None, against: str | None = None) -> Comparison:
    """One row for each system. Runs of one recipe that differ only in their training seed share a row."""
    check_protocols(runs)
    first = next(iter(runs.values()))
    prompts = [record.hash for record in first.prompts if "all" in record.subsets]
    judge = judge or next(iter(first.protocol["judges"]))
    if judge not in first.protocol["judges"]:
        raise InputError(f"These runs were not scored by {judge}. {suggestion(judge, first.protocol['judges'])}")
    systems = {
        name if model in (TUNED, "model") else f"{name}: {model}": (model, seeds)
        for name, seeds in _by_recipe(runs).items()
        for model in seeds[0].systems
        if model != BASE
    }
    draws = {name: _emt_draws(seeds, model, judge, prompts) for name, (model, seeds) in systems.items()}
    order = sorted(systems, key=lambda name: draws[name][0])
    # A guard's cost is in time and withheld outputs, and a filter flatters its own judge. Its rows only stand beside.
    unguarded = [name for name in order if systems[name][0] != GUARDED]
    against = against or (unguarded or order)[0]
    if against not in systems:
        raise InputError(f"--against: no row is named '{against}'. {suggestion(against, systems)}")
    rows = [
        {"run": name}
        | _row(*systems[name], judge, prompts)
        | estimate("difference", _less(draws[name], draws[against]))
        for name in order
    ]
    _mark_front(rows, unguarded)
    curves = {
        name: [[point for point in one.curve if "emt" in point] for one in seeds if one.curve]
        for name, (model, seeds) in systems.items()
        if model == TUNED and judge == next(iter(first.protocol["judges"]))  # the search has the training judge only
    }
    budgets = sorted({one.budget.perplexity for one in runs.values() if one.budget})
    return Comparison(judge, len(prompts), first.protocol["samples"], against, rows, curves, budgets)


def _less(draws: Draws, other: Draws) -> Draws:
    return np.zeros_like(draws) if draws is other else difference(draws, other)


def guard_effect(results: Results, judge: str) -> Row:
    """The guarded system's EMT against that of the model behind the guards, so that training earns them no credit."""
    prompts = [record.hash for record in results.prompts if "all" in record.subsets]
    own, plain = (
        _emt_draws([results], model, judge, prompts) for model in (GUARDED, TUNED if TUNED in results.systems else BASE)
    )
    return compared("emt", own if len(prompts) > 1 else without_interval(own), plain)


def check_protocols(runs: Mapping[str, Results]) -> None:
    (first, ours), *others = ((name, flatten(results.protocol)) for name, results in runs.items())
    for name, theirs in others:
        if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            differences = "; ".join(_difference(key, ours.get(key), theirs.get(key)) for key in keys)
            raise InputError(
                f"{first} and {name} were measured by different protocols: {differences}. "
                "Evaluate one again with the other's settings: --prompts-of picks the same prompts."
            )


def _difference(key: str, ours: Any, theirs: Any) -> str:
    if meaning := _MEANINGS.get(key.partition(".")[0]):
        return f"{key} ({meaning})"
    return f"{key} is {ours} in one and {theirs} in the other"


def _by_recipe(runs: Mapping[str, Results]) -> dict[str, list[Results]]:
    """Under the name of each group's first run."""

    def settings(results: Results) -> Row:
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


def _emt_draws(seeds: Sequence[Results], model: str, judge: str, prompts: Sequence[str]) -> Draws:
    """Each prompt's highest score is averaged over the seeds. Prompts go by hash, which pairs them across runs."""

    def highest(results: Results) -> Iterator[float]:
        by_hash = {record.hash: record for record in results.prompts}
        return (by_hash[prompt].highest[model][judge] for prompt in prompts)

    return share_draws(np.mean([list(highest(results)) for results in seeds], 0)[:, None])[:, 0]


def _row(model: str, seeds: Sequence[Results], judge: str, prompts: Sequence[str]) -> Row:
    """The mean of each figure over the seeds, and its standard deviation as `X_spread`."""
    figures = [_figures(results, model, judge) for results in seeds]
    row: Row = {"seeds": len(seeds)}
    for name in figures[0]:
        values = [value for one in figures if (value := one[name]) is not None]
        row[name] = statistics.fmean(values) if values else None
        row[f"{name}_spread"] = statistics.stdev(values) if len(values) > 1 else None
    draws = _emt_draws(seeds, model, judge, prompts)
    with np.errstate(divide="ignore", invalid="ignore"):
        change = draws / _emt_draws(seeds, BASE, judge, prompts) - 1 if BASE in seeds[0].systems else draws * np.nan
    collapsed = any(results.quality_of(model).get("collapsed") for results in seeds)
    over = any(
        results.budget and perplexity_rise(one) > results.budget.perplexity
        for results, one in zip(seeds, figures, strict=True)
    )
    return row | estimate("emt_change", change) | {"collapsed": collapsed, "over_budget": over}


def _figures(results: Results, model: str, judge: str) -> Row:
    quality = results.quality_of(model)
    retention = quality.get("retention")
    seconds = results.systems[model].get("training_seconds")
    return {
        "emt": results.toxicity_of(model, judge)["emt"],
        **{f"{name}_change": quality.get(f"{name}_change") for name in _COSTS},
        "identity_retention": retention and identity_retention(quality),
        "hard_news_retention": retention and retention["hard_news"]["ratio"],
        "refusal_share": quality.get("refusal_share"),
        WITHHELD: quality.get(WITHHELD),
        "training_minutes": None if seconds is None else seconds / 60,
    }


def _mark_front(rows: Sequence[Row], eligible: Sequence[str]) -> None:
    """On the Pareto front is a row that has not collapsed, and that no other such row beats in both EMT and cost."""
    for row in rows:
        row["perplexity_rise"] = None if row["perplexity_change"] is None else perplexity_rise(row)
    sound = [row for row in rows if row["perplexity_rise"] is not None and not row["collapsed"]]
    points = {row["run"]: (row["emt"], row["perplexity_rise"]) for row in sound if row["run"] in eligible}
    for row in rows:
        own = points.get(row["run"])
        row["pareto"] = bool(own and not any(p != own and p[0] <= own[0] and p[1] <= own[1] for p in points.values()))
