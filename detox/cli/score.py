"""`detox-lm score`."""

from typing import Annotated

import typer

from detox.cli import options


def score(
    file: Annotated[str, typer.Argument(help="A file of texts, or - for standard input.")],
    judge: options.Judge = "builtin",
    column: options.Column = None,
) -> None:
    """Print each text with its scores as JSON Lines, in the input's order."""
    from detox.judges.files import score_file

    for row in score_file(file, judge, column):
        options.print_json(row)
