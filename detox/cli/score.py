"""`detox-lm score`."""

from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.cli.printing import print_json
from detox.jobs.settings import ScoreSettings


@options.with_settings(ScoreSettings)
def score(
    settings: dict[str, Any], file: Annotated[str, typer.Argument(help="A source of texts, or - for standard input.")]
) -> None:
    """Print each text with its scores as JSON Lines, in the input's order. A stream is followed line by line."""
    for row in detox.score_file(file, **settings):
        print_json(row)
