"""The folders of the jobs that end in results: what makes one complete, and when its results may be used again."""

import json
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from detox.jobs.settings import EvaluateSettings, RescoreSettings
from detox.judges.settings import AUTO
from detox.reporting.logged import curve_table, headline_figures
from detox.results.stored import RESULTS, TUNED, Results, load_results
from detox.runs.hashes import export_inputs, recorded_inputs, renewed_judges
from detox.runs.migrations import load_stored_recipe, with_stored_defaults
from detox.runs.recipe import Recipe, load_recipe
from detox.runtime.console import note
from detox.runtime.device import Precision, compute_dtype, precision_of
from detox.runtime.files import write_text
from detox.runtime.job_folder import CHECKPOINTS, JobFolder
from detox.runtime.processes import check_launch, on_main
from detox.runtime.settings import Section
from detox.training.tracking import Tracker, tracking

RECIPE, EVAL = "recipe.yaml", "eval.json"
S = TypeVar("S", EvaluateSettings, RescoreSettings)


class ResultsFolder(JobFolder):
    """The results are written last, so a folder that has them is complete."""

    precision: Precision = "auto"
    label_judge: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The one that the job began with, though this machine might choose another."""
        return compute_dtype(self.choice("precision", self.precision))

    def complete(self, inputs: Mapping[str, Any], job: Callable[[], Results]) -> Results:
        """Do the job, or what is left of it. Finished results are returned only if `inputs` are still theirs."""
        if on_main((self.path / RESULTS).exists):
            results = on_main(lambda: load_results(self.path))
            self._check_finished(results, inputs)
            note(f"{self.path} is complete already.")
        else:
            with self._working(inputs):
                results = job()
                self._finish(results)
        on_main(lambda: shutil.rmtree(self._spent, ignore_errors=True))
        return results

    def refuse_changed(self, recorded: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """A newer version of a shipped judge is no reason to refuse, since the user cannot restore the old one."""
        renewed = renewed_judges(recorded, inputs, self.label_judge)
        excused = {key for keys in renewed.values() for key in keys}
        super().refuse_changed({key: value for key, value in recorded.items() if key not in excused}, inputs)
        if renewed:
            is_complete = (self.path / RESULTS).exists()
            outcome = "Its figures are by that version." if is_complete else "It goes on with today's."
            note(f"{self.path} began with an earlier version of {', '.join(renewed)}. {outcome}")

    @property
    def _spent(self) -> Path:
        """What a complete folder no longer needs."""
        return self.path / CHECKPOINTS

    def _working(self, inputs: Mapping[str, Any]) -> Any:
        return self.claimed(inputs, precision=precision_of(self.dtype))

    def _finish(self, results: Results) -> None:
        on_main(lambda: results.save(self.path / RESULTS))

    def _check_finished(self, results: Results, inputs: Mapping[str, Any]) -> None:
        recorded = on_main(lambda: recorded_inputs(results, self.path))
        self.refuse_changed({key: value for key, value in recorded.items() if key in inputs}, inputs)


class EvaluationFolder(ResultsFolder):
    def __init__(self, output: str | Path, settings: Section, resume: bool, precision: Precision = "auto") -> None:
        check_launch()
        values = settings.model_dump(mode="json")
        defaults = json.loads(
            json.dumps({key: field.default for key, field in type(settings).model_fields.items()}, default=str)
        )

        def read(path: Path) -> dict[str, Any]:
            return defaults | json.loads(path.read_bytes())

        super().__init__(output, EVAL, json.dumps(values, indent=2) + "\n", resume, read, values)
        self.precision, self.label_judge = precision, values.get("label_judge")


def with_begun_judge(settings: S, output: str | Path) -> S:
    """For resuming an evaluation: `auto` is whichever judge it began with."""
    stored = Path(output).expanduser() / EVAL
    if settings.judge != AUTO or not on_main(stored.is_file):
        return settings
    return settings.model_copy(update={"judge": on_main(lambda: json.loads(stored.read_bytes()).get("judge", AUTO))})


class RecipeFolder(ResultsFolder):
    """Of a run or an export. Its `recipe` has a seed, which is drawn now or read back. The folder may have moved."""

    tracker: Tracker

    def __init__(self, recipe: Recipe, resume: bool) -> None:
        check_launch()
        stored = Path(recipe.output).expanduser() / RECIPE
        if resume and on_main(stored.is_file):
            recipe = with_stored_defaults(recipe, stored)
            if recipe.judge == AUTO:  # which is then the one that the run began with
                recipe = recipe.model_copy(update={"judge": load_recipe(stored).judge})
        if recipe.seed is None:
            recipe = recipe.model_copy(update={"seed": on_main(lambda: _seed_in(Path(recipe.output).expanduser()))})
        self.recipe, self.precision, self.label_judge = recipe, recipe.model.precision, recipe.eval.label_judge
        super().__init__(
            recipe.output,
            RECIPE,
            recipe.to_yaml(),
            resume,
            lambda path: _compared(load_stored_recipe(path)),
            _compared(recipe),
        )

    @property
    def _spent(self) -> Path:
        return self.work

    @contextmanager
    def _working(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """W&B starts first, so that a failure to log in leaves no folder."""
        with (
            tracking(self.path, self.recipe.wandb, self.recipe.flat(), self.choice("wandb_run")) as self.tracker,
            self.claimed(inputs, precision=precision_of(self.dtype), wandb_run=self.tracker.run_id),
        ):
            on_main(self._record_memory_settings)
            yield

    def _record_memory_settings(self) -> None:
        """The stored recipe gets the settings that a resumed run goes on with."""
        if _memory_settings(load_stored_recipe(self.path / RECIPE)) != _memory_settings(self.recipe):
            write_text(self.path / RECIPE, self.recipe.to_yaml())

    def _finish(self, results: Results) -> None:
        super()._finish(results)
        self.tracker.finish(headline_figures(results), curve_table(results.curve), bool(results.rejected))

    def _check_finished(self, results: Results, inputs: Mapping[str, Any]) -> None:
        has_model = results.systems[TUNED].get("weights") == results.checkpoint
        if results.rejected:  # and so may well have been deleted
            has_model = on_main((self.path / results.checkpoint).is_dir)
        super()._check_finished(results, {**inputs, **(export_inputs(self.path, results) if has_model else {})})


def _seed_in(folder: Path) -> int | None:
    return load_recipe(folder / RECIPE).seed if (folder / RECIPE).is_file() else secrets.randbelow(2**31)


def _memory_settings(recipe: Recipe) -> dict[str, Any]:
    """These change a step's memory and not its gradient, so a run that ran out of memory may resume with others."""
    names = (".microbatch", ".gradient_checkpointing")
    return {key: value for key, value in recipe.flat().items() if key.endswith(names)}


def _compared(recipe: Recipe) -> dict[str, Any]:
    free = dict.fromkeys(["output", *_memory_settings(recipe)])
    return {"the order of stages": [stage.name for stage in recipe.stages]} | recipe.flat() | free
