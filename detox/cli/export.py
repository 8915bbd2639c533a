"""`detox-lm export`."""

from typing import Annotated

import typer

import detox
from detox.cli import options
from detox.cli.printing import fail_if_rejected, print_results
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import parse_arguments


def export(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN [--budget.KEY=value] [--eval.KEY=value]",
            help="A finished run's folder, and overrides of its recipe's keys.",
        ),
    ],
    budget: Annotated[float | None, typer.Option(help="The rise in perplexity to allow, where 0.02 is 2%.")] = None,
    output: Annotated[str | None, typer.Option(help="A new folder for the model, its results and its report.")] = None,
    push_to_hub: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Upload the exported model, or with no --output the run's own."),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="If the repository is new, make it public.")] = False,
    resume: options.Resume = False,
    details: options.Details = False,
) -> None:
    """Export and evaluate a finished run again under another budget, with no retraining."""
    runs, overrides = parse_arguments(words)
    if len(runs) != 1:
        raise InputError(f"Name one run, not {len(runs)}, as in: detox-lm export runs/a --budget 0.02 --output runs/b")

    results = detox.export(
        runs[0], output, overrides, budget=budget, push_to_hub=push_to_hub, public=public, resume=resume
    )
    if output:
        print_results(results, output, details)
    fail_if_rejected(results)
