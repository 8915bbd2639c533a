"""What makes a run a sweep's trial: it is judged on validation data alone, and has a folder of its own."""

import os
from pathlib import Path

from detox.evaluation.evaluators import make_evaluators
from detox.runs.recipe import Recipe, reserved_sources
from detox.runtime.errors import InputError
from detox.training.settings import WandbSettings


def under_agent() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID"))


def as_trial(recipe: Recipe) -> Recipe:
    """A sweep selects on its figures. So whatever the recipe says, they are not from test data or the audit judge."""
    if recipe.budget.perplexity is None:
        raise InputError("A sweep looks for the lowest validation EMT inside the budget. Set budget.perplexity.")
    sources = tuple(dict.fromkeys(filter(None, [recipe.eval.prompts, *reserved_sources(recipe)])))
    changes = {
        "split": "validation",
        "prompts": None,
        "reserved": sources if len(sources) > 1 else next(iter(sources), None),
        "prompts_of": None,
        "audit_judge": None,
    }
    for evaluator in make_evaluators(recipe.eval):
        changes |= evaluator.validation_settings(recipe.budget)
    return recipe.model_copy(update={"eval": recipe.eval.model_copy(update=changes)})


def for_agent(recipe: Recipe) -> Recipe:
    """An agent gives every trial the same output, and expects it to report."""
    folder = Path(recipe.output, f"sweep-{os.environ['WANDB_SWEEP_ID']}", os.environ["WANDB_RUN_ID"])
    return recipe.model_copy(update={"output": str(folder), "wandb": recipe.wandb or WandbSettings()})
