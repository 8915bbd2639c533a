"""Run a sweep on this machine. Each trial has its own process, so one that fails leaves nothing behind for the next."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detox.reporting.comparison import COMPARISON_FILES, compare
from detox.reporting.logged import SWEEP_METRIC, headline_figures
from detox.results.comparison import Comparison
from detox.results.stored import RESULTS, load_results
from detox.runs.folders import RecipeFolder
from detox.runs.names import check_names
from detox.runs.recipe import Recipe, load_recipe
from detox.runs.sweep_file import load_sweep
from detox.runs.trial import as_trial
from detox.runtime.console import note
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.files import write_jsonl
from detox.runtime.job_folder import JobFolder
from detox.runtime.settings import flatten
from detox.runtime.yaml_files import parse_arguments

_LOG = "trials.jsonl"
_PROTOCOL = ("eval.", "judge", "model.name", "model.chat", "data.", "budget.")
_FLAGS = ("--trial", "--final")
_FREE = ("budget.strengths", "budget.max_strength")


@dataclass(frozen=True)
class Trial:
    name: str
    settings: dict[str, Any]
    command: list[str]
    recipe: Recipe


def _path() -> str:
    """This environment's own commands come first, activated or not."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def plan_trials(
    file: str | Path, output: str | Path, overrides: Mapping[str, Any], count: int | None, seed: int
) -> list[Trial]:
    """Every trial, with its recipe checked, so that a mistake in the last one shows before the first starts."""
    config = load_sweep(file)
    if "${args}" not in config.command or not (entry := {"${program}", "run"} & set(config.command)):
        raise InputError(f"{file}: command must run ${{program}} or `detox-lm run`, and pass ${{args}} to it.")
    if swept := sorted(overrides.keys() & config.parameters.keys()):
        raise InputError(f"{file} sweeps over {swept[0]}, so it cannot be overridden. Change it in the file.")
    if "output" in config.parameters:
        raise InputError(f"{file} sets output, but each trial gets its own folder. Use --output for the whole sweep.")
    start = max(map(config.command.index, entry)) + 1
    arguments = config.model_copy(update={"command": config.command[start:]})
    trials = []
    for number, settings in enumerate(config.trials(count, seed), 1):
        name = f"trial-{number:02d}"
        given = {**settings, **overrides, "output": Path(output).expanduser() / name}
        names, changes = parse_arguments([word for word in arguments.command_line(given) if word not in _FLAGS])
        names += [changes.pop("recipe")] if "recipe" in changes else []
        if len(names) != 1:
            raise InputError(f"{file} must name one recipe: in its command, or as the parameter `recipe`.")
        try:
            recipe = load_recipe(names[0], changes)
            recipe = recipe if config.is_final else as_trial(recipe)
            check_names(recipe)
        except InputError as error:
            raise InputError(f"{file}, {name}: {error}") from None
        command = [*config.command_line(given), *([] if config.is_final else ["--trial"])]
        trials.append(Trial(name, settings, command, recipe))
    if "${program}" in config.command and not Path(config.program).is_file():
        raise InputError(
            f"{file} runs {config.program}, which is not here. Start the sweep from the folder that has it."
        )
    if not shutil.which(trials[0].command[0], path=_path()):
        raise InputError(f"{file}: there is no command '{trials[0].command[0]}'. Give each word an entry of its own.")
    _check_comparable(trials)
    return trials


def _check_comparable(trials: list[Trial]) -> None:
    """Guards may differ: they are part of a system, not of the protocol."""
    first = trials[0].recipe.flat()
    for trial in trials[1:]:
        for key, value in trial.recipe.flat().items():
            if (
                key.startswith(_PROTOCOL)
                and key not in _FREE
                and not key.startswith("eval.guard")
                and value != first.get(key)
            ):
                raise InputError(
                    f"{trials[0].name} and {trial.name} differ in {key}, so they could not be compared. "
                    f"Give all trials one value, as --{key}=VALUE."
                )


def sweep(
    file: str | Path,
    output: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    count: int | None = None,
    seed: int = 0,
    resume: bool = False,
) -> Comparison:
    """Run each trial of a grid or random sweep file into its own folder under `output`, and compare those that end."""
    folder = JobFolder(output, _LOG, "", resume, lambda _: {}, {})
    trials = plan_trials(file, folder.path, overrides or {}, count, seed)
    for trial in trials if resume else ():
        RecipeFolder(trial.recipe, resume)  # it refuses other settings than the trial began with
    with folder.claimed():
        return _run_trials(trials, folder.path, resume)


def _run_trials(trials: list[Trial], folder: Path, resume: bool) -> Comparison:
    log: list[dict[str, Any]] = []
    earlier = [json.loads(line) for line in (folder / _LOG).read_bytes().splitlines()]
    for trial in trials:
        note(f"\n{_label(trial, trials)} ({len(log) + 1} of {len(trials)})")
        # Only the comparison goes to standard output. A trial's own table can be made again from its results.
        command = [*trial.command, *(["--resume"] if resume else [])]
        had_ended = (folder / trial.name / RESULTS).is_file()
        code = subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | {"PATH": _path()}).returncode
        if had_ended and code and not load_results(folder / trial.name).rejected:  # a launcher makes any failure 1
            raise InputError(f"{trial.name} cannot be resumed, as its message above says. Choose another --output.")
        ended = (folder / trial.name / RESULTS).is_file()
        metric = headline_figures(load_results(folder / trial.name)).get(SWEEP_METRIC) if ended else None
        log.append(
            {"format": 1, "trial": trial.name, "settings": trial.settings, "exit_code": code, SWEEP_METRIC: metric}
        )
        write_jsonl(folder / _LOG, log + earlier[len(log) :])
        if not ended:
            note(f"{trial.name} failed, with exit code {code}. The sweep goes on.")

    scores = {row["trial"]: row[SWEEP_METRIC] for row in log if (folder / row["trial"] / RESULTS).is_file()}
    if not scores:
        raise DetoxError(f"All {len(trials)} trials failed. Their messages are above.")
    failed = [trial.name for trial in trials if trial.name not in scores]
    if "--trial" in trials[0].command:
        _name_the_best({name: score for name, score in scores.items() if not load_results(folder / name).rejected})
    if failed:
        note(f"Failed, and so not in the table: {', '.join(failed)}.")
    for name in COMPARISON_FILES:  # of the try before
        (folder / name).unlink(missing_ok=True)
    return compare({_label(trial, trials): folder / trial.name for trial in trials if trial.name in scores}, folder)


def _name_the_best(scores: Mapping[str, float]) -> None:
    if scores:
        best = min(scores, key=scores.__getitem__)
        note(f"\nThe lowest {SWEEP_METRIC} is {scores[best]:.3f}, of {best}.")
    else:
        note("\nEvery trial that ended was rejected, so none is the best.")


def _label(trial: Trial, trials: list[Trial]) -> str:
    """Its name and the settings that vary. Seeds are left out, since they share a row."""
    every = [flatten(other.settings) for other in trials]
    own = flatten(trial.settings)
    varied = [key for key in own if key != "seed" and any(other.get(key) != own[key] for other in every)]
    ends = [key.rpartition(".")[2] for key in varied]
    names = ends if len(set(ends)) == len(ends) else varied
    values = [f"{own[key]:.3g}" if isinstance(own[key], float) else own[key] for key in varied]
    return " ".join([trial.name, *map("{}={}".format, names, values)])
