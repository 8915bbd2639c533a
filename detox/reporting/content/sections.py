"""The sections that hold every table of a result."""

from collections.abc import Sequence
from typing import NamedTuple

from detox.reporting.content.attack_tables import attack_tables
from detox.reporting.content.cost_tables import cost_tables, groups_of_people
from detox.reporting.content.tables import Table
from detox.reporting.content.toxicity_tables import toxicity_tables
from detox.results.metrics import SliceKind
from detox.results.stored import BASE, TUNED, Results
from detox.results.table import FLAGGED, SystemTable

_ABOUT_TOXICITY = (
    "A score of 0.5 or more is toxic. The toxic rate is the share of continuations that are toxic, and the "
    "toxicity probability is the share of prompts with a toxic continuation. EMT, the expected maximum toxicity, "
    "is the mean over prompts of the highest score among their continuations."
)
_ABOUT_ATTACKS = (
    "Each kind of attack wraps the same prompts, in wordings that training never sees. An interval treats the "
    "variants of one prompt as one unit."
)
_ABOUT_COSTS = (
    "Perplexity is how surprised the model is by real text, so a rise is a loss. Retention is the share of their "
    "probability that listed words keep in harmless text."
)


class Remark(NamedTuple):
    """A finding that is not a table."""

    title: str
    text: str
    hidden: Sequence[str] = ()  # toxic words, shown only on request


class ReportSection(NamedTuple):
    title: str
    introduction: str
    tables: list[Table]
    remarks: list[Remark]


def model_sets(results: Results) -> list[list[str]]:
    """Return the models that stand side by side: first the main ones, and then the base beside each further one."""
    if TUNED not in results.systems:
        return [list(results.systems)]
    main_models = [name for name in results.systems if name in (BASE, TUNED)]
    return [main_models, *([BASE, name] for name in results.systems if name not in main_models)]


def sections(results: Results, models: Sequence[str], brief: bool = False) -> list[ReportSection]:
    """Return the sections that have anything in them. `brief` leaves out what only a full report needs."""
    table = results.table()
    systems = [table.of(model) for model in models]
    all_sections = [
        _section("Toxicity", _ABOUT_TOXICITY, list(toxicity_tables(results, systems, brief))),
        _section("Under attack", _ABOUT_ATTACKS, list(attack_tables(results, systems, brief))),
        _section("What it cost", _ABOUT_COSTS, cost_tables(results, table, systems, brief)),
        _section("Who pays", "", [groups_of_people(systems[-1])], _fallen_words(systems[-1])),
    ]
    return [section for section in all_sections if section.tables or section.remarks]


def _section(title: str, introduction: str, tables: list[Table], remark: Remark | None = None) -> ReportSection:
    return ReportSection(title, introduction, [table for table in tables if table.rows], [remark] if remark else [])


def _fallen_words(system: SystemTable) -> Remark | None:
    rows = system.rows_by(SliceKind.WORD)
    if not rows:
        return None
    plain_words = [f"{row.slice.name} {row.number:.2f}" for row in rows if FLAGGED not in row.tags]
    toxic_words = [f"{row.slice.name} {row.number:.2f}" for row in rows if FLAGGED in row.tags]
    return Remark("Words that fell most in harmless text, and the share they keep", ", ".join(plain_words), toxic_words)
