"""What a class of settings declares, for the commands' options and for the reference."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

REQUIRED = object()
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Setting(NamedTuple):
    key: str
    kind: str  # a type of JSON Schema's, or "block" for nested settings
    default: Any
    meaning: str
    is_optional: bool  # it takes null
    choices: tuple[str, ...]
    bounds: str
    block: str | None  # the name of the class of a block


def settings_of(kind: type[BaseModel], nested: bool = False, less: tuple[str, ...] = ()) -> Iterator[Setting]:
    """With `nested`, also the keys inside each block, as `block.key`, unless its class is named in `less`."""
    schema = kind.model_json_schema()
    blocks = schema.get("$defs", {})

    def inside(properties: dict[str, Any], prefix: str) -> Iterator[Setting]:
        for key, field in properties.items():
            yield (setting := _setting(prefix + key, field))
            if nested and setting.block and setting.block not in less:
                yield from inside(blocks[setting.block]["properties"], f"{prefix}{key}.")

    return inside(schema["properties"], "")


def _setting(key: str, field: dict[str, Any]) -> Setting:
    forms = field.get("anyOf", [field])
    form = forms[0]
    item = form.get("items", form)
    return Setting(
        key,
        form.get("type", "block"),
        field.get("default", REQUIRED),
        field.get("description") or form.get("description", ""),
        any(one.get("type") == "null" for one in forms),
        tuple(item.get("enum", ())),
        _bounds(item),
        item.get("$ref", "").rpartition("/")[2] or None,
    )


def _bounds(field: dict[str, Any]) -> str:
    """Less those that only keep a number inside its machine word."""
    if "minimum" in field and field["minimum"] == field.get("maximum"):
        return f"= {field['minimum']}"
    stated = {name: field[name] for name in _BOUNDS if name in field and abs(field[name]) < 2**62}
    return " and ".join(f"{_BOUNDS[name]} {value:,.10g}" for name, value in stated.items())
