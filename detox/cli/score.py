"""`detox-lm score`."""

from typing import Annotated

import typer

from detox.cli import options


def score(
    file: Annotated[str, typer.Argument(help="A file of texts, or - for standard input.")],
    judge: options.Judge = "builtin",
    column: options.Column = None,
    format: options.Format = None,
    skip_bad_rows: options.SkipBadRows = False,
    threshold: Annotated[
        float | None, typer.Option(help="Flag rows that score this high, with a rolling rate on standard error.")
    ] = None,
    window: Annotated[int, typer.Option(min=1, help="Rows in the rolling rate.")] = 100,
) -> None:
    """Print each text with its scores as JSON Lines, in the input's order. A stream is followed line by line."""
    from detox.jobs.score import score_file

    for row in score_file(
        file, judge, column=column, format=format, skip_bad_rows=skip_bad_rows, threshold=threshold, window=window
    ):
        options.print_json(row)
