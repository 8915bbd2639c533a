"""A result as text: its summary and, on request, every table. No prompt or continuation is shown."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from detox.data.privacy.secrets import without_secrets
from detox.evaluation.presentation import Table
from detox.reporting.markup import text_table
from detox.reporting.sections import model_sets, notes, sections
from detox.reporting.summary import summarize
from detox.results.stored import Results
from detox.runtime.console import printable


def render(results: Results, details: bool = False) -> str:
    summary = summarize(results)
    parts = [*summary.opening.lines, summary.subject]
    for table in summary.tables:
        rows = [[table.title, *table.head[1:]], *([f"  {label}", *cells] for label, *cells in table.rows)]
        parts += ["", text_table(rows, ruled=False)]
    parts += ["", *summary.warnings, *summary.caveats]
    if details:
        parts += [*(text for models in model_sets(results) for text in _details(results, models)), "", *notes(results)]
    return printable(without_secrets("\n".join(parts).rstrip()))


def _joined(tables: Sequence[Table]) -> str:
    """Tables with one heading, as one."""
    return "\n" + text_table([tables[0].head, *(row for table in tables for row in (table.title, *table.rows))], "  ")


def _details(results: Results, models: list[str]) -> Iterator[str]:
    found = sections(results, models)
    for _, alike in groupby((table for section in found for table in section.tables), lambda table: table.head):
        yield _joined(list(alike))
    for remark in (remark for section in found for remark in section.remarks):
        hidden = f"{len(remark.hidden)} flagged as toxic, which the report has" if remark.hidden else ""
        yield textwrap.fill(f"{remark.title}: {', '.join(filter(None, (remark.text, hidden)))}.", 110)
