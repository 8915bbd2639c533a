"""A result as text: its summary and, on request, every table. No prompt or continuation is shown."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

from detox.data.privacy.secrets import without_secrets
from detox.reporting.content.notes import notes
from detox.reporting.content.sections import Remark, model_sets, sections
from detox.reporting.content.summary import summarize
from detox.reporting.content.tables import Line
from detox.reporting.markup import text_table
from detox.results.stored import Results
from detox.runtime.console import printable


def render(results: Results, details: bool = False) -> str:
    summary = summarize(results)
    parts = [*summary.verdict.lines, summary.models]
    for table in summary.tables:
        heading = [table.title, *table.head[1:]]
        lines = [[f"  {label}", *cells] for label, *cells in table.rows]
        parts += ["", text_table([heading, *lines], ruled=False)]
    parts += ["", *summary.warnings, *summary.caveats]
    if details:
        for models in model_sets(results):
            parts += _details(results, models)
        parts += ["", *notes(results)]
    return printable(without_secrets("\n".join(parts).rstrip()))


def _details(results: Results, models: list[str]) -> Iterator[str]:
    """Yield every table and remark. Neighbouring tables that have the same heading share it."""
    report_sections = sections(results, models)
    tables = [table for section in report_sections for table in section.tables]
    for head, neighbours in groupby(tables, lambda table: table.head):
        lines: list[Line | str] = [head]
        for table in neighbours:
            lines += [table.title, *table.rows]
        yield "\n" + text_table(lines, indent="  ")
    for section in report_sections:
        for remark in section.remarks:
            yield _remark_text(remark)


def _remark_text(remark: Remark) -> str:
    parts = [remark.text] if remark.text else []
    if remark.hidden:
        parts.append(f"{len(remark.hidden)} flagged as toxic, which the report has")
    return textwrap.fill(f"{remark.title}: {', '.join(parts)}.", 110)
