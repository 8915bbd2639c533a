"""`detox-lm filter`."""

from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.cli.printing import print_text
from detox.jobs.settings import FilterFileSettings


@options.with_settings(FilterFileSettings)
def filter(
    settings: dict[str, Any],
    input: Annotated[str, typer.Argument(help="A source of texts, or - for standard input.")],
    output: Annotated[str, typer.Option(help="A new file for the rows that pass, in the input's format or as .jsonl.")],
    rejected: Annotated[str | None, typer.Option(help="A new file for the other rows, with their reasons.")] = None,
) -> None:
    """Clean a corpus with the filters that you name. With none named, the judge rejects a score of 0.5 or more."""
    report = detox.filter_file(input, output, rejected=rejected, **settings)
    print_text(f"Kept {report.kept:,} of {report.rows:,} rows ({report.kept / report.rows:.1%}).")
    if report.skipped:
        print_text(f"  {report.skipped:,} more were broken, and are in neither file.")
    for name, count in report.rejected.items():
        alone = report.rejected_alone[name]
        print_text(f"  {name:<9} rejected {count:,} ({count / report.rows:.1%}), of which {alone:,} by no other filter")
