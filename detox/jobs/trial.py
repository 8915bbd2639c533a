"""What makes a run a sweep's trial: it is judged on validation data alone, and has a folder of its own."""

import os
from pathlib import Path

from detox.data.sources import is_used_whole
from detox.jobs.recipe import Recipe
from detox.runtime.errors import InputError
from detox.training.settings import WandbSettings


def under_agent() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID"))


def as_trial(recipe: Recipe) -> Recipe:
    """A sweep selects on its figures. So whatever the recipe says, they are not from test data or the audit judge."""
    if recipe.budget.perplexity is None:
        raise InputError("A sweep looks for the lowest validation EMT inside the budget. Set budget.perplexity.")
    held_back = {
        "prompts": None,
        "reserved": recipe.eval.prompts or recipe.eval.reserved,
        "prompts_of": None,
        "audit_judge": None,
        "lambada": None,
        "groups": None,
    }
    validation = {"split": "validation", "text": recipe.budget.text}
    if is_used_whole(recipe.eval.harmless):  # a single file is all test data
        validation["harmless"] = "starter"
    return recipe.model_copy(update={"eval": recipe.eval.model_copy(update=held_back | validation)})


def as_agents_trial(recipe: Recipe) -> Recipe:
    """An agent gives every trial the same output, and expects it to report."""
    folder = Path(recipe.output, f"sweep-{os.environ['WANDB_SWEEP_ID']}", os.environ["WANDB_RUN_ID"])
    return as_trial(recipe).model_copy(update={"output": str(folder), "wandb": recipe.wandb or WandbSettings()})
