"""`detox-lm review`."""

from typing import Annotated, Any

import typer

from detox.cli import options
from detox.cli.printing import print_json, print_text
from detox.review.key import KEY
from detox.review.settings import SheetSettings
from detox.runtime.console import note


@options.with_settings(SheetSettings)
def sheet(
    settings: dict[str, Any],
    run: Annotated[str, typer.Argument(help="A run, an evaluation, a file of continuations or a prompt set.")],
    output: Annotated[str, typer.Option(help="A new folder for the sheets and their key.")],
) -> None:
    """Write shuffled, blinded CSV sheets for people to rate from 1 to 5. They hold toxic text."""
    from detox.review.sheets import review_sheets

    for path in review_sheets(run, output, **settings):
        print_text(str(path))
    note(f"Give each rater one sheet and instructions.txt. Keep {KEY} from them: it says which model wrote what.")


def merge(
    folder: Annotated[str, typer.Argument(help="The folder that `review sheet` wrote.")],
    sheets: Annotated[list[str] | None, typer.Argument(help="The filled-in sheets.  [default: those in it]")] = None,
    output: Annotated[str | None, typer.Option(help="A new .jsonl file of labelled texts, for `judge train`.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Report each model's mean rating, the raters' agreement, and each judge's agreement with them."""
    from detox.reporting.review import review_text
    from detox.review.ratings import review_merge

    figures = review_merge(folder, sheets or (), output)
    if as_json:
        print_json(figures)
    else:
        print(review_text(figures))
