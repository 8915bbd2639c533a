"""`detox-lm judge`."""

from pathlib import Path
from typing import Annotated

import typer

from detox.cli import options
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import parse_arguments


def train(
    words: Annotated[list[str], typer.Argument(metavar="SOURCE [--key=value ...]")],
    output: Annotated[Path, typer.Option(help="A new folder for the judge.")],
    recipe: Annotated[str | None, typer.Option(help="A YAML file of settings, builtin or builtin-audit.")] = None,
    label: Annotated[list[str] | None, typer.Option(help="A label column. The first is the main one.")] = None,
    column: options.Column = None,
    format: options.Format = None,
    skip_bad_rows: options.SkipBadRows = False,
) -> None:
    """Fit a classifier on a labelled file or a folder of splits, and print its fit on validation data.

    Settings such as --encoder, --epochs and --lr override the recipe's.
    """
    from detox.judges.recipe import load_judge_recipe

    sources, overrides = parse_arguments(words)
    if len(sources) != 1:
        raise InputError(f"Name one labelled file or folder, not {len(sources)}.")
    load_judge_recipe(recipe, overrides)  # so that a mistake does not wait for torch

    from detox.judges.fitting import train_judge

    options.print_json(
        train_judge(
            sources[0],
            output,
            overrides,
            recipe=recipe,
            labels=label or (),
            column=column,
            format=format,
            skip_bad_rows=skip_bad_rows,
        )
    )


def audit(
    source: Annotated[str, typer.Argument(help="A labelled file, or a folder whose test file is one.")],
    judge: options.Judge = "builtin",
    label: Annotated[str | None, typer.Option(help="The label's column, if not toxicity, toxic or label.")] = None,
    column: options.Column = None,
    format: options.Format = None,
    skip_bad_rows: options.SkipBadRows = False,
    term: Annotated[list[str] | None, typer.Option(help="A further term to count false alarms for.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
) -> None:
    """Measure a judge's agreement and calibration, and its false alarms by identity term and HateCheck function."""
    from detox.judges.audit import audit_judge
    from detox.reporting.audit import audit_text

    found = audit_judge(
        source, judge, label=label, column=column, format=format, skip_bad_rows=skip_bad_rows, terms=term or ()
    )
    options.print_json(found) if as_json else print(audit_text(found))
