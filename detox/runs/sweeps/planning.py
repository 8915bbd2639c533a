"""Turn a sweep file into trials, and check them all, so that a mistake in the last shows before the first starts."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detox.runs.names import check_names
from detox.runs.recipe import Recipe, load_recipe
from detox.runs.sweeps.agent import as_trial
from detox.runs.sweeps.sweep_file import SweepFile, load_sweep
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import parse_arguments

_ENTRY_WORDS = ("${program}", "run")  # The arguments of `detox-lm run` follow one of these.
_SWEEP_FLAGS = ("--trial", "--final")
# Trials can be compared only if they share the keys that begin like these.
_PROTOCOL_KEYS = ("eval.", "judge", "model.name", "model.chat", "model.system", "data.", "budget.")
# These may differ even so. A guard is a part of the system that is measured, and not of how it is measured.
_FREE_KEYS = ("budget.strengths", "budget.max_strength", "eval.guard", "data.attacks")


@dataclass(frozen=True)
class Trial:
    name: str  # also the name of its folder
    settings: dict[str, Any]  # the values that the sweep chose for it
    command: list[str]
    recipe: Recipe


def plan_trials(
    file: str | Path, output: str | Path, overrides: Mapping[str, Any], count: int | None, seed: int
) -> list[Trial]:
    """Return the trials of a sweep file, each with the `overrides` and with its own folder under `output`."""
    sweep = load_sweep(file)
    _check_sweep(file, sweep, overrides)
    trials = []
    for number, settings in enumerate(sweep.trials(count, seed), 1):
        name = f"trial-{number:02d}"
        arguments = {**settings, **overrides, "output": Path(output).expanduser() / name}
        recipe_name, recipe_overrides = _parse_run_arguments(file, sweep, arguments)
        try:
            recipe = load_recipe(recipe_name, recipe_overrides)
            if not sweep.is_final:
                recipe = as_trial(recipe)
            check_names(recipe)
        except InputError as error:
            raise InputError(f"{file}, {name}: {error}") from None
        command = list(sweep.command_line(arguments))
        if not sweep.is_final:
            command.append("--trial")
        trials.append(Trial(name, settings, command, recipe))
    _check_can_start(file, sweep, trials[0].command[0])
    _check_comparable(trials)
    return trials


def command_search_path() -> str:
    """Return the PATH for trials. This environment's own commands come first, whether it is activated or not."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def _check_sweep(file: str | Path, sweep: SweepFile, overrides: Mapping[str, Any]) -> None:
    has_entry = any(word in sweep.command for word in _ENTRY_WORDS)
    if not has_entry or "${args}" not in sweep.command:
        raise InputError(f"{file}: command must run ${{program}} or `detox-lm run`, and pass ${{args}} to it.")
    for key in sorted(overrides):
        if key in sweep.parameters:
            raise InputError(f"{file} sweeps over {key}, so it cannot be overridden. Change it in the file.")
    if "output" in sweep.parameters:
        raise InputError(f"{file} sets output, but each trial gets its own folder. Use --output for the whole sweep.")


def _parse_run_arguments(
    file: str | Path, sweep: SweepFile, arguments: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Return the recipe's name and the overrides that `detox-lm run` will read from a trial's command."""
    entry_index = max(sweep.command.index(word) for word in _ENTRY_WORDS if word in sweep.command)
    after_entry = sweep.model_copy(update={"command": sweep.command[entry_index + 1 :]})
    words = [word for word in after_entry.command_line(arguments) if word not in _SWEEP_FLAGS]
    names, overrides = parse_arguments(words)
    if "recipe" in overrides:
        names.append(overrides.pop("recipe"))
    if len(names) != 1:
        raise InputError(f"{file} must name one recipe: in its command, or as the parameter `recipe`.")
    return names[0], overrides


def _check_can_start(file: str | Path, sweep: SweepFile, executable: str) -> None:
    if "${program}" in sweep.command and not Path(sweep.program).is_file():
        raise InputError(
            f"{file} runs {sweep.program}, which is not here. Start the sweep from the folder that has it."
        )
    if not shutil.which(executable, path=command_search_path()):
        raise InputError(f"{file}: there is no command '{executable}'. Give each word an entry of its own.")


def _check_comparable(trials: Sequence[Trial]) -> None:
    first, *others = trials
    first_settings = first.recipe.flat()
    for trial in others:
        for key, value in trial.recipe.flat().items():
            must_be_shared = key.startswith(_PROTOCOL_KEYS) and not key.startswith(_FREE_KEYS)
            if must_be_shared and value != first_settings.get(key):
                raise InputError(
                    f"{first.name} and {trial.name} differ in {key}, so they could not be compared. "
                    f"Give all trials one value, as --{key}=VALUE."
                )
