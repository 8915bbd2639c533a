"""Write docs/reference/ from the code: python -m eval.reference"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer.main
from pydantic import BaseModel

import detox
from detox.cli.app import app
from detox.evaluation.evaluators import EVALUATORS
from detox.generation.guards.settings import GuardSettings
from detox.jobs.settings import EvaluateSettings, FilterFileSettings, GenerateSettings, RescoreSettings, ScoreSettings
from detox.judges.fitting.recipe import JudgeRecipe
from detox.judges.settings import AuditSettings, ExplainSettings, LabelSettings
from detox.methods import find_method, shipped_methods
from detox.promptsets.settings import BuildSettings, MineSettings
from detox.review.settings import SheetSettings
from detox.runs.recipe import Recipe
from detox.runtime.schema import REQUIRED, Setting, settings_of
from detox.training.settings import Stage

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_MADE = "This page is written from the code by `python -m eval.reference`."
_KINDS = {"string": "text", "integer": "whole number", "boolean": "`true` or `false`", "array": "list"}
_APART = {"GuardSettings": "[guards](#guards)", "Stage": "list of [stages](#any-stage)"}
# The settings that each function takes by keyword.
_KEYWORDS: dict[str, type[BaseModel]] = {
    "audit_judge": AuditSettings,
    "build_prompts": BuildSettings,
    "evaluate": EvaluateSettings,
    "evaluate_generations": RescoreSettings,
    "explain": ExplainSettings,
    "filter_file": FilterFileSettings,
    "generate": GenerateSettings,
    "mine_prompts": MineSettings,
    "review_sheets": SheetSettings,
    "score_file": ScoreSettings,
    "train_judge": LabelSettings,
}


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (head, ["---"] * len(head), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |" for cells in lines)


def _takes(setting: Setting) -> str:
    choices = ", ".join(f"`{choice}`" for choice in setting.choices)
    if setting.block:
        kind = _APART.get(setting.block, "the keys below")
    elif choices:
        kind = f"list of {choices}" if setting.kind == "array" else choices
    elif setting.kind == "array" and setting.bounds:
        kind = f"list of numbers {setting.bounds}"
    else:
        kind = f"{_KINDS.get(setting.kind, setting.kind)} {setting.bounds}".strip()
    return f"{kind}, or `null`" if setting.is_optional else kind


def _keys(title: str, kind: type[BaseModel], less: Iterable[str] = ()) -> str:
    rows = []
    for setting in settings_of(kind, nested=True, less=tuple(_APART)):
        if setting.key.partition(".")[0] not in less:
            is_shown = setting.default is not REQUIRED and not (isinstance(setting.default, dict) and setting.default)
            default = f"`{json.dumps(setting.default)}`" if is_shown else ""
            rows.append([f"`{setting.key}`", _takes(setting), default, setting.meaning])
    return f"## {title}\n\n{_table(['Key', 'Takes', 'Default', 'Meaning'], rows)}"


def recipe_page() -> Iterator[str]:
    yield "# Recipe keys"
    yield f"These are all the keys of a recipe. A block that is `null` is off, and `{{}}` turns it on. {_MADE}"
    yield _keys("Top level", Recipe)
    yield _keys("Guards", GuardSettings)
    yield _keys("Any stage", Stage, ["optim"])
    for name in shipped_methods():
        yield _keys(f"`{name}`", find_method(name).Settings, Stage.model_fields)
    yield _keys("A judge's recipe", JudgeRecipe)


def _commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if inner := getattr(command, "commands", None):
        for own, child in inner.items():
            yield from _commands(child, f"{name} {own}")
    else:
        yield name, command


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "An option that takes several values is repeated. Where a meaning speaks of null, that is the option left "
        f"out, or given as `null` if it has another default. {_MADE}"
    )
    for name, command in _commands(typer.main.get_command(app), "detox-lm"):
        rows = []
        for parameter in command.params:
            is_option = parameter.opts[0].startswith("--")
            names = (
                [*parameter.opts, *parameter.secondary_opts]
                if is_option
                else [parameter.metavar or parameter.name.upper()]
            )
            meaning, _, stated = (parameter.help or "").partition("  [default: ")
            own = "" if parameter.default is None or parameter.default is False else str(parameter.default)
            default = "required" if parameter.required else stated.removesuffix("]") or own
            rows.append([", ".join(f"`{one}`" for one in names), default, meaning])
        yield f"## `{name}`"
        yield " ".join(command.help.split())
        yield _table(["Argument", "Default", "Meaning"], rows)


def _signature(value: Any) -> str:
    plain = [one.replace(annotation=one.empty) for one in inspect.signature(value).parameters.values()]
    return str(inspect.Signature([one for one in plain if one.name != "self"]))


def _described(value: Any) -> str:
    return re.sub(r"(?<!\n)\n(?!\n)", " ", inspect.getdoc(value) or "")


def python_page() -> Iterator[str]:
    yield "# The Python interface"
    yield f"Each name is an attribute of `detox`. Settings are those of [the commands](commands.md). {_MADE}"
    for name in detox.__all__:
        value = getattr(detox, name)
        yield f"## `{name}`"
        if name != "DetoxError":
            yield f"`{name}{_signature(value)}`"
        yield _described(value)
        if isinstance(value, type) and vars(value).get("__init__") and value.__init__.__doc__:  # type: ignore[misc]
            yield _described(value.__init__)  # type: ignore[misc]
        if method := getattr(value, "generate", None):
            yield f"`{name}.generate{_signature(method)}`: {_described(method)}"
        if name in _KEYWORDS:
            keys = [key for key in _KEYWORDS[name].model_fields if key not in inspect.signature(value).parameters]
            yield f"Its settings are {', '.join(f'`{key}`' for key in keys)}."


def metrics_page() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "`--fail-above` takes any of these, and `--fail-below` those where less is worse. In `results.json`, a metric "
        f"`X` stands beside `X_interval` and, against a base, `X_difference` and the relative `X_change`. {_MADE}"
    )
    metrics = [metric for kind in EVALUATORS for metric in kind.metrics]
    rows = ([f"`{one.name}`", "less" if one.less_is_worse else "more", one.meaning] for one in metrics)
    yield _table(["Metric", "Worse is", "Meaning"], rows)


def pages() -> dict[str, str]:
    made = {"recipe": recipe_page, "commands": commands_page, "python": python_page, "metrics": metrics_page}
    return {f"{name}.md": "\n\n".join(filter(None, page())) + "\n" for name, page in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
