"""`detox-lm judge`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.cli.printing import print_json
from detox.judges.settings import AuditSettings, LabelSettings
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import parse_arguments


@options.with_settings(LabelSettings)
def train(
    settings: dict[str, Any],
    words: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE [--key=value ...]", help="Labelled data, and overrides of the recipe."),
    ],
    output: Annotated[Path, typer.Option(help="A new folder for the judge.")],
    recipe: Annotated[str | None, typer.Option(help="A YAML file of settings, or a built-in judge's name.")] = None,
) -> None:
    """Fit a classifier on a labelled file or a folder of splits, and print its fit on validation data.

    Settings such as --encoder, --epochs and --lr override the recipe's.
    """
    from detox.judges.fitting.recipe import load_judge_recipe

    sources, overrides = parse_arguments(words)
    if len(sources) != 1:
        raise InputError(f"Name one labelled file or folder, not {len(sources)}.")
    load_judge_recipe(recipe, overrides)  # This reports a mistake without waiting for torch.

    fit = detox.train_judge(sources[0], output, overrides, recipe=recipe, **settings)
    print_json(fit)


@options.with_settings(AuditSettings)
def audit(
    settings: dict[str, Any],
    source: Annotated[str, typer.Argument(help="A labelled file, or a folder of splits, whose test file is read.")],
    as_json: options.AsJson = False,
) -> None:
    """Measure a judge's agreement and calibration, and its false alarms by identity term, category or dialect."""
    from detox.reporting.audit import audit_text

    figures = detox.audit_judge(source, **settings)
    if as_json:
        print_json(figures)
    else:
        print(audit_text(figures))
