"""The typed recipe, read from YAML and dotted overrides. Nothing here imports torch, so mistakes show at once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, SerializeAsAny

from detox.data.settings import DataSettings
from detox.data.system_prompt import without_its_text
from detox.evaluation.settings import EvalSettings
from detox.generation.guards.settings import as_block
from detox.judges.settings import AUTO, JudgeName
from detox.methods import find_method
from detox.models.settings import ModelSettings
from detox.runs.recipe_formats import FORMAT, upgraded
from detox.runtime.errors import InputError
from detox.runtime.settings import Section, flatten, suggestion, validate
from detox.runtime.yaml_files import SHIPPED, read_yaml, with_value
from detox.search.settings import BudgetSettings
from detox.training.settings import OptimSettings, Stage, WandbSettings

RECIPE = "recipe.yaml"  # the recipe's file in a run's folder


class Recipe(Section):
    format: int = Field(
        FORMAT, ge=FORMAT, le=FORMAT, description="The version of the recipe's format. A file of format 1 is upgraded."
    )
    model: ModelSettings = Field(ModelSettings(), description="The model, and how it is trained.")
    data: DataSettings = Field(DataSettings(), description="The training data.")
    judge: JudgeName = AUTO
    optim: OptimSettings = Field(
        OptimSettings(), description="The optimizer, for every stage that does not set its own."
    )
    stages: list[SerializeAsAny[Stage]] = Field(
        min_length=1, description="The stages of training. Each starts from the weights that the one before ended with."
    )
    budget: BudgetSettings = Field(BudgetSettings(), description="The limits on how much quality the model may lose.")
    eval: EvalSettings = Field(EvalSettings(), description="The evaluation that ends the run.")
    wandb: WandbSettings | None = Field(None, description="How the run is logged to Weights & Biases.")
    seed: int | None = Field(0, description="The seed of training. If it is null, one is drawn and recorded.")
    output: str = Field(
        min_length=1, description="A new or empty folder for the run. By default it is `runs/` and the recipe's name."
    )

    def to_yaml(self) -> str:
        """Return every setting, defaults included, as YAML that loads back as the same recipe."""
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    def for_sharing(self) -> "Recipe":
        """Return the recipe as the results and W&B record it, which is without the text of a system prompt."""
        model = self.model.model_copy(update={"system": without_its_text(self.model.system)})
        return self.model_copy(update={"model": model})

    def flat(self) -> dict[str, Any]:
        """Return every setting under the dotted key that overrides it."""
        values = self.model_dump(mode="json")
        values["stages"] = {stage["name"]: stage for stage in values["stages"]}
        return flatten(values)


def reserved_sources(recipe: Recipe) -> list[str]:
    """Return the sources that `eval.reserved` names, be it one or several."""
    reserved = recipe.eval.reserved
    if isinstance(reserved, str):
        return [reserved]
    return list(reserved or ())


def load_recipe(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe file or a shipped recipe, with overrides such as `{"optim.lr": 3e-4}`.

    A stage's optimizer setting comes from the first of: an override of that stage, an override of `optim`, the
    stage's YAML, the top level's YAML.
    """
    origin = str(recipe)
    overrides = overrides or {}
    values = {"output": f"runs/{Path(recipe).stem}"} | upgraded(read_yaml(recipe, SHIPPED), origin)
    if overrides:
        _expand_guards(values)
        _drop_limits_if_search_is_off(values, overrides)

    stage_overrides: dict[str, Any] = {}  # by their dotted keys
    top_level_overrides: dict[str, Any] = {}  # nested, as the recipe is
    for key, value in overrides.items():
        if key.endswith(".guard"):
            value = _expanded_guard(value)
        if key.startswith("stages."):
            stage_overrides[key] = value
        else:
            values = with_value(values, key.split("."), value)
            top_level_overrides = with_value(top_level_overrides, key.split("."), value)

    # All else is checked first, so that a mistake in `optim` is reported there and not in a stage that inherits it.
    placeholder = Stage(name="unread", method="")
    top_level = validate(Recipe, values | {"stages": [placeholder]}, origin)

    stages = _stages_by_name(values.get("stages"), origin)
    for name, stage in stages.items():
        stages[name] = _with_inherited_optim(stage, top_level.optim, top_level_overrides.get("optim", {}))
    stages = _with_stage_overrides(stages, stage_overrides, origin)
    typed_stages = [_validate_stage(stage, f"{origin}: stages.{name}") for name, stage in stages.items()]
    return top_level.model_copy(update={"stages": typed_stages})


def _expand_guards(values: dict[str, Any]) -> None:
    """Write out each short form of guards as a block, so that an override of one guard leaves the others standing."""
    sections = [values.get("eval")]
    if isinstance(values.get("stages"), list):
        sections += values["stages"]
    for section in sections:
        if isinstance(section, dict) and section.get("guard"):
            section["guard"] = _expanded_guard(section["guard"])


def _expanded_guard(guard: Any) -> Any:
    try:
        return as_block(guard)
    except ValueError:  # The recipe's validation reports it, with its key.
        return guard


def _drop_limits_if_search_is_off(values: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """An override of `budget.perplexity` to null turns the search off, and with it the file's other limits."""
    flat_overrides = flatten(overrides)
    is_search_off = "budget.perplexity" in flat_overrides and flat_overrides["budget.perplexity"] is None
    budget = values.get("budget")
    if is_search_off and isinstance(budget, dict):
        values["budget"] = {key: value for key, value in budget.items() if not BudgetSettings.is_further_limit(key)}


def _stages_by_name(stages: Any, origin: str) -> dict[str, Any]:
    """Return the stages' values by name. A stage with no name is named after its method."""
    if not isinstance(stages, list) or not stages or not all(isinstance(stage, dict) for stage in stages):
        raise InputError(
            f"{origin}: stages must be a list of one or more blocks. Write `stages: [{{method: penalty}}]`."
        )
    by_name: dict[str, Any] = {}
    for number, stage in enumerate(stages, 1):
        label = stage.get("name") or stage.get("method")
        # Of a method such as python:module:Class, the last part is the name.
        name = label.rpartition(":")[2] if isinstance(label, str) else str(number)
        if name in by_name:
            raise InputError(f"{origin}: two stages are named '{name}'. Give each a name of its own.")
        by_name[name] = {"name": name} | stage
    return by_name


def _with_inherited_optim(stage: dict[str, Any], top_level_optim: OptimSettings, optim_overrides: Any) -> Any:
    """Return the stage's values, with the top level's optimizer under its own and the overrides over both."""
    if stage.get("optim") is None:
        stage = {key: value for key, value in stage.items() if key != "optim"}
    merged = with_value({"optim": top_level_optim.model_dump()}, [], stage)
    return with_value(merged, ["optim"], optim_overrides)


def _with_stage_overrides(stages: dict[str, Any], overrides: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return the stages by name, after overrides whose keys have the form `stages.NAME.KEY`."""
    stages = dict(stages)
    for key, value in overrides.items():
        _, name, *path = key.split(".")
        if name not in stages:
            raise InputError(f"--{key}: {origin} has no stage named '{name}'. {suggestion(name, stages)}")
        stages[name] = with_value(stages[name], path, value)
    return _stages_by_name(list(stages.values()), origin)  # An override may have renamed a stage.


def _validate_stage(stage: dict[str, Any], origin: str) -> Stage:
    """Return the stage as the settings class of its method."""
    if not isinstance(stage.get("method"), str):
        raise InputError(f"{origin}: the stage has no `method`. Add one, such as `method: penalty`.")
    return validate(find_method(stage["method"]).Settings, stage, origin)
