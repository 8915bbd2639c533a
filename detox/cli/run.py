"""`detox-lm run`. The job itself is in detox/jobs/run.py."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import detox
from detox.cli import options
from detox.cli.printing import fail_if_rejected, print_results, print_text
from detox.runtime.errors import InputError
from detox.runtime.files import check_writable
from detox.runtime.yaml_files import parse_arguments

if TYPE_CHECKING:
    from detox.runs.recipe import Recipe


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="RECIPE [--key.path=value ...]", help="The recipe, and overrides of its keys."),
    ] = None,
    recipe_option: Annotated[
        str | None, typer.Option("--recipe", help="The RECIPE, for launchers that pass only options.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check the recipe and all that it names, and print it in full.")
    ] = False,
    trial: Annotated[bool, typer.Option("--trial", help="Run as a sweep's trial, which sees no test data.")] = False,
    final: Annotated[bool, typer.Option("--final", help="In a sweep that chooses nothing, use the test data.")] = False,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Only rehearse the run briefly, to estimate its time and memory.")
    ] = False,
    resume: options.Resume = False,
    details: options.Details = False,
) -> None:
    """Train, fit to the budget, export and evaluate. RECIPE is a YAML file, or a shipped name such as quickstart."""
    from detox.runs.sweeps.agent import as_trial, for_agent, is_under_agent

    recipe = _load_recipe(words or [], recipe_option)

    # In a sweep, a run is a trial unless --final says otherwise. A W&B agent also needs a folder for each run.
    if trial and final:
        raise InputError("--trial keeps a run from test data, and --final measures it there. Give one of them.")
    under_agent = is_under_agent()
    if trial or (under_agent and not final):
        recipe = as_trial(recipe)
    if under_agent:
        recipe = for_agent(recipe)

    if dry_run:
        _check_and_print(recipe)
        return
    if smoke:
        print_text(str(detox.smoke(recipe)))
        return

    results = detox.run(recipe, resume=resume)
    print_results(results, recipe.output, details)
    if not under_agent:  # An agent takes a failure for a crash, and after a few it ends the sweep.
        fail_if_rejected(results)


def _load_recipe(words: list[str], recipe_option: str | None) -> "Recipe":
    names, overrides = parse_arguments(words)
    if recipe_option:
        names.append(recipe_option)
    if len(names) != 1:
        raise InputError(f"Name one recipe, not {len(names)}, as in: detox-lm run quickstart --optim.lr=3e-4")
    return detox.load_recipe(names[0], overrides)


def _check_and_print(recipe: "Recipe") -> None:
    from detox.runs.names import check_names

    check_names(recipe)
    check_writable(Path(recipe.output).expanduser(), "Choose another with --output.")
    print(recipe.to_yaml(), end="")
