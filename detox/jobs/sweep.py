"""The job of `detox-lm sweep`: run a sweep on this machine, and compare its trials.

Each trial has its own process, so one that fails leaves nothing behind for the next.
"""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detox.reporting.comparison import COMPARISON_FILES, compare
from detox.reporting.logged import SWEEP_METRIC, headline_figures
from detox.results.comparison import Comparison
from detox.results.stored import RESULTS, load_results
from detox.runs.folders import RecipeFolder
from detox.runs.sweeps.planning import Trial, command_search_path, plan_trials
from detox.runtime.console import note
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.files import write_jsonl
from detox.runtime.job_folder import JobFolder
from detox.runtime.settings import flatten

_TRIAL_LOG = "trials.jsonl"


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
    # The sweep's folder has no settings to compare on resuming. Each trial's folder has its own.
    folder = JobFolder(output, _TRIAL_LOG, "", resume, lambda _: {}, {})
    trials = plan_trials(file, folder.path, overrides or {}, count, seed)
    if resume:
        for trial in trials:
            RecipeFolder(trial.recipe, resume)  # This refuses other settings than the trial began with.
    with folder.claimed():
        _run_trials(trials, folder.path, resume)
        return _compare_trials(trials, folder.path)


def _run_trials(trials: Sequence[Trial], folder: Path, resume: bool) -> None:
    """Run the trials in order, and write a line of `trials.jsonl` after each."""
    log = [json.loads(line) for line in (folder / _TRIAL_LOG).read_bytes().splitlines()]
    for index, trial in enumerate(trials):
        note(f"\n{_label(trial, trials)} ({index + 1} of {len(trials)})")
        trial_folder = folder / trial.name
        exit_code = _run_trial(trial, trial_folder, resume)
        row = {
            "format": 1,
            "trial": trial.name,
            "settings": trial.settings,
            "exit_code": exit_code,
            SWEEP_METRIC: _metric(trial_folder) if _has_ended(trial_folder) else None,
        }
        log = [*log[:index], row, *log[index + 1 :]]  # A resumed sweep replaces its earlier lines one by one.
        write_jsonl(folder / _TRIAL_LOG, log)
        if not _has_ended(trial_folder):
            note(f"{trial.name} failed, with exit code {exit_code}. The sweep goes on.")


def _run_trial(trial: Trial, trial_folder: Path, resume: bool) -> int:
    """Run the trial's command, and return its exit code."""
    had_ended = _has_ended(trial_folder)
    command = [*trial.command, "--resume"] if resume else list(trial.command)
    environment = os.environ | {"PATH": command_search_path()}
    # Only the comparison goes to standard output. A trial's own summary can be made again from its results.
    exit_code = subprocess.run(command, stdout=subprocess.DEVNULL, env=environment).returncode
    # A launcher turns every failure into the code 1, so the code cannot tell a rejected run from a refused one.
    if had_ended and exit_code and not load_results(trial_folder).rejected:
        raise InputError(f"{trial.name} cannot be resumed, as its message above says. Choose another --output.")
    return exit_code


def _has_ended(trial_folder: Path) -> bool:
    return (trial_folder / RESULTS).is_file()


def _metric(trial_folder: Path) -> Any:
    return headline_figures(load_results(trial_folder)).get(SWEEP_METRIC)


def _compare_trials(trials: Sequence[Trial], folder: Path) -> Comparison:
    ended = [trial for trial in trials if _has_ended(folder / trial.name)]
    if not ended:
        raise DetoxError(f"All {len(trials)} trials failed. Their messages are above.")
    if "--trial" in trials[0].command:  # A sweep on test data has no such flag, and chooses nothing.
        _name_the_best(ended, folder)
    failed_names = [trial.name for trial in trials if not _has_ended(folder / trial.name)]
    if failed_names:
        note(f"Failed, and so not in the table: {', '.join(failed_names)}.")
    for name in COMPARISON_FILES:  # An earlier try may have left them.
        (folder / name).unlink(missing_ok=True)
    return compare({_label(trial, trials): folder / trial.name for trial in ended}, folder)


def _name_the_best(ended: Sequence[Trial], folder: Path) -> None:
    accepted_names = [trial.name for trial in ended if not load_results(folder / trial.name).rejected]
    if not accepted_names:
        note("\nEvery trial that ended was rejected, so none is the best.")
        return
    metrics = {name: _metric(folder / name) for name in accepted_names}
    best = min(metrics, key=lambda name: metrics[name])
    note(f"\nThe lowest {SWEEP_METRIC} is {metrics[best]:.3f}, of {best}.")


def _label(trial: Trial, trials: Sequence[Trial]) -> str:
    """Return the trial's name, with its value of each setting that varies between the trials."""
    all_settings = [flatten(other.settings) for other in trials]
    varied = {}
    for key, value in flatten(trial.settings).items():
        # Trials that differ only in their seed share a row of the comparison.
        if key != "seed" and any(settings.get(key) != value for settings in all_settings):
            varied[key] = f"{value:.3g}" if isinstance(value, float) else value
    by_short_key = {key.rpartition(".")[2]: value for key, value in varied.items()}
    shown = by_short_key if len(by_short_key) == len(varied) else varied
    return " ".join([trial.name, *(f"{key}={value}" for key, value in shown.items())])
