"""`detox-lm run`."""

from pathlib import Path
from typing import Annotated

import typer

import detox
from detox.cli import options
from detox.runtime.console import is_main
from detox.runtime.errors import InputError
from detox.runtime.files import check_writable
from detox.runtime.yaml_files import parse_arguments


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="RECIPE [--key.path=value ...]", help="The recipe, and overrides of its keys."),
    ] = None,
    recipe: Annotated[str | None, typer.Option(help="RECIPE, for launchers that pass only options.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the recipe and its names, and print it.")] = False,
    trial: Annotated[bool, typer.Option("--trial", help="Run as a sweep's trial: on validation data only.")] = False,
    final: Annotated[bool, typer.Option("--final", help="In a sweep that chooses nothing, use the test data.")] = False,
    smoke: Annotated[bool, typer.Option("--smoke", help="Rehearse the run, to project time and memory.")] = False,
    resume: options.Resume = False,
    details: options.Details = False,
) -> None:
    """Train, fit to the budget, export and evaluate. RECIPE is a YAML file, or a shipped name such as quickstart."""
    from detox.runs.names import check_names
    from detox.runs.recipe import load_recipe
    from detox.runs.trial import as_trial, for_agent, under_agent

    names, overrides = parse_arguments(words or [])
    names += [recipe] if recipe else []
    if len(names) != 1:
        raise InputError(f"Name one recipe, not {len(names)}, as in: detox-lm run quickstart --optim.lr=3e-4")
    loaded = load_recipe(names[0], overrides)
    if trial and final:
        raise InputError("--trial keeps a run from test data, and --final measures it there. Give one of them.")
    if trial or (under_agent() and not final):
        loaded = as_trial(loaded)
    if under_agent():
        loaded = for_agent(loaded)
    if dry_run:
        check_names(loaded)
        check_writable(Path(loaded.output).expanduser(), "Choose another with --output.")
        print(loaded.to_yaml(), end="")
        return
    if smoke:
        projection = detox.smoke(loaded)
        if is_main():
            print(projection)
        return

    results = detox.run(loaded, resume=resume)
    options.print_results(results, loaded.output, details)
    if not under_agent():  # an agent takes a failure for a crash, and after a few it ends the sweep
        options.fail_if_rejected(results)
