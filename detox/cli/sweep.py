"""`detox-lm sweep`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import detox
from detox.cli import options
from detox.cli.printing import print_text
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import parse_arguments


def sweep(
    words: Annotated[
        list[str],
        typer.Argument(metavar="FILE [--key.path=value ...]", help="A sweep file, and overrides for all trials."),
    ],
    output: Annotated[str | None, typer.Option(help="A new folder for the trials.  [default: runs/sweep-NAME]")] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="The most trials to run.  [default: the file's run_cap]")
    ] = None,
    sweep_seed: Annotated[int, typer.Option(help="The seed with which a random sweep draws its trials.")] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check every trial, and print its command.")] = False,
    resume: options.Resume = False,
) -> None:
    """Run a W&B grid or random sweep file here, with no account, and compare its trials."""
    files, overrides = parse_arguments(words)
    if len(files) != 1:
        raise InputError(f"Name one sweep file, not {len(files)}.")
    folder = output or f"runs/sweep-{Path(files[0]).stem}"
    if dry_run:
        from detox.runs.sweeps.planning import plan_trials

        for trial in plan_trials(files[0], folder, overrides, count, sweep_seed):
            print_text(shlex.join(trial.command))
        return

    from detox.reporting.comparison import as_text

    comparison = detox.sweep(files[0], folder, overrides, count=count, seed=sweep_seed, resume=resume)
    print(as_text(comparison))
    note(f"The plot is {folder}/comparison.png, and each trial's settings are in {folder}/trials.jsonl.")
