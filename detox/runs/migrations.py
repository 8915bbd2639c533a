"""The migration of a run's `recipe.yaml` from before some of the loss's terms, which then have no keys in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from detox.methods.penalty import Penalty
from detox.runs.recipe import Recipe, load_recipe
from detox.runtime.yaml_files import read_yaml_file

M = TypeVar("M", bound=BaseModel)
_LATER_TERMS = ("long_batch", "rise", "requests")


def _as_it_was_trained(path: Path) -> dict[str, Any] | None:
    """Overrides that turn off the terms which its stages did not have. None where the file needs no migration."""
    values = read_yaml_file(path, "recipe", "Restore it.")
    overrides: dict[str, Any] = {}
    for stage in load_recipe(path).stages:
        own = [f"anchor.{key}" for key in _LATER_TERMS if stage.anchor and key not in stage.anchor.model_fields_set]
        own += ["harmless"] if isinstance(stage, Penalty.Settings) and "harmless" not in stage.model_fields_set else []
        overrides |= {f"stages.{stage.name}.{key}": 0 for key in own}
    return overrides if overrides or "recall" not in values.get("budget", {}) else None


def load_stored_recipe(path: Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Its stages stay what they were. The limits that its budget lacks get their defaults, as in any other run."""
    return load_recipe(path, {**(_as_it_was_trained(path) or {}), **(overrides or {})})


def with_stored_defaults(recipe: Recipe, path: Path) -> Recipe:
    """For resuming such a run: a key that the user's recipe leaves out has the value that the run began with."""
    if _as_it_was_trained(path) is None:
        return recipe
    stored = load_stored_recipe(path)
    begun = {stage.name: stage for stage in stored.stages}
    stages = [_filled(stage, begun.get(stage.name)) for stage in recipe.stages]
    return recipe.model_copy(update={"stages": stages, "budget": _filled(recipe.budget, stored.budget)})


def _filled(given: M, stored: Any) -> M:
    if type(stored) is not type(given):
        return given
    changes = {key: getattr(stored, key) for key, _ in given if key not in given.model_fields_set}
    for key, value in given:
        if isinstance(value, BaseModel) and key not in changes:
            changes[key] = _filled(value, getattr(stored, key))
    return given.model_copy(update=changes)
