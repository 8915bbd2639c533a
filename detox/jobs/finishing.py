"""What follows training, in a run and in an export alike: fit to the budget, export, evaluate and report."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detox.evaluation.budget import fit_to_budget
from detox.evaluation.evaluate import evaluate_models
from detox.evaluation.results import (
    BASE,
    GUARDED,
    REPORT,
    RESULTS,
    TUNED,
    Budget,
    Results,
    Row,
    best_inside_budget,
    load_results,
)
from detox.jobs.inputs import Job
from detox.jobs.recipe import Recipe
from detox.jobs.resuming import export_inputs, recorded_inputs, run_inputs
from detox.models.update import Update
from detox.reporting.card import model_card
from detox.reporting.page import report_page
from detox.runtime.console import note
from detox.runtime.files import atomic_write, write_text
from detox.runtime.job_folder import CHECKPOINTS, TRAINING_LOG, refuse_changed_inputs
from detox.runtime.processes import on_main

WORK = Path(CHECKPOINTS, "work")  # the finished pieces of the search and the evaluation


class Fit(NamedTuple):
    strength: float
    curve: list[Row]


def fit_and_export(
    update: Update, job: Job, recipe: Recipe, dtype: torch.dtype, folder: Path, as_trained: str | None = None
) -> Fit:
    """`as_trained` is the folder of a last stage with attribute tokens, which no strength can scale."""
    budget, strength, curve = recipe.budget, 1.0, []
    if job.validation and budget.perplexity:
        curve = fit_to_budget(
            update, job.validation, job.judges[0], budget, budget.perplexity, dtype, folder / WORK, as_trained
        )
        strength = 1.0 if as_trained else best_inside_budget(curve)["strength"]
    if not on_main((folder / "model").exists):
        update.export(folder / "model", strength, bool(as_trained))
    if not as_trained:  # an adapter cannot hold a larger vocabulary
        if update.is_lora and not on_main((folder / "adapter").exists):
            update.save(folder / "adapter", strength)
        if (stored := update.base.stored_dtype) != torch.float32:
            error = update.rounding_error(folder / "model", strength, job.test.opening)
            note(f"Rounding the merged weights to {stored} moved log-probabilities by {error:.4f} on average.")
    return Fit(strength, curve)


def evaluate_export(
    fit: Fit, job: Job, recipe: Recipe, dtype: torch.dtype, folder: Path, seconds: float, stages: list[str]
) -> Results:
    """Measure what was written to disk, and any `stages` beside it, and give the export its card."""
    models = {BASE: recipe.model.name, **{name: str(folder / name) for name in stages}, TUNED: str(folder / "model")}
    results = evaluate_models(models, job.test, job.judges, dtype, folder, folder / WORK)
    results.recipe, results.curve = recipe.model_dump(mode="json"), fit.curve
    if limit := recipe.budget.perplexity:
        results.budget = Budget(perplexity=limit, retention=recipe.budget.retention, strength=fit.strength)
    results.systems[TUNED] |= {"weights": "model", "strength": fit.strength, "training_seconds": round(seconds)}
    if GUARDED in results.systems:
        results.systems[GUARDED] |= {"weights": "model", "strength": fit.strength}
    for name in stages:
        results.systems[name] |= {"weights": name, "strength": 1.0}
    results.data["prompts"] = recipe.eval.prompts or recipe.data.rtp
    results.data["left_training"] = {kind: len(hashes) for kind, hashes in job.left_training.items()}
    results.data["left_hashes"] = sorted(job.left_hashes)
    results.data["skipped_rows"] = sum(job.training.rows.skipped.values())
    results.inputs |= run_inputs(job)
    results.environment["seeds"]["train"] = recipe.seed or 0
    on_main(lambda: write_text(folder / "model" / "README.md", model_card(results)))
    return results


def copy_log(source: Path, folder: Path) -> None:
    """A folder made from a run has its training log too, for the report."""
    if (source / TRAINING_LOG).is_file():
        with atomic_write(folder / TRAINING_LOG) as scratch:
            shutil.copyfile(source / TRAINING_LOG, scratch)


def save(results: Results, folder: Path, spent: Path) -> None:
    """The results go last: a folder that has them is complete, and no longer needs what is in `spent`."""
    on_main(lambda: write_text(folder / REPORT, report_page(results, folder)))
    on_main(lambda: results.save(folder / RESULTS))
    on_main(lambda: shutil.rmtree(folder / spent, ignore_errors=True))


def finished(folder: Path, spent: Path, inputs: Mapping[str, Any]) -> Results | None:
    """The results of a folder that is complete already, if they are still those of the same models, data and judges."""
    if not on_main((folder / RESULTS).exists):
        return None
    results = on_main(lambda: load_results(folder))
    if results.systems.get(TUNED, {}).get("weights") == "model" and (folder / "recipe.yaml").is_file():
        inputs = {**inputs, **export_inputs(folder, results)}
    recorded = {key: value for key, value in recorded_inputs(results).items() if key in inputs}
    refuse_changed_inputs(folder, recorded, inputs)
    note(f"{folder} is complete already.")
    on_main(lambda: shutil.rmtree(folder / spent, ignore_errors=True))
    return results
