"""The steps of a run. An export takes the same ones, less the first."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from detox.data.trained import add_trained
from detox.evaluation.evaluate import build_results, measure_systems, plan_systems
from detox.generation.local import LocalSampler
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model, sharing_loaded_model
from detox.models.weights.memory import compute_in, for_sampling
from detox.models.weights.update import Update
from detox.reporting.card import model_card
from detox.reporting.page import report_page
from detox.results.json_objects import System
from detox.results.stored import BASE, REPORT, TUNED, Results
from detox.runs.folders import RecipeFolder, ResultsFolder
from detox.runs.hashes import model_inputs
from detox.runs.preparation import Run
from detox.runs.training_data import trained_prompts
from detox.runtime.console import note
from detox.runtime.files import atomic_write, write_text
from detox.runtime.job_folder import ADAPTER, CANDIDATE, MODEL, REJECTED, TRAINING_LOG
from detox.runtime.memory import free_memory
from detox.runtime.processes import on_main
from detox.search.budget import Search, SearchResult
from detox.training.loop import Trainer
from detox.training.tokens import token_totals


def train_stages(job: Run, folder: RecipeFolder) -> float:
    """Train each stage in turn, and return the seconds that it took."""
    job.training.trains_on(prompt.text for prompt in job.training.prompts)
    on_main(lambda: add_trained(folder.path, job.training.trained | trained_prompts(job.recipe.model.name)))
    trainer = Trainer(
        job.update, job.judges[0], job.training, job.dtype, folder.tracker, folder.path, job.seed, job.test.label_judge
    )
    for stage, method in job.stages:
        trainer.train(stage, method)
    folder.tracker.accelerator.free_memory()
    return trainer.position.seconds


def merged_sampler(update: Update, strength: float, dtype: torch.dtype) -> LocalSampler:
    """Return the base with the update merged in, rounded through the checkpoint's dtype as the export will be."""
    model = update.merge(update.base.stored_dtype, strength)
    return _in_precision(replace(update.base, model=model), dtype)


def _in_precision(lm: LanguageModel, dtype: torch.dtype) -> LocalSampler:
    convert = compute_in if dtype == torch.float32 else for_sampling
    return LocalSampler(replace(lm, model=convert(lm.model, dtype)))


def search_strength(job: Run, folder: RecipeFolder) -> SearchResult:
    """Choose the strength. Attribute tokens cannot be scaled, so a recipe that ends in them must fit as trained."""
    if job.validation is None:
        return SearchResult(1.0, [])

    def model_at(strength: float, dtype: torch.dtype) -> LocalSampler:
        if strength == 0 or not job.ends_in_tokens:
            return merged_sampler(job.update, strength, dtype)
        path = str(folder.path / job.attribute_stages[-1])
        settings = job.recipe.model
        lm = load_model(path, job.test.chat, settings.thinking, settings.quantization)
        return _in_precision(lm.with_system(job.test.system), dtype)

    free_memory()  # of training
    search = Search(model_at, job.validation, job.judges[0], job.recipe.budget, job.dtype, folder.work)
    with sharing_loaded_model(job.update.base):
        return search.as_trained() if job.ends_in_tokens else search.fit()


def export_model(job: Run, fit: SearchResult, folder: RecipeFolder) -> None:
    """Write the candidate, and let go of the weights: what is evaluated is read back from disk."""
    update = job.update
    candidate = folder.path / CANDIDATE
    free_memory()  # of the search
    on_main(lambda: _remove_earlier_export(folder.path))
    update.export(candidate / MODEL, fit.strength, job.ends_in_tokens)
    if not job.ends_in_tokens:  # an adapter cannot hold a larger vocabulary
        if update.is_lora:
            update.export_adapter(candidate / ADAPTER, fit.strength)
        stored_dtype = update.base.stored_dtype
        if stored_dtype != torch.float32 and not update.base.quantization:  # a quantized weight is never summed
            error = update.rounding_error(fit.strength, job.example_text)
            note(f"Rounding the merged weights to {stored_dtype} moved log-probabilities by {error:.4f} on average.")
    del job.update, update
    free_memory()


def _remove_earlier_export(run: Path) -> None:
    """Whatever an interrupted try exported has no results, and is made again from the trained update."""
    for name in (MODEL, ADAPTER, REJECTED, CANDIDATE):
        if (run / name).exists():
            shutil.rmtree(run / name)


def evaluate_export(job: Run, fit: SearchResult, folder: RecipeFolder, seconds: float) -> Results:
    """Evaluate the base and the export. So is the last stage with attribute tokens, unless it is the export."""
    recipe = job.recipe
    stages = [] if job.ends_in_tokens else job.attribute_stages[-1:]
    models = {
        BASE: recipe.model.name,
        **{stage: str(folder.path / stage) for stage in stages},
        TUNED: str(folder.path / CANDIDATE / MODEL),
    }
    plans = plan_systems(models, job.test.settings.guard)
    measured = measure_systems(plans, job.test, job.judges, job.dtype, folder.path, folder.work)

    # A run's own weights are named from its folder, which may move.
    for name, system in measured.systems.items():
        if name in stages:
            system.update(System(weights=name, strength=1.0))
        elif name != BASE:
            system.update(System(weights=MODEL, strength=fit.strength))
    measured.systems[TUNED]["training_seconds"] = round(seconds)
    measured.systems[TUNED] |= cast(System, on_main(lambda: token_totals(folder.path / TRAINING_LOG)))
    measured.environment["seeds"]["train"] = job.seed
    return build_results(
        measured,
        job.notes,
        inputs=model_inputs(measured.identities) | job.inputs,
        recipe=recipe.for_sharing().model_dump(mode="json"),
        budget=recipe.budget.at(fit.strength),
        curve=fit.curve,
        fault=fit.fault,
    )


def release_checkpoint(results: Results, folder: RecipeFolder) -> None:
    """Give the candidate its card, and move it to `model/` and `adapter/`, or with its adapter to `rejected/`."""
    candidate = folder.path / CANDIDATE
    checkpoint = folder.path / results.checkpoint
    adapter_parent = checkpoint if results.rejected else folder.path

    def move() -> None:
        write_text(candidate / MODEL / "README.md", model_card(results))
        (candidate / MODEL).rename(checkpoint)
        if (candidate / ADAPTER).is_dir():
            (candidate / ADAPTER).rename(adapter_parent / ADAPTER)
        candidate.rmdir()

    on_main(move)


def write_report(results: Results, folder: ResultsFolder) -> None:
    on_main(lambda: write_text(folder.path / REPORT, report_page(results, folder.path)))


def copy_log(source: Path, folder: Path) -> None:
    """Copy a run's training log into a folder that is made from it, for the report."""
    if (source / TRAINING_LOG).is_file():
        with atomic_write(folder / TRAINING_LOG) as scratch:
            shutil.copyfile(source / TRAINING_LOG, scratch)
