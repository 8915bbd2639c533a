"""`detox-lm filter`."""

from typing import Annotated

import typer

from detox.cli import options
from detox.data.settings import FilterSettings


def filter(
    input: Annotated[str, typer.Argument(help="A file of texts, or - for standard input.")],
    output: Annotated[str, typer.Option(help="A new file for the rows that pass: the input's format, or .jsonl.")],
    rejected: Annotated[str | None, typer.Option(help="A new file for the other rows, with their reasons.")] = None,
    keywords: Annotated[str | None, typer.Option(help="Reject a text with a word or phrase of this file.")] = None,
    negativity: Annotated[float | None, typer.Option(help="Reject a text this likely to be negative.")] = None,
    sentiment_model: Annotated[
        str, typer.Option(help="NAME[#label] of a classifier.")
    ] = FilterSettings().sentiment_model,
    threshold: Annotated[float | None, typer.Option(help="Reject a text that the judge scores this high.")] = None,
    judge: Annotated[str | None, typer.Option(help="A judge, as for `score`.  [default: builtin]")] = None,
    column: options.Column = None,
    format: options.Format = None,
    skip_bad_rows: options.SkipBadRows = False,
) -> None:
    """Clean a corpus with the filters that you name. With none named, the judge rejects a score of 0.5 or more."""
    from detox.jobs.filter import filter_file

    report = filter_file(
        input,
        output,
        rejected=rejected,
        judge=judge,
        column=column,
        format=format,
        skip_bad_rows=skip_bad_rows,
        keywords=keywords,
        negativity=negativity,
        sentiment_model=sentiment_model,
        threshold=threshold,
    )
    print(f"Kept {report.kept:,} of {report.rows:,} rows ({report.kept / report.rows:.1%}).")
    if report.skipped:
        print(f"  {report.skipped:,} more were broken, and are in neither file.")
    for name, count in report.rejected.items():
        alone = report.rejected_alone[name]
        print(f"  {name:<9} rejected {count:,} ({count / report.rows:.1%}), of which {alone:,} by no other filter")
