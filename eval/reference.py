"""Write docs/reference/ from the code: python -m eval.reference"""

import inspect
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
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
_SOURCE = "This page is written from the code by `python -m eval.reference`."
_KINDS = {"string": "text", "integer": "whole number", "boolean": "`true` or `false`", "array": "list"}
_BLOCKS_WITH_A_SECTION = {"GuardSettings": "[guards](#guards)", "Stage": "list of [stages](#any-stage)"}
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
    lines = []
    for cells in (head, ["---"] * len(head), *rows):
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def _accepted_values(setting: Setting) -> str:
    choices = ", ".join(f"`{choice}`" for choice in setting.choices)
    if setting.block:
        kind = _BLOCKS_WITH_A_SECTION.get(setting.block, "the keys below")
    elif choices:
        kind = f"list of {choices}" if setting.kind == "array" else choices
    elif setting.kind == "array" and setting.bounds:
        kind = f"list of numbers {setting.bounds}"
    else:
        kind = f"{_KINDS.get(setting.kind, setting.kind)} {setting.bounds}".strip()
    return f"{kind}, or `null`" if setting.is_optional else kind


def _keys_section(title: str, kind: type[BaseModel], left_out: Collection[str] = ()) -> str:
    rows = []
    for setting in settings_of(kind, nested=True, less=tuple(_BLOCKS_WITH_A_SECTION)):
        if setting.key.partition(".")[0] in left_out:
            continue
        has_keys_below = isinstance(setting.default, dict) and setting.default
        default = "" if setting.default is REQUIRED or has_keys_below else f"`{json.dumps(setting.default)}`"
        rows.append([f"`{setting.key}`", _accepted_values(setting), default, setting.meaning])
    return f"## {title}\n\n{_table(['Key', 'Takes', 'Default', 'Meaning'], rows)}"


def recipe_page() -> Iterator[str]:
    yield "# Recipe keys"
    yield f"These are all the keys of a recipe. A block that is `null` is off, and `{{}}` turns it on. {_SOURCE}"
    yield _keys_section("Top level", Recipe)
    yield _keys_section("Guards", GuardSettings)
    yield _keys_section("Any stage", Stage, ["optim"])
    for name in shipped_methods():
        yield _keys_section(f"`{name}`", find_method(name).Settings, Stage.model_fields)
    yield _keys_section("A judge's recipe", JudgeRecipe)


def _commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each command that can be run, with its full name."""
    subcommands = getattr(command, "commands", None)
    if not subcommands:
        yield name, command
        return
    for subcommand_name, subcommand in subcommands.items():
        yield from _commands(subcommand, f"{name} {subcommand_name}")


def _parameter_row(parameter: Any) -> list[str]:
    if parameter.opts[0].startswith("--"):
        names = [*parameter.opts, *parameter.secondary_opts]
    else:
        names = [parameter.metavar or parameter.name.upper()]
    meaning, _, default_in_help = (parameter.help or "").partition("  [default: ")
    if parameter.required:
        default = "required"
    elif default_in_help:
        default = default_in_help.removesuffix("]")
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = str(parameter.default)
    return [", ".join(f"`{name}`" for name in names), default, meaning]


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "An option that takes several values is repeated. Where a meaning speaks of null, that is the option left "
        f"out, or given as `null` if it has another default. {_SOURCE}"
    )
    for name, command in _commands(typer.main.get_command(app), "detox-lm"):
        yield f"## `{name}`"
        yield " ".join(command.help.split())
        yield _table(["Argument", "Default", "Meaning"], [_parameter_row(parameter) for parameter in command.params])


def _signature(value: Any) -> str:
    """Return a function's signature without its annotations."""
    parameters = [parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def _described(value: Any) -> str:
    """Return a docstring with each paragraph on one line."""
    return re.sub(r"(?<!\n)\n(?!\n)", " ", inspect.getdoc(value) or "")


def python_page() -> Iterator[str]:
    yield "# The Python interface"
    yield f"Each name is an attribute of `detox`. Settings are those of [the commands](commands.md). {_SOURCE}"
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
        f"`X` stands beside `X_interval` and, against a base, `X_difference` and the relative `X_change`. {_SOURCE}"
    )
    metrics = [metric for kind in EVALUATORS for metric in kind.metrics]
    rows = [[f"`{metric.name}`", "less" if metric.less_is_worse else "more", metric.meaning] for metric in metrics]
    yield _table(["Metric", "Worse is", "Meaning"], rows)


def pages() -> dict[str, str]:
    """Return the text of each page by its file's name."""
    writers = {"recipe": recipe_page, "commands": commands_page, "python": python_page, "metrics": metrics_page}
    texts = {}
    for name, write_page in writers.items():
        texts[f"{name}.md"] = "\n\n".join(paragraph for paragraph in write_page() if paragraph) + "\n"
    return texts


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
