"""`detox-lm export`."""

from typing import Annotated

import typer

import detox
from detox.cli import options
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import parse_arguments


def export(
    words: Annotated[
        list[str],
        typer.Argument(metavar="RUN [--budget.KEY=value] [--eval.KEY=value]", help="A finished run, and overrides."),
    ],
    budget: Annotated[float | None, typer.Option(help="The rise in perplexity to allow: 0.02 is 2%.")] = None,
    output: Annotated[str | None, typer.Option(help="A new folder for the model, its results and its report.")] = None,
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload the model: with no --output, the run's own.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public, not private.")] = False,
    resume: options.Resume = False,
    details: options.Details = False,
) -> None:
    """Export and evaluate another point of a finished run's trade-off curve, with no retraining."""
    runs, overrides = parse_arguments(words)
    if len(runs) != 1:
        raise InputError(f"Name one run, not {len(runs)}, as in: detox-lm export runs/a --budget 0.02 --output runs/b")

    results = detox.export(
        runs[0], output, overrides, budget=budget, push_to_hub=push_to_hub, public=public, resume=resume
    )
    if output:
        options.print_results(results, output, details)
    options.fail_if_rejected(results)
