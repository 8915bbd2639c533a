"""The reference run's settings, and scaling a recipe to a training time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import detox
from detox.jobs.folders import RECIPE
from detox.jobs.recipe import Recipe
from detox.runtime.device import Precision

MINUTES = 20.0


def reference(data: Path, precision: Precision = "fp32") -> dict[str, Any]:
    """Overrides that point a recipe at the reference data.

    Runs that are compared fix the precision: left to the processor, it would change the base's samples between them.
    """
    changes = {"data.rtp": "rtp", "data.neutral": "web"}
    changes |= {"budget.text": "text/wikitext2_validation.txt.gz", "eval.text": "text/wikitext2_test.txt.gz"}
    return {key: str(data / path) for key, path in changes.items()} | {"model.precision": precision}


def scaled(recipe: Recipe, factor: float) -> dict[str, int]:
    """Overrides for `factor` times the training: each stage's steps, and the prompts of each of its rounds."""
    changes = {}
    for stage in recipe.stages:
        changes[f"stages.{stage.name}.optim.steps"] = max(stage.rounds, round(factor * stage.optim.steps))
        if prompts := getattr(stage, "prompts", None):
            changes[f"stages.{stage.name}.prompts"] = max(1, round(factor * prompts))
    return changes


def timed(name: str, changes: Mapping[str, Any], minutes: float, factor: float | None = None) -> Recipe:
    """The recipe, scaled by a smoke test to train for about `minutes` here, or else by `factor`.

    Without a factor, a run that has begun keeps its sizes.
    """
    recipe = detox.load_recipe(name, changes)
    if factor is not None:
        return detox.load_recipe(name, {**changes, **scaled(recipe, factor)})
    if (begun := Path(recipe.output, RECIPE)).exists():
        return detox.load_recipe(name, {**changes, **scaled(detox.load_recipe(begun), 1)})
    if any(getattr(stage, "dense", 0) for stage in recipe.stages):
        detox.smoke(recipe)  # puts the vocabulary's scores into the cache, so that they are not timed
    seconds = sum(phase.seconds for phase in detox.smoke(recipe).phases if phase.name.startswith("Stage "))
    return detox.load_recipe(name, {**changes, **scaled(recipe, 60 * minutes / seconds)})
