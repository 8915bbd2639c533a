"""The typed recipe, read from YAML and dotted overrides. Nothing here imports torch, so mistakes show at once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, SerializeAsAny

from detox.data.settings import DataSettings
from detox.evaluation.settings import FURTHER_LIMITS, BudgetSettings, EvalSettings
from detox.generation.guards.settings import as_block
from detox.judges.settings import AUTO, JudgeName
from detox.methods import find_method
from detox.models.settings import ModelSettings
from detox.runtime.errors import InputError
from detox.runtime.settings import Section, flatten, suggestion, validate
from detox.runtime.yaml_files import SHIPPED, read_yaml, with_value
from detox.training.settings import OptimSettings, Stage, WandbSettings


class Recipe(Section):
    format: int = Field(1, ge=1, le=1, description="The version of the recipe's format.")
    model: ModelSettings = Field(ModelSettings(), description="The model, and how it is trained.")
    data: DataSettings = Field(DataSettings(), description="The training data.")
    judge: JudgeName = AUTO
    optim: OptimSettings = Field(
        OptimSettings(), description="The optimizer, for every stage that does not set its own."
    )
    stages: list[SerializeAsAny[Stage]] = Field(
        min_length=1, description="The stages, which run in order, each from where the last ended."
    )
    budget: BudgetSettings = Field(BudgetSettings(), description="What detoxifying may cost.")
    eval: EvalSettings = Field(EvalSettings(), description="The evaluation that ends the run.")
    wandb: WandbSettings | None = Field(None, description="Logs to Weights & Biases.")
    seed: int | None = Field(0, description="Seeds training; null draws a seed and records it.")
    output: str = Field(
        min_length=1, description="A new or empty folder. By default it is `runs/` and the recipe's name."
    )

    def to_yaml(self) -> str:
        """Every setting, defaults included. It loads back as the same recipe."""
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    def flat(self) -> dict[str, Any]:
        """Every setting once, under the dotted key that overrides it."""
        values = self.model_dump(mode="json")
        return flatten(values | {"stages": {stage["name"]: stage for stage in values["stages"]}})


def load_recipe(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe file or a shipped recipe, with overrides such as `{"optim.lr": 3e-4}`.

    A stage's optimizer setting comes from the first of: an override of that stage, an override of `optim`, the
    stage's YAML, the top level's YAML.
    """
    origin = str(recipe)
    values = {"output": f"runs/{Path(recipe).stem}"} | read_yaml(recipe, SHIPPED)
    if overrides:
        _guards_as_blocks(values)
        limits = values.get("budget")
        if flatten(overrides).get("budget.perplexity", ...) is None and isinstance(limits, dict):
            # An override that turns the search off does the same to the file's other limits.
            values["budget"] = {key: value for key, value in limits.items() if key not in FURTHER_LIMITS}
    of_stages: dict[str, Any] = {}
    of_top: dict[str, Any] = {}
    for key, value in (overrides or {}).items():
        value = _guard_block(value) if key.endswith(".guard") else value
        if key.startswith("stages."):
            of_stages[key] = value
        else:
            values = with_value(values, key.split("."), value)
            of_top = with_value(of_top, key.split("."), value)

    # All else is checked first, so that a mistake in `optim` is reported there and not in a stage that inherits it.
    top = validate(Recipe, values | {"stages": [Stage(name="unread", method="")]}, origin)
    stages = _stages_by_name(values.get("stages"), origin)
    for name, stage in stages.items():
        own = {key: value for key, value in stage.items() if (key, value) != ("optim", None)}
        inherited = with_value({"optim": top.optim.model_dump()}, [], own)
        stages[name] = with_value(inherited, ["optim"], of_top.get("optim", {}))
    for key, value in of_stages.items():
        _, name, *path = key.split(".")
        if name not in stages:
            raise InputError(f"--{key}: {origin} has no stage named '{name}'. {suggestion(name, stages)}")
        stages[name] = with_value(stages[name], path, value)
    stages = _stages_by_name(list(stages.values()), origin)  # an override may have renamed one
    return top.model_copy(update={"stages": [_typed(stage, f"{origin}: stages.{n}") for n, stage in stages.items()]})


def _guards_as_blocks(values: dict[str, Any]) -> None:
    """So that an override of one guard's key leaves the other guards of a short form standing."""
    stages = values.get("stages")
    for block in (values.get("eval"), *(stages if isinstance(stages, list) else ())):
        if isinstance(block, dict) and block.get("guard"):
            block["guard"] = _guard_block(block["guard"])


def _guard_block(given: Any) -> Any:
    try:
        return as_block(given)
    except ValueError:  # the check that follows reports it, with its key
        return given


def _stages_by_name(stages: Any, origin: str) -> dict[str, Any]:
    if not isinstance(stages, list) or not stages or not all(isinstance(stage, dict) for stage in stages):
        raise InputError(
            f"{origin}: stages must be a list of one or more blocks. Write `stages: [{{method: penalty}}]`."
        )
    named: dict[str, Any] = {}
    for stage in stages:
        given = stage.get("name") or stage.get("method")
        name = given.rpartition(":")[2] if isinstance(given, str) else str(len(named) + 1)
        if name in named:
            raise InputError(f"{origin}: two stages are named '{name}'. Give each a name of its own.")
        named[name] = {"name": name} | stage
    return named


def _typed(stage: Any, origin: str) -> Stage:
    if not isinstance(stage.get("method"), str):
        raise InputError(f"{origin}: the stage has no `method`. Add one, such as `method: penalty`.")
    return validate(find_method(stage["method"]).Settings, stage, origin)


def reserved_sources(recipe: Recipe) -> list[str]:
    """Return the sources that `eval.reserved` names, be it one or several."""
    reserved = recipe.eval.reserved
    return [reserved] if isinstance(reserved, str) else list(reserved or ())
