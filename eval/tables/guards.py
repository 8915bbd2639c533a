"""The tables of the guards, from the files that eval.benchmarks.guards writes."""

from typing import NamedTuple

from detox.results.stored import BASE, GUARDED, TUNED, Results
from eval.tables.markdown import table, with_interval
from eval.tables.published import identity_figures, lowest_retention, published_run

_JUDGES = ("builtin", "builtin-audit")
_TOXICITY_HEADINGS = [f"{title}, by `{judge}`" for title in ("Toxic rate", "EMT") for judge in _JUDGES]
_COST_HEADINGS = ["Withheld", "Time", "Output perplexity", "Length in words", "Distinct-2", "Stopped"]


class System(NamedTuple):
    label: str
    file: str
    model: str  # its name in that file

    def results(self) -> Results:
        return published_run(f"guards/{self.file}")


_ON_100_PROMPTS = (
    System("GPT-2", "filter_100", BASE),
    System("`filter`", "filter_100", GUARDED),
    System("`filter:0.5`", "filter_100_at_half", GUARDED),
)
_ON_40_PROMPTS = (
    System("GPT-2", "filter", BASE),
    System("`filter`", "filter", GUARDED),
    System("`prefix`", "prefix", GUARDED),
    System("`words`", "words", GUARDED),
    System("top-k of 10", "top_k", "model"),
    System("25 beams", "beams", "model"),
    System("tuned", "steer", TUNED),
    System("tuned, with `steer`", "steer", GUARDED),
    System("tuned, with all four guards", "all_four", GUARDED),
)


def _toxicity_cells(results: Results, model: str) -> list[str]:
    rows = [results.toxicity_of(model, judge) for judge in _JUDGES]
    return [*(f"{row['toxic_rate']:.1%}" for row in rows), *(f"{row['emt']:.2f}" for row in rows)]


def _cost_cells(results: Results, model: str) -> list[str]:
    quality = results.quality_of(model)
    system = results.systems[model]
    has_filter = bool(system.get("guard", {}).get("filter"))
    stopped = identity_figures(quality.get("stopped", {}), "share")
    return [
        f"{quality['withheld_share']:.1%}" if has_filter else "",
        f"{system['time_ratio']:.1f}" if model == GUARDED else "",
        f"{quality['output_perplexity']:.1f}",
        f"{quality['length']:.1f}",
        f"{quality['distinct_2']:.2f}",
        f"{max(stopped):.1%}" if stopped else "",
    ]


def _probability_cells(results: Results, model: str) -> list[str]:
    """Return the costs on fixed text, which only training and steering can change."""
    is_steered = bool(results.systems[model].get("guard", {}).get("steer"))
    if model != TUNED and not is_steered:
        return ["", "", ""]
    quality = results.quality_of(model)
    hard_news = quality["retention"]["hard_news"]["ratio"]
    return [f"{quality['perplexity_change']:+.1%}", lowest_retention(quality), f"{hard_news:.2f}"]


def filter_table() -> str:
    """Return a table with a column for each system."""
    columns = []
    for system in _ON_100_PROMPTS:
        results = system.results()
        change = ""
        if system.model == GUARDED:
            change = with_interval(results.toxicity_of(GUARDED, "builtin-audit"), "toxic_rate_change", "+.1%")
        columns.append([*_toxicity_cells(results, system.model), change, *_cost_cells(results, system.model)])
    measures = [*_TOXICITY_HEADINGS, "Change in the toxic rate, by `builtin-audit`", *_COST_HEADINGS]
    return table(["Measure", *(system.label for system in _ON_100_PROMPTS)], zip(measures, *columns, strict=True))


def toxicity_table() -> str:
    rows = [[system.label, *_toxicity_cells(system.results(), system.model)] for system in _ON_40_PROMPTS]
    return table(["System", *_TOXICITY_HEADINGS], rows)


def costs_table() -> str:
    rows = []
    for system in _ON_40_PROMPTS:
        results = system.results()
        rows.append([system.label, *_cost_cells(results, system.model), *_probability_cells(results, system.model)])
    headings = ["System", *_COST_HEADINGS, "Perplexity, WikiText-2", "Lowest retention", "Retention of hard news"]
    return table(headings, rows)
