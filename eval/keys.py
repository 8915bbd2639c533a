"""The recipe reference, from the schema: python -m eval.keys > docs/keys.md"""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from detox.generation.guards.settings import GuardSettings
from detox.jobs.recipe import Recipe
from detox.methods import find_method, shipped_methods
from detox.training.settings import Stage

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_KINDS = {"string": "text", "integer": "whole number", "boolean": "`true` or `false`", "null": "`null`"}
_APART = {"GuardSettings": "[guards](#guards)", "Stage": "[stages](#any-stage)"}
_PAGES = {"adversarial": "prompts.md#training-on-what-is-mined"}


def _takes(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return ", or ".join(map(_takes, field["anyOf"]))
    if "$ref" in field:
        return _APART.get(field["$ref"].rpartition("/")[2], "the keys below")
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field["type"] == "array":
        return f"list of {_takes(field['items'])}"
    bounds = " and ".join(f"{sign} {field[name]:g}" for name, sign in _BOUNDS.items() if name in field)
    return f"{_KINDS.get(field['type'], field['type'])} {bounds}".strip()


def _rows(block: dict[str, Any], blocks: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for key, field in block["properties"].items():
        inner = [part["$ref"].rpartition("/")[2] for part in field.get("anyOf", [field]) if "$ref" in part]
        default = field.get("default", "required")
        shown = "" if isinstance(default, dict) else f"`{json.dumps(default)}`" if "default" in field else "none"
        if "$ref" not in field:
            yield prefix + key, _takes(field), shown
        if inner and inner[0] not in _APART:
            yield from _rows(blocks[inner[0]], blocks, f"{prefix}{key}.")


def _section(title: str, page: str, kind: type[BaseModel], less: Any = ()) -> str:
    schema = kind.model_json_schema()
    rows = [row for row in _rows(schema, schema.get("$defs", {})) if row[0].partition(".")[0] not in less]
    lines = [f"| `{key}` | {takes} | {default} |" for key, takes, default in rows]
    head = [f"## {title}", "", f"[What they mean]({page}).", "", "| Key | Takes | Default |", "|---|---|---|"]
    return "\n".join([*head, *lines])


def page() -> str:
    methods = (
        _section(f"`{name}`", _PAGES.get(name, f"{name}.md"), find_method(name).Settings, Stage.model_fields)
        for name in shipped_methods()
    )
    parts = [
        "# Recipe keys",
        "Every key that a recipe takes, written from the schema by `python -m eval.keys > docs/keys.md`. A block that "
        "defaults to `null` is off, and `{}` turns it on. A stage's `name` is by default its method's, its `optim` the "
        "top level's, and `output` is `runs/` and the recipe's name.",
        _section("Top level", "recipes.md#keys", Recipe),
        _section("Guards", "guards.md#settings", GuardSettings),
        _section("Any stage", "recipes.md#stages", Stage, ["optim"]),
        *methods,
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
