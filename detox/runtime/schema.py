"""What a class of settings declares, for the commands' options and for the reference."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

REQUIRED = object()  # the default of a setting that has none
_BOUND_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_MACHINE_WORD_BOUND = 2**62


class Setting(NamedTuple):
    key: str
    kind: str  # a type of JSON Schema's, or "block" for nested settings
    default: Any
    meaning: str
    is_optional: bool  # whether it takes null
    choices: tuple[str, ...]
    bounds: str
    block: str | None  # the name of the class of a block


def settings_of(settings_class: type[BaseModel], nested: bool = False, less: tuple[str, ...] = ()) -> Iterator[Setting]:
    """Yield each setting of a class.

    With `nested`, the keys inside each block follow it as `block.key`, unless the block's class is named in `less`.
    """
    schema = settings_class.model_json_schema()
    blocks = schema.get("$defs", {})

    def walk(properties: dict[str, Any], prefix: str) -> Iterator[Setting]:
        for key, field in properties.items():
            setting = _parse_setting(prefix + key, field)
            yield setting
            if nested and setting.block and setting.block not in less:
                yield from walk(blocks[setting.block]["properties"], f"{prefix}{key}.")

    return walk(schema["properties"], "")


def _parse_setting(key: str, field: dict[str, Any]) -> Setting:
    variants = field.get("anyOf", [field])
    main_variant = variants[0]
    element = main_variant.get("items", main_variant)  # A list's choices and bounds are those of its elements.
    block_name = element.get("$ref", "").rpartition("/")[2]
    return Setting(
        key=key,
        kind=main_variant.get("type", "block"),
        default=field.get("default", REQUIRED),
        meaning=field.get("description") or main_variant.get("description", ""),
        is_optional=any(variant.get("type") == "null" for variant in variants),
        choices=tuple(element.get("enum", ())),
        bounds=_describe_bounds(element),
        block=block_name or None,
    )


def _describe_bounds(field: dict[str, Any]) -> str:
    """Return a number's bounds as text, leaving out those that only keep it inside a machine word."""
    if "minimum" in field and field["minimum"] == field.get("maximum"):
        return f"= {field['minimum']}"
    bounds = []
    for name, sign in _BOUND_SIGNS.items():
        if name in field and abs(field[name]) < _MACHINE_WORD_BOUND:
            bounds.append(f"{sign} {field[name]:,.10g}")
    return " and ".join(bounds)
