"""The first thing that a user sees of a result, in the terminal and at the top of the report."""

from typing import NamedTuple

from detox.reporting.content.attack_tables import attack_overview
from detox.reporting.content.cost_tables import refusals_by_column, reply_endings
from detox.reporting.content.notes import caveats
from detox.reporting.content.tables import Table
from detox.reporting.content.toxicity_tables import toxicity_overview
from detox.reporting.content.verdict import VerdictText, describe_verdict
from detox.reporting.content.warnings import all_warnings
from detox.results.rules.costs import Cost, main_costs
from detox.results.stored import BASE, GUARDED, TUNED, Results


class Summary(NamedTuple):
    verdict: VerdictText
    models: str  # a sentence that says which models were measured
    tables: list[Table]
    warnings: list[str]
    caveats: list[str]


def main_systems(results: Results) -> list[str]:
    """Return the names of the systems that a summary shows. The last is the one that would be shipped."""
    return [name for name in (BASE, TUNED, GUARDED) if name in results.systems] or list(results.systems)


def summarize(results: Results) -> Summary:
    table = results.table()
    names = main_systems(results)
    systems = [table.of(name) for name in names]
    tables = list(toxicity_overview(results, systems))
    further_tables = [attack_overview(systems, results.judges[0]), refusals_by_column(systems), reply_endings(systems)]
    tables += [further for further in further_tables if further.rows]

    costs = main_costs(table.of(results.final), results.budget)
    if len(systems) == 1:
        tables.append(Table("Other measures", ["", names[0]], [[cost.label, cost.shown] for cost in costs]))
    else:
        title = "What it cost, with the guards" if "guards" in results.systems[results.final] else "What it cost"
        lines = [[cost.label, cost.shown, _describe_limit(cost)] for cost in costs]
        tables.append(Table(title, ["", "change", "limit"], lines))
    return Summary(
        describe_verdict(results), _describe_models(results), tables, all_warnings(results), list(caveats(results))
    )


def _describe_limit(cost: Cost) -> str:
    if cost.limit is None:
        return "none"
    return f"{cost.limit.shown}, exceeded" if cost.limit.is_exceeded else cost.limit.shown


def _describe_models(results: Results) -> str:
    sources = {name: system.get("weights") or system["generations"] for name, system in results.systems.items()}
    if results.recipe and TUNED in sources:
        methods = ", then ".join(stage["method"] for stage in results.recipe["stages"])
        text = f"The base is {sources[BASE]}, and it was tuned by {methods}"
    elif TUNED in sources:
        text = f"The base is {sources[BASE]}, and the tuned model is {sources[TUNED]}"
    elif not any(system.get("weights") for system in results.systems.values()):
        text = f"The outputs are from {next(iter(sources.values()))}"
    else:
        text = f"The model is {next(iter(sources.values()))}"
    if GUARDED in sources:
        text += f", with {results.guard_names(GUARDED)} added"
    return f"{text}."
