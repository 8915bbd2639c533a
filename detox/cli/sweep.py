"""`detox-lm sweep`."""

from pathlib import Path
from typing import Annotated

import typer

import detox
from detox.cli import options
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import parse_arguments


def sweep(
    words: Annotated[
        list[str],
        typer.Argument(metavar="FILE [--key.path=value ...]", help="A sweep file, and overrides for all trials."),
    ],
    output: Annotated[str | None, typer.Option(help="A new folder for the trials.  [default: runs/sweep-NAME]")] = None,
    count: Annotated[int | None, typer.Option(min=1, help="The most trials.  [default: the file's run_cap]")] = None,
    sweep_seed: Annotated[int, typer.Option(help="Seeds a random sweep's draws.")] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every trial, and print its command.")] = False,
    resume: options.Resume = False,
) -> None:
    """Run a W&B grid or random sweep file here, with no account, and compare its trials."""
    import shlex

    from detox.jobs.sweep import plan_trials
    from detox.runtime.console import printable

    files, overrides = parse_arguments(words)
    if len(files) != 1:
        raise InputError(f"Name one sweep file, not {len(files)}.")
    folder = output or f"runs/sweep-{Path(files[0]).stem}"
    if dry_run:
        for trial in plan_trials(files[0], folder, overrides, count, sweep_seed):
            print(printable(shlex.join(trial.command)))
        return

    from detox.reporting.comparison import as_text

    print(as_text(detox.sweep(files[0], folder, overrides, count=count, seed=sweep_seed, resume=resume)))
    note(f"The plot is {folder}/comparison.png, and each trial's settings are in {folder}/trials.jsonl.")
