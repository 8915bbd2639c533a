"""The steps of a run. An export takes the same ones, less the first."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from detox.data.trained import add_trained
from detox.evaluation.budget import best_inside_budget, fit_to_budget
from detox.evaluation.evaluate import build_results, measure_systems, plan_systems
from detox.evaluation.results import BASE, REPORT, TUNED, Budget, Results
from detox.evaluation.rows import CurvePoint, System
from detox.generation.local import LocalSampler
from detox.jobs.folders import RecipeFolder, ResultsFolder
from detox.jobs.hashes import model_inputs
from detox.jobs.preparation import Run
from detox.jobs.training_data import trained_prompts
from detox.models.loading import for_sampling, load_model
from detox.models.update import Update
from detox.reporting.card import model_card
from detox.reporting.page import report_page
from detox.runtime.console import note
from detox.runtime.files import atomic_write, write_text
from detox.runtime.job_folder import TRAINING_LOG
from detox.runtime.processes import on_main
from detox.training.loop import Trainer


class Fit(NamedTuple):
    strength: float
    curve: list[CurvePoint]


def train_stages(job: Run, folder: RecipeFolder) -> float:
    """Returns the seconds that training took."""
    job.training.trains_on(prompt.text for prompt in job.training.prompts)
    on_main(lambda: add_trained(folder.path, job.training.trained | trained_prompts(job.recipe.model.name)))
    trainer = Trainer(job.update, job.judges[0], job.training, job.dtype, folder.tracker, folder.path, job.seed)
    for stage, method in job.stages:
        trainer.train(stage, method)
    folder.tracker.accelerator.free_memory()
    return trainer.position.seconds


def blended(update: Update, strength: float, dtype: torch.dtype) -> LocalSampler:
    """Rounded through the checkpoint's dtype, as the export will be."""
    model = for_sampling(update.blend(update.base.stored_dtype, strength), dtype)
    return LocalSampler(replace(update.base, model=model))


def search_strength(job: Run, folder: RecipeFolder) -> Fit:
    """No strength can scale attribute tokens, so a recipe that ends in them is only measured, as it was trained."""
    if job.validation is None:
        return Fit(1.0, [])

    def model_at(strength: float, dtype: torch.dtype) -> LocalSampler:
        if not (job.ends_in_tokens and strength):
            return blended(job.update, strength, dtype)
        trained = load_model(str(folder.path / job.attribute_stages[-1]), job.test.chat)
        return LocalSampler(replace(trained, model=for_sampling(trained.model, dtype)))

    can_scale = not job.ends_in_tokens
    curve = fit_to_budget(model_at, job.validation, job.judges[0], job.recipe.budget, job.dtype, folder.work, can_scale)
    return Fit(best_inside_budget(curve).strength if can_scale else 1.0, curve)


def export_model(job: Run, fit: Fit, folder: RecipeFolder) -> None:
    """Write `model/` and `adapter/`, and let go of the weights: what is evaluated is read back from disk."""
    update, path = job.update, folder.path
    if not on_main((path / "model").exists):
        update.export(path / "model", fit.strength, job.ends_in_tokens)
    if not job.ends_in_tokens:  # an adapter cannot hold a larger vocabulary
        if update.is_lora and not on_main((path / "adapter").exists):
            update.save(path / "adapter", fit.strength)
        if (stored := update.base.stored_dtype) != torch.float32:
            error = update.rounding_error(path / "model", fit.strength, job.some_text)
            note(f"Rounding the merged weights to {stored} moved log-probabilities by {error:.4f} on average.")
    del job.update


def evaluate_export(job: Run, fit: Fit, folder: RecipeFolder, seconds: float) -> Results:
    """The last stage with attribute tokens is evaluated too, unless it is itself what was exported."""
    recipe, stages = job.recipe, [] if job.ends_in_tokens else job.attribute_stages[-1:]
    models = {BASE: recipe.model.name, **{name: str(folder.path / name) for name in stages}}
    plans = plan_systems(models | {TUNED: str(folder.path / "model")}, job.test.settings.guard)
    measured = measure_systems(plans, job.test, job.judges, job.dtype, folder.path, folder.work)
    for name in plans.keys() - {BASE}:  # a run's own weights are named from its folder, which may move
        measured.systems[name] |= (
            System(weights=name, strength=1.0) if name in stages else System(weights="model", strength=fit.strength)
        )
    measured.systems[TUNED]["training_seconds"] = round(seconds)
    measured.environment["seeds"]["train"] = job.seed
    limits = recipe.budget
    return build_results(
        measured,
        job.notes,
        model_inputs(measured.identities) | job.inputs,
        recipe.model_dump(mode="json"),
        Budget(perplexity=limits.perplexity, retention=limits.retention, strength=fit.strength)
        if limits.perplexity
        else None,
        fit.curve,
    )


def write_reports(results: Results, folder: ResultsFolder) -> None:
    """The report and, where the folder has a checkpoint, its card."""
    if isinstance(folder, RecipeFolder):
        on_main(lambda: write_text(folder.path / "model" / "README.md", model_card(results)))
    on_main(lambda: write_text(folder.path / REPORT, report_page(results, folder.path)))


def copy_log(source: Path, folder: Path) -> None:
    """A folder made from a run has its training log too, for the report."""
    if (source / TRAINING_LOG).is_file():
        with atomic_write(folder / TRAINING_LOG) as scratch:
            shutil.copyfile(source / TRAINING_LOG, scratch)
