"""`detox-lm compare`."""

from typing import Annotated, Literal

import typer

from detox.cli import options
from detox.runtime.console import note


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or their results files.")],
    output: Annotated[
        str, typer.Option(help="The folder for comparison.png, .md and .csv. 'null' writes no files.")
    ] = "runs/comparison",
    format: Annotated[
        Literal["text", "markdown", "csv"], typer.Option(help="The format of the printed table.")
    ] = "text",
    judge: Annotated[
        str | None, typer.Option(help="The judge whose scores are compared.  [default: the runs' first]")
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="The row that differences are taken from.  [default: best]")
    ] = None,
) -> None:
    """Put runs of one protocol in one table and one plot, with the Pareto front and paired differences."""
    from detox.reporting import comparison

    folder = options.none_if_null(output)
    formatters = {"text": comparison.as_text, "markdown": comparison.as_markdown, "csv": comparison.as_csv}
    print(formatters[format](comparison.compare(runs, folder, judge=judge, against=against)))
    if folder:
        note(f"The plot is {output}/comparison.png, beside the table as Markdown and CSV.")
