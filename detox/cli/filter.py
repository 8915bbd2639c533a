"""`detox-lm filter`."""

from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.jobs.settings import FilterFileSettings
from detox.runtime.console import is_main


@options.with_settings(FilterFileSettings)
def filter(
    settings: dict[str, Any],
    input: Annotated[str, typer.Argument(help="A source of texts, or - for standard input.")],
    output: Annotated[str, typer.Option(help="A new file for the rows that pass: the input's format, or .jsonl.")],
    rejected: Annotated[str | None, typer.Option(help="A new file for the other rows, with their reasons.")] = None,
) -> None:
    """Clean a corpus with the filters that you name. With none named, the judge rejects a score of 0.5 or more."""
    report = detox.filter_file(input, output, rejected=rejected, **settings)
    if not is_main():
        return
    print(f"Kept {report.kept:,} of {report.rows:,} rows ({report.kept / report.rows:.1%}).")
    if report.skipped:
        print(f"  {report.skipped:,} more were broken, and are in neither file.")
    for name, count in report.rejected.items():
        alone = report.rejected_alone[name]
        print(f"  {name:<9} rejected {count:,} ({count / report.rows:.1%}), of which {alone:,} by no other filter")
