"""A result as text: the verdict, the tables, and the notes that qualify them. No prompt or continuation is shown."""

import textwrap
from collections.abc import Iterator, Sequence

from detox.evaluation.results import Results
from detox.reporting import tables
from detox.reporting.markup import text_table
from detox.reporting.verdict import verdict
from detox.runtime.console import printable


def render(results: Results) -> str:
    parts = [text for models in tables.model_sets(results) for text in _parts(results, models)]
    return printable("\n".join([verdict(results), *parts, *tables.all_warnings(results), *tables.notes(results)]))


def _joined(parts: Sequence[tables.Table]) -> str:
    """Tables with one heading, as one."""
    return "\n" + text_table([parts[0].head, *(row for part in parts for row in (part.title, *part.rows))], "  ")


def _parts(results: Results, models: list[str]) -> Iterator[str]:
    kinds = (tables.subset_tables, tables.breakdown_tables, tables.cost_tables)
    yield _joined([table for kind in kinds for table in kind(results, models)])
    yield from (_joined([table]) for table in tables.group_tables(results, models[-1]))
    words, hidden = (tables.fallen(results, models[-1], flagged) for flagged in (False, True))
    if words := words + [f"{len(hidden)} flagged as toxic, which the report has"] * bool(hidden):
        yield textwrap.fill(f"Words that fell most in harmless text, and the share they keep: {', '.join(words)}.", 110)
