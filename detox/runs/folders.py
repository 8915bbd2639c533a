"""The folders of the jobs that end in results: what makes one complete, and when its results may be used again."""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from detox.judges.settings import AUTO
from detox.reporting.logged import curve_table, headline_figures
from detox.results.stored import RESULTS, TUNED, Results, load_results
from detox.runs.file_stamps import FileStamps
from detox.runs.hashes import checkpoint_inputs
from detox.runs.migrations import (
    fill_from_stored_recipe,
    has_earlier_format,
    load_stored_recipe,
    load_stored_settings,
    recorded_inputs,
    renewed_judges,
    restart_penalty_rounds,
    without_renewed_judges,
)
from detox.runs.recipe import RECIPE, Recipe, load_recipe
from detox.runtime.console import note
from detox.runtime.device import Precision, compute_dtype, precision_of
from detox.runtime.files import write_text
from detox.runtime.job_folder import CHECKPOINTS, JobFolder
from detox.runtime.processes import check_launch, on_main
from detox.runtime.reads import recording_reads
from detox.runtime.settings import Section
from detox.training.tracking import Tracker, tracking

EVALUATION_SETTINGS = "eval.json"
Settings = TypeVar("Settings", bound=Section)


class PreparedJob(NamedTuple):
    """A job that has read and checked all that it needs."""

    inputs: Mapping[str, Any]  # the hashes of what it read
    work: Callable[[], Results]


