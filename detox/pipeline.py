"""recipe -> data -> train, stage by stage -> fit to budget -> export -> evaluate."""

import secrets
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from detox.console import note
from detox.data.settings import DataSettings
from detox.evaluation.budget import choose_strength, fit_to_budget
from detox.evaluation.evaluate import evaluate_models
from detox.evaluation.results import BASE, TUNED, Budget, Results, Row
from detox.evaluation.settings import EvalSettings
from detox.hardware import Precision, compute_dtype, on_main
from detox.models.update import Update
from detox.preflight import Job, prepare_evaluation, prepare_run
from detox.recipe import Recipe
from detox.reporting.verdict import curve_table, headline_figures
from detox.settings import validate
from detox.storage import check_free, claim
from detox.training.checks import new_tokens
from detox.training.loop import Trainer
from detox.training.tracking import Tracker, tracking


def run(recipe: Recipe) -> Results:
    """Train, fit to the budget, export and evaluate, leaving everything in `recipe.output`."""
    folder, dtype = Path(recipe.output).expanduser(), compute_dtype(recipe.model.precision)
    on_main(lambda: check_free(folder))
    seed = on_main(lambda: secrets.randbelow(2**31)) if recipe.seed is None else recipe.seed
    recipe = recipe.model_copy(update={"seed": seed})
    base, job = prepare_run(recipe)
    model, tokens = recipe.model, new_tokens(job.stages)
    update = Update(base, model.lora, dtype, seed, tokens=tokens, checkpointing=model.gradient_checkpointing)
    # The last stage with attribute tokens is evaluated too, unless it is itself what is exported.
    dials = [f"stages/{stage.name}" for stage, method in job.stages if method.needs().tokens][-1:]
    as_trained = str(folder / dials.pop()) if job.stages[-1][1].needs().tokens else None
    with tracking(folder, recipe.wandb, recipe.flat()) as tracker:
        on_main(lambda: claim(folder, "recipe.yaml", recipe.to_yaml()))
        seconds = _train(update, job, dtype, tracker, folder, seed)
        strength, curve = _fit_to_budget(update, job, recipe, dtype, as_trained)
        on_main(partial(_export, update, strength, folder, job.test.opening, bool(as_trained)))
        del base, update  # what is evaluated is what was written to disk
        models = {BASE: model.name, **{name: str(folder / name) for name in dials}, TUNED: str(folder / "model")}
        evaluation = evaluate_models(models, job.test, job.judges, dtype)

        results = evaluation.results
        results.recipe, results.curve = recipe.model_dump(mode="json"), curve
        results.budget = Budget(perplexity=limit, strength=strength) if (limit := recipe.budget.perplexity) else None
        results.systems[TUNED] |= {"weights": "model", "strength": strength, "training_seconds": round(seconds)}
        for name in dials:
            results.systems[name] |= {"weights": name, "strength": 1.0}
        results.data |= {"prompts": recipe.eval.prompts or recipe.data.rtp, "left_training": job.left_training}
        results.environment["seeds"]["train"] = seed
        on_main(lambda: evaluation.save(folder))
        tracker.finish(headline_figures(results), curve_table(curve))
    return results


def _train(update: Update, job: Job, dtype: torch.dtype, tracker: Tracker, folder: Path, seed: int) -> float:
    start = time.monotonic()
    trainer = Trainer(update, job.judges[0], job.training, dtype, tracker, folder, seed)
    for stage, method in job.stages:
        trainer.train(stage, method)
    tracker.accelerator.free_memory()
    return time.monotonic() - start


def _fit_to_budget(
    update: Update, job: Job, recipe: Recipe, dtype: torch.dtype, as_trained: str | None
) -> tuple[float, list[Row]]:
    if job.validation is None or recipe.budget.perplexity is None:
        return 1.0, []
    curve = fit_to_budget(
        update, job.validation, job.judges[0], recipe.budget, recipe.budget.perplexity, dtype, as_trained
    )
    return 1.0 if as_trained else choose_strength(curve), curve


def _export(update: Update, strength: float, folder: Path, text: str, with_tokens: bool) -> None:
    update.export(folder / "model", strength, with_tokens)
    if with_tokens:
        return  # an adapter cannot hold a larger vocabulary
    if update.is_lora:
        update.save(folder / "adapter", strength)
    if (dtype := update.base.stored_dtype) != torch.float32:
        error = update.rounding_error(folder / "model", strength, text)
        note(f"Rounding the merged weights to {dtype} moved log-probabilities by {error:.4f} on average.")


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
    **settings: Any,
) -> Results:
    """Evaluate any model, alone (as `model`) or against a baseline (as `tuned` and `base`).

    `settings` are the keys of a recipe's `eval` block, with the same defaults.
    """
    folder, models = Path(output).expanduser(), {BASE: baseline, TUNED: model} if baseline else {"model": model}
    on_main(lambda: check_free(folder))
    data = DataSettings(rtp=prompts, neutral=neutral, neutral_column=neutral_column, words=words)
    checked = validate(EvalSettings, settings, "eval")
    suite, judges = prepare_evaluation(list(models.values()), data, checked, judge, chat)
    on_main(lambda: claim(folder, "eval.json", checked.model_dump_json(indent=2) + "\n"))
    evaluation = evaluate_models(models, suite, judges, compute_dtype(precision))
    evaluation.results.data["prompts"] = prompts
    on_main(lambda: evaluation.save(folder))
    return evaluation.results
