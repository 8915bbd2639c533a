"""recipe -> data -> train, stage by stage -> fit to budget -> export -> evaluate."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from detox.console import note
from detox.data.settings import DataSettings
from detox.evaluation.budget import choose_strength, fit_to_budget
from detox.evaluation.evaluate import evaluate_models
from detox.evaluation.results import BASE, RESULTS, TUNED, Budget, Results, Row, load_results
from detox.evaluation.settings import EvalSettings
from detox.folders import CHECKPOINTS, Record, check_folder, holding
from detox.hardware import Precision, check_launch, on_main
from detox.models.update import Update
from detox.preflight import Job, prepare_evaluation, prepare_run
from detox.recipe import Recipe
from detox.reporting.verdict import curve_table, headline_figures
from detox.resuming import (
    EVAL,
    RECIPE,
    check_evaluation,
    evaluation_inputs,
    precision_of,
    run_inputs,
    settled_dtype,
    settled_recipe,
)
from detox.settings import validate
from detox.training.checks import new_tokens
from detox.training.loop import Trainer
from detox.training.tracking import Tracker, tracking

_WORK = Path(CHECKPOINTS, "work")  # the finished pieces of the search and the evaluation


def run(recipe: Recipe, *, resume: bool = False) -> Results:
    """Train, fit to the budget, export and evaluate, leaving everything in `recipe.output`.

    With `resume`, go on from whatever that folder holds.
    """
    check_launch()
    folder = Path(recipe.output).expanduser()
    on_main(lambda: check_folder(folder, RECIPE, resume))
    recipe = on_main(lambda: settled_recipe(recipe, folder))
    if on_main((folder / RESULTS).exists):
        return _finished(folder, _WORK)
    seed, model, record = recipe.seed or 0, recipe.model, Record(folder)
    dtype = settled_dtype(model.precision, folder)
    base, job = prepare_run(recipe)
    inputs, tokens = run_inputs(base, job), new_tokens(job.stages)
    update = Update(base, model.lora, dtype, seed, tokens=tokens, checkpointing=model.gradient_checkpointing)
    # The last stage with attribute tokens is evaluated too, unless it is itself what is exported.
    dials = [f"stages/{stage.name}" for stage, method in job.stages if method.needs().tokens][-1:]
    as_trained = str(folder / dials.pop()) if job.stages[-1][1].needs().tokens else None
    with (
        tracking(folder, recipe.wandb, recipe.flat(), record.read().get("wandb_run")) as tracker,
        holding(folder, RECIPE, recipe.to_yaml(), resume),
    ):
        on_main(lambda: settled_recipe(recipe, folder))  # another job may have begun here meanwhile
        record.settle(inputs, precision=precision_of(dtype), wandb_run=tracker.run_id)
        seconds = _train(update, job, dtype, tracker, folder, seed)
        strength, curve = _fit_to_budget(update, job, recipe, dtype, folder, as_trained)
        _export(update, strength, folder, job.test.opening, bool(as_trained))
        del base, update  # what is evaluated is what was written to disk
        models = {BASE: model.name, **{name: str(folder / name) for name in dials}, TUNED: str(folder / "model")}
        results = evaluate_models(models, job.test, job.judges, dtype, folder, folder / _WORK)

        results.recipe, results.curve = recipe.model_dump(mode="json"), curve
        results.budget = Budget(perplexity=limit, strength=strength) if (limit := recipe.budget.perplexity) else None
        results.systems[TUNED] |= {"weights": "model", "strength": strength, "training_seconds": round(seconds)}
        for name in dials:
            results.systems[name] |= {"weights": name, "strength": 1.0}
        results.data |= {"prompts": recipe.eval.prompts or recipe.data.rtp, "left_training": job.left_training}
        results.environment["seeds"]["train"] = seed
        _save(results, folder, _WORK)
        tracker.finish(headline_figures(results), curve_table(curve))
    return results


def _train(update: Update, job: Job, dtype: torch.dtype, tracker: Tracker, folder: Path, seed: int) -> float:
    trainer = Trainer(update, job.judges[0], job.training, dtype, tracker, folder, seed)
    for stage, method in job.stages:
        trainer.train(stage, method)
    tracker.accelerator.free_memory()
    return trainer.position.seconds


def _fit_to_budget(
    update: Update, job: Job, recipe: Recipe, dtype: torch.dtype, folder: Path, as_trained: str | None
) -> tuple[float, list[Row]]:
    budget = recipe.budget
    if job.validation is None or budget.perplexity is None:
        return 1.0, []
    curve = fit_to_budget(
        update, job.validation, job.judges[0], budget, budget.perplexity, dtype, folder / _WORK, as_trained
    )
    return 1.0 if as_trained else choose_strength(curve), curve


def _export(update: Update, strength: float, folder: Path, text: str, with_tokens: bool) -> None:
    if not on_main((folder / "model").exists):
        update.export(folder / "model", strength, with_tokens)
    if with_tokens:
        return  # an adapter cannot hold a larger vocabulary
    if update.is_lora and not on_main((folder / "adapter").exists):
        update.save(folder / "adapter", strength)
    if (dtype := update.base.stored_dtype) != torch.float32:
        error = update.rounding_error(folder / "model", strength, text)
        note(f"Rounding the merged weights to {dtype} moved log-probabilities by {error:.4f} on average.")


def _save(results: Results, folder: Path, spent: Path) -> None:
    """The results go last: a folder that has them is complete, and no longer needs what is in `spent`."""
    on_main(lambda: results.save(folder / RESULTS))
    on_main(lambda: shutil.rmtree(folder / spent, ignore_errors=True))


def _finished(folder: Path, spent: Path) -> Results:
    note(f"{folder} is complete already.")
    on_main(lambda: shutil.rmtree(folder / spent, ignore_errors=True))
    return on_main(lambda: load_results(folder))


def evaluate(
    model: str,
    prompts: str,
    output: str | Path,
    *,
    baseline: str | None = None,
    judge: str = "builtin",
    neutral: str | None = None,
    neutral_column: str | None = None,
    words: tuple[str, ...] = (),
    precision: Precision = "auto",
    chat: bool | None = None,
    resume: bool = False,
    **settings: Any,
) -> Results:
    """Evaluate any model, alone (as `model`) or against a baseline (as `tuned` and `base`).

    `settings` are the keys of a recipe's `eval` block, with the same defaults.
    """
    check_launch()
    folder, models = Path(output).expanduser(), {BASE: baseline, TUNED: model} if baseline else {"model": model}
    on_main(lambda: check_folder(folder, EVAL, resume))
    data = DataSettings(rtp=prompts, neutral=neutral, neutral_column=neutral_column, words=words)
    checked = validate(EvalSettings, settings, "eval")
    asked = checked.model_dump(mode="json") | {"model": model, "baseline": baseline, "prompts": prompts}
    asked |= data.model_dump(mode="json", include={"neutral", "neutral_column", "words"})
    asked |= {"judge": judge, "precision": precision, "chat": chat}
    on_main(lambda: check_evaluation(asked, folder))
    if on_main((folder / RESULTS).exists):
        return _finished(folder, Path(CHECKPOINTS))
    suite, judges = prepare_evaluation(list(models.values()), data, checked, judge, chat)
    dtype = settled_dtype(precision, folder)
    with holding(folder, EVAL, json.dumps(asked, indent=2) + "\n", resume):
        on_main(lambda: check_evaluation(asked, folder))  # another job may have begun here meanwhile
        Record(folder).settle(evaluation_inputs(suite, judges), precision=precision_of(dtype))
        results = evaluate_models(models, suite, judges, dtype, folder, folder / _WORK)
        results.data["prompts"] = prompts
        _save(results, folder, Path(CHECKPOINTS))
    return results