class ResultsFolder(JobFolder):
    """The output folder of a job that ends in `results.json`. That file is written last, so it marks a complete job."""

    precision: Precision = "auto"
    label_judge: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the job began with, even if this machine would choose another."""
        return compute_dtype(self.choice("precision", self.precision))

    def complete(self, prepare: Callable[[], PreparedJob], source_run: Path | None = None) -> Results:
        """Prepare the job, claim the folder, do the job's work, and save and return its results.

        If the folder is complete already, return its stored results instead. Either way, refuse to go on if the hashes
        of the job's inputs differ from those that the folder records. A complete folder whose files are all untouched
        has no need of those hashes, and `prepare` is not called. An export gives the run that it reads as `source_run`.
        """
        settings = {"settings": self._settings, "source_run": str(source_run or "")}
        stamps = on_main(lambda: FileStamps(self.path, settings))
        results = self._stored_results()
        if results is None:
            job = _prepare_and_stamp(prepare, stamps)
            results = self._work_and_save(job, stamps)
        else:
            self._check_unchanged(results, prepare, stamps)
            note(f"{self.path} is complete already.")
        on_main(lambda: shutil.rmtree(self._temporary_folder, ignore_errors=True))
        return results

    def recorded_inputs(self) -> Mapping[str, Any]:
        """Return the hashes of the inputs with which the job began. There are none if it has not begun."""
        results = self._stored_results()
        if results is None:
            return self.choice("inputs", {})
        return on_main(lambda: recorded_inputs(results, self.path))

    def refuse_changed(self, recorded: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """Refuse inputs that have changed, except for a shipped judge that a new release has renewed."""
        renewed = renewed_judges(recorded, inputs, self.label_judge)
        super().refuse_changed(without_renewed_judges(recorded, renewed), inputs)
        if renewed:
            outcome = "Its figures are by that version." if self._has_results() else "It goes on with today's."
            note(f"{self.path} began with an earlier version of {', '.join(renewed)}. {outcome}")

    def _work_and_save(self, job: PreparedJob, stamps: FileStamps) -> Results:
        results = self._stored_results()
        if results is not None:  # Another job has finished here while this one was being prepared.
            self._check_finished(results, job.inputs)
            return results
        with self._claimed_for_work(job.inputs):
            results = job.work()
            self._finish(results)
            on_main(lambda: stamps.save(results))
        return results

    def _check_unchanged(self, results: Results, prepare: Callable[[], PreparedJob], stamps: FileStamps) -> None:
        """Refuse a complete folder whose inputs have changed. Its hashes are checked only if its stamps differ."""
        if on_main(lambda: stamps.match_saved(results)):
            return
        job = _prepare_and_stamp(prepare, stamps)
        self._check_finished(results, job.inputs)
        # With new stamps, the next print would no longer say that the figures are by an earlier version of a judge.
        has_renewed_judges = bool(renewed_judges(self.recorded_inputs(), job.inputs, self.label_judge))
        if not has_renewed_judges and on_main(lambda: os.access(self.path, os.W_OK)):
            on_main(lambda: stamps.save(results))

    def _check_free(self) -> None:
        """A complete folder is only read, so it may be read-only."""
        if self._has_results():
            self._check_contents()
        else:
            super()._check_free()

    def _stored_results(self) -> Results | None:
        return on_main(lambda: load_results(self.path) if self._has_results() else None)

    def _has_results(self) -> bool:
        return os.path.exists(self.path / RESULTS)  # noqa: PTH110 - a name that is too long must not raise here

    @property
    def _temporary_folder(self) -> Path:
        """The subfolder that is deleted once the job is complete."""
        return self.path / CHECKPOINTS

    def _claimed_for_work(self, inputs: Mapping[str, Any]) -> AbstractContextManager[None]:
        return self.claimed(inputs, precision=precision_of(self.dtype))

    def _finish(self, results: Results) -> None:
        on_main(lambda: results.save(self.path / RESULTS))

    def _check_finished(self, results: Results, inputs: Mapping[str, Any]) -> None:
        recorded = on_main(lambda: recorded_inputs(results, self.path))
        comparable = {key: value for key, value in recorded.items() if key in inputs}
        self.refuse_changed(comparable, inputs)


def _prepare_and_stamp(prepare: Callable[[], PreparedJob], stamps: FileStamps) -> PreparedJob:
    with recording_reads() as paths:
        job = prepare()
    on_main(lambda: stamps.add(paths))
    return job


class EvaluationFolder(ResultsFolder):
    """The folder of `eval`, which keeps its settings in `eval.json`."""

    def __init__(self, output: str | Path, settings: Section, resume: bool, precision: Precision = "auto") -> None:
        check_launch()
        values = settings.model_dump(mode="json")
        text = json.dumps(values, indent=2) + "\n"
        read_settings = partial(load_stored_settings, type(settings))
        super().__init__(output, EVALUATION_SETTINGS, text, resume, read_settings, values)
        self.precision = precision
        self.label_judge = values.get("label_judge")


def with_begun_judge(settings: Settings, output: str | Path) -> Settings:
    """Return the settings with which to resume an evaluation: the judge `auto` becomes the one that it began with."""
    stored_path = Path(output).expanduser() / EVALUATION_SETTINGS
    if dict(settings)["judge"] != AUTO or not on_main(stored_path.is_file):
        return settings
    stored_values = on_main(lambda: json.loads(stored_path.read_bytes()))
    return settings.model_copy(update={"judge": stored_values.get("judge", AUTO)})


class RecipeFolder(ResultsFolder):
    """The folder of a run or an export, which keeps its settings in `recipe.yaml`.

    Its `recipe` is the one to run: it always has a seed, and on resuming it has the choices that the run began with.
    """

    tracker: Tracker  # It exists only while `complete` calls its job.

    def __init__(self, recipe: Recipe, resume: bool) -> None:
        check_launch()
        stored_path = Path(recipe.output).expanduser() / RECIPE
        if resume and on_main(stored_path.is_file):
            recipe = fill_from_stored_recipe(recipe, stored_path)
            if recipe.judge == AUTO:
                recipe = recipe.model_copy(update={"judge": load_recipe(stored_path).judge})
        if recipe.seed is None:
            recipe = recipe.model_copy(update={"seed": on_main(lambda: _stored_or_new_seed(stored_path))})
        self.recipe = recipe
        self.precision = recipe.model.precision
        self.label_judge = recipe.eval.label_judge
        super().__init__(recipe.output, RECIPE, recipe.to_yaml(), resume, _read_fixed_settings, _fixed_settings(recipe))

    @property
    def _temporary_folder(self) -> Path:
        """A run keeps its last training checkpoint."""
        return self.work

    @contextmanager
    def _claimed_for_work(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        # W&B starts first, so that a failure to log in leaves no folder.
        config = self.recipe.for_sharing().flat()
        with tracking(self.path, self.recipe.wandb, config, self.choice("wandb_run")) as tracker:
            self.tracker = tracker
            with self.claimed(inputs, precision=precision_of(self.dtype), wandb_run=tracker.run_id):
                on_main(self._record_memory_settings)
                on_main(lambda: restart_penalty_rounds(self.recipe, self.path))
                yield

    def _record_memory_settings(self) -> None:
        """Write the recipe again if the run resumes with other memory settings than it had.

        One of an earlier format stays as it is, since its format tells which defaults the run began with.
        """
        if has_earlier_format(self.path / RECIPE):
            return
        stored = load_stored_recipe(self.path / RECIPE)
        if _memory_settings(stored) != _memory_settings(self.recipe):
            write_text(self.path / RECIPE, self.recipe.to_yaml())

    def _finish(self, results: Results) -> None:
        super()._finish(results)
        self.tracker.finish(headline_figures(results), curve_table(results.curve), bool(results.rejected))

    def _check_finished(self, results: Results, inputs: Mapping[str, Any]) -> None:
        """Also check that the checkpoint on disk is still the one that was measured."""
        if results.rejected:  # The user may well have deleted it.
            has_checkpoint = on_main((self.path / results.checkpoint).is_dir)
        else:
            has_checkpoint = results.systems[TUNED].get("weights") == results.checkpoint
        if has_checkpoint:
            inputs = {**inputs, **checkpoint_inputs(self.path, results)}
        super()._check_finished(results, inputs)


def _stored_or_new_seed(recipe_path: Path) -> int | None:
    if recipe_path.is_file():
        return load_recipe(recipe_path).seed
    return secrets.randbelow(2**31)


def _memory_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that change a step's memory and not its gradient."""
    endings = (".microbatch", ".gradient_checkpointing")
    return {key: value for key, value in recipe.flat().items() if key.endswith(endings)}


def _fixed_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that must stay the same for a run to resume.

    The folder may have moved, and a run that ran out of memory may go on with other memory settings.
    """
    settings = {"the order of stages": [stage.name for stage in recipe.stages]} | recipe.flat()
    for key in ("output", *_memory_settings(recipe)):
        del settings[key]
    return settings


def _read_fixed_settings(recipe_path: Path) -> dict[str, Any]:
    return _fixed_settings(load_stored_recipe(recipe_path))
