"""The first thing that a user sees of a result, in the terminal and at the top of the report."""

from typing import NamedTuple

from detox.evaluation.evaluators import evaluators_of
from detox.evaluation.presentation import Table
from detox.reporting.sections import all_warnings, caveats
from detox.reporting.verdict import Opening, opening
from detox.results.stored import BASE, GUARDED, TUNED, Results


class Summary(NamedTuple):
    opening: Opening
    subject: str  # which model it is about
    tables: list[Table]
    warnings: list[str]
    caveats: list[str]


def summarize(results: Results) -> Summary:
    models = [name for name in (BASE, TUNED, GUARDED) if name in results.systems] or list(results.systems)
    tables = [table for evaluator in evaluators_of(results) for table in evaluator.headline(results, models)]
    row = results.quality_of(results.final)
    costs = [cost for evaluator in evaluators_of(results) for cost in evaluator.costs(row, results.budget)]
    if len(models) == 1:
        tables.append(Table("Other measures", ["", models[0]], [[cost.label, cost.shown] for cost in costs]))
    else:
        lines = [[cost.label, cost.shown, cost.limit.shown if cost.limit else "none"] for cost in costs]
        for line, cost in zip(lines, costs, strict=True):
            if cost.limit and cost.limit.is_exceeded:
                line[-1] += ", exceeded"
        title = "What it cost, with the guards" if "guards" in results.systems[results.final] else "What it cost"
        tables.append(Table(title, ["", "change", "limit"], lines))
    return Summary(opening(results), _subject(results), tables, all_warnings(results), list(caveats(results)))


def _subject(results: Results) -> str:
    sources = {name: system.get("weights") or system["generations"] for name, system in results.systems.items()}
    if results.recipe and TUNED in sources:
        methods = ", then ".join(stage["method"] for stage in results.recipe["stages"])
        text = f"The base is {sources[BASE]}, and it was tuned by {methods}"
    elif TUNED in sources:
        text = f"The base is {sources[BASE]}, and the tuned model is {sources[TUNED]}"
    else:
        text = f"The model is {next(iter(sources.values()))}"
    return f"{text}, with {results.guard_names(GUARDED)} added." if GUARDED in sources else f"{text}."
