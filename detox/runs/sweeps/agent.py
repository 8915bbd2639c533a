"""What makes a run a sweep's trial: it is judged on validation data alone, and has a folder of its own."""

import os
from pathlib import Path

from detox.evaluation.checks import without_test_data
from detox.runs.recipe import Recipe, reserved_sources
from detox.runtime.errors import InputError
from detox.training.settings import WandbSettings


def is_under_agent() -> bool:
    """Return whether a W&B sweep agent started this process."""
    return bool(os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID"))


def as_trial(recipe: Recipe) -> Recipe:
    """Return the recipe without test data and without the audit judge, since a sweep selects on its figures."""
    if recipe.budget.perplexity is None:
        raise InputError("Sweeps and --trial compare runs inside one budget. Set budget.perplexity.")
    changes = {"prompts": None, "reserved": _sources_to_reserve(recipe), "prompts_of": None, "audit_judge": None}
    settings = without_test_data(recipe.eval, recipe.budget.text).model_copy(update=changes)
    return recipe.model_copy(update={"eval": settings})


def _sources_to_reserve(recipe: Recipe) -> str | tuple[str, ...] | None:
    """Return every source of test prompts that the recipe names, in the form that `eval.reserved` takes."""
    named = [source for source in (recipe.eval.prompts, *reserved_sources(recipe)) if source]
    sources = tuple(dict.fromkeys(named))
    if len(sources) > 1:
        return sources
    return sources[0] if sources else None


def for_agent(recipe: Recipe) -> Recipe:
    """Give the trial its own folder, and turn W&B on. An agent gives every trial the same output."""
    folder = Path(recipe.output, f"sweep-{os.environ['WANDB_SWEEP_ID']}", os.environ["WANDB_RUN_ID"])
    return recipe.model_copy(update={"output": str(folder), "wandb": recipe.wandb or WandbSettings()})
