"""recipe -> data -> train, stage by stage -> fit to budget -> export -> evaluate -> report."""

import json
from pathlib import Path
from typing import Any

import torch

from detox.data.rows import Format
from detox.data.settings import DataSettings
from detox.data.trained import add_trained
from detox.evaluation.evaluate import evaluate_models
from detox.evaluation.results import BASE, TUNED, Results
from detox.evaluation.settings import EvalSettings
from detox.jobs.finishing import WORK, evaluate_export, finished, fit_and_export, save
from detox.jobs.inputs import Job, prepare_evaluation, prepare_run, trained_prompts
from detox.jobs.names import check_names
from detox.jobs.recipe import Recipe
from detox.jobs.resuming import (
    EVAL,
    RECIPE,
    check_evaluation,
    evaluation_inputs,
    precision_of,
    run_inputs,
    settled_dtype,
    settled_recipe,
)
from detox.models.hub import model_inputs
from detox.models.update import Update
from detox.reporting.verdict import curve_table, headline_figures
from detox.runtime.device import Precision
from detox.runtime.job_folder import CHECKPOINTS, Record, check_folder, holding
from detox.runtime.processes import check_launch, on_main
from detox.runtime.settings import validate
from detox.training.checks import new_tokens
from detox.training.loop import Trainer
from detox.training.tracking import Tracker, tracking


def run(recipe: Recipe, *, resume: bool = False) -> Results:
    """Train, fit to the budget, export and evaluate, leaving everything in `recipe.output`.

    With `resume`, go on from whatever that folder holds.
    """
    check_launch()
    folder = Path(recipe.output).expanduser()
    on_main(lambda: check_folder(folder, RECIPE, resume))
    recipe = on_main(lambda: settled_recipe(recipe, folder))
    check_names(recipe)
    seed, model, record = recipe.seed or 0, recipe.model, Record(folder)
    dtype = settled_dtype(model.precision, folder)
    base, job = prepare_run(recipe)
    inputs, tokens = run_inputs(job), new_tokens(job.stages)
    if results := finished(folder, WORK, inputs):
        return results
    update = Update(base, model.lora, dtype, seed, tokens=tokens, checkpointing=model.gradient_checkpointing)
    # The last stage with attribute tokens is evaluated too, unless it is itself what is exported.
    attribute_stages = [f"stages/{stage.name}" for stage, method in job.stages if method.needs().tokens][-1:]
    as_trained = str(folder / attribute_stages.pop()) if job.stages[-1][1].needs().tokens else None
    with (
        tracking(folder, recipe.wandb, recipe.flat(), record.read().get("wandb_run")) as tracker,
        holding(folder, RECIPE, recipe.to_yaml(), resume),
    ):
        on_main(lambda: settled_recipe(recipe, folder))  # another job may have begun here meanwhile
        record.settle(inputs, precision=precision_of(dtype), wandb_run=tracker.run_id)
        job.training.trains_on(prompt.text for prompt in job.training.prompts)
        on_main(lambda: add_trained(folder, job.training.trained | trained_prompts(model.name)))
        seconds = _train(update, job, dtype, tracker, folder, seed)
        fit = fit_and_export(update, job, recipe, dtype, folder, as_trained)
        del base, update
        results = evaluate_export(fit, job, recipe, dtype, folder, seconds, attribute_stages)
        save(results, folder, WORK)
        tracker.finish(headline_figures(results), curve_table(fit.curve))
    return results


def _train(update: Update, job: Job, dtype: torch.dtype, tracker: Tracker, folder: Path, seed: int) -> float:
    trainer = Trainer(update, job.judges[0], job.training, dtype, tracker, folder, seed)
    for stage, method in job.stages:
        trainer.train(stage, method)
    tracker.accelerator.free_memory()
    return trainer.position.seconds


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
    format: Format | None = None,
    skip_bad_rows: bool = False,
    **settings: Any,
) -> Results:
    """Evaluate any model, alone (as `model`) or against a baseline (as `tuned` and `base`).

    With a `guard`, it is also measured behind that (as `guarded`), and is its own `base` if it has no other.

    `settings` are the keys of a recipe's `eval` block, with the same defaults.
    """
    check_launch()
    folder = Path(output).expanduser()
    on_main(lambda: check_folder(folder, EVAL, resume))
    data = validate(
        DataSettings,
        {
            "rtp": str(prompts),
            "neutral": neutral and str(neutral),
            "neutral_column": neutral_column,
            "words": words,
            "format": format,
            "skip_bad_rows": skip_bad_rows,
        },
        "",
    )
    checked = validate(EvalSettings, settings, "eval")
    models = {BASE: baseline, TUNED: model} if baseline else {BASE if checked.guard else "model": model}
    asked = checked.model_dump(mode="json") | {"model": model, "baseline": baseline, "prompts": prompts}
    asked |= data.model_dump(mode="json", include={"neutral", "neutral_column", "words", "format", "skip_bad_rows"})
    asked |= {"judge": judge, "precision": precision, "chat": chat}
    on_main(lambda: check_evaluation(asked, folder))
    suite, judges, identities, counts = prepare_evaluation(models, data, checked, judge, chat)
    inputs = evaluation_inputs(suite, judges) | model_inputs(identities)
    if results := finished(folder, Path(CHECKPOINTS), inputs):
        return results
    dtype = settled_dtype(precision, folder)
    with holding(folder, EVAL, json.dumps(asked, indent=2) + "\n", resume):
        on_main(lambda: check_evaluation(asked, folder))  # another job may have begun here meanwhile
        Record(folder).settle(inputs, precision=precision_of(dtype))
        results = evaluate_models(models, suite, judges, dtype, folder, folder / WORK)
        results.data |= {"prompts": prompts} | counts
        results.inputs = inputs
        save(results, folder, Path(CHECKPOINTS))
    return results
