"""`detox-lm compare`."""

from typing import Annotated, Literal

import typer

from detox.cli import options
from detox.runtime.console import note


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or their results files.")],
    output: Annotated[
        str, typer.Option(help="A folder for comparison.png, .md and .csv, or 'null'.")
    ] = "runs/comparison",
    format: Annotated[Literal["text", "markdown", "csv"], typer.Option(help="Of the table printed.")] = "text",
    judge: Annotated[str | None, typer.Option(help="Whose scores to compare.  [default: the runs' first]")] = None,
    against: Annotated[str | None, typer.Option(help="The row that differences are from.  [default: best]")] = None,
) -> None:
    """Put runs of one protocol in one table and one plot, with the Pareto front and paired differences."""
    from detox.reporting import comparison

    compared = comparison.compare(runs, options.or_none(output), judge=judge, against=against)
    print({"text": comparison.as_text, "markdown": comparison.as_markdown, "csv": comparison.as_csv}[format](compared))
    if options.or_none(output):
        note(f"The plot is {output}/comparison.png, beside the table as Markdown and CSV.")
