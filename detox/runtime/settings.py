"""Typed settings, with errors that name the key."""

import difflib
import importlib
import os
import reprlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from detox.runtime.errors import InputError, first_line_of
from detox.runtime.reads import record_read

S = TypeVar("S", bound=BaseModel)

Seed = Annotated[int, Field(description="The seed of every random choice.")]
# Far above real use, so that a slip of the keyboard is refused at once and not after hours.
Samples = Annotated[int, Field(ge=1, le=100_000)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name closest to a mistaken one, or else lists them all."""
    choices = sorted(known)
    close_matches = difflib.get_close_matches(name.lower(), choices, n=1)
    if close_matches:
        return f"Did you mean '{close_matches[0]}'?"
    return f"Choose from: {', '.join(choices)}."


class Section(BaseModel):
    """A block of a recipe. It takes no key that it does not declare."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    removed_keys: ClassVar[dict[str, str]] = {}  # what to do in place of each key that an earlier release took

    @classmethod
    def further_keys(cls) -> list[str]:
        """Return the keys that the block takes beside its fields. It is asked only about a key that is no field."""
        return []

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        """Refuse unknown keys and misplaced booleans, and turn paths into strings."""
        if not isinstance(values, dict):
            return values
        for key, value in values.items():
            field = cls.model_fields.get(key)
            if key in cls.removed_keys:
                raise ValueError(f"the key '{key}' is gone. {cls.removed_keys[key]}")
            if field is None and key not in cls.further_keys():
                known_keys = [*cls.model_fields, *cls.further_keys()]
                raise ValueError(f"unknown key '{key}'. {suggestion(str(key), known_keys)}")
            # YAML reads `no` and `off` as false, which would otherwise pass for the number 0.
            is_switch = field is not None and "bool" in str(field.annotation)
            if isinstance(value, bool) and not is_switch:
                raise ValueError(f"'{key}' is not a switch. Give it a value, or null where it can be left off.")
        return {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}


def validate(settings_class: type[S], values: Any, origin: str) -> S:
    """Return `values` as typed settings, or raise an InputError that names their `origin` and the first bad key."""
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        message_parts = (origin, key, _describe_problem(first_error))
        raise InputError(": ".join(part for part in message_parts if part)) from None


def _describe_problem(error: Mapping[str, Any]) -> str:
    """Put one of Pydantic's errors into the user's terms."""
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "missing":
        return "this key is required. Add it."
    bad_value = reprlib.repr(error["input"])
    if error["type"] == "model_type":
        return f"expected a block of keys, not {bad_value}."
    if error["type"] in ("tuple_type", "list_type"):
        return f"expected a list, not {bad_value}. Put it in square brackets."
    return f"{error['msg']}, not {bad_value}."


def whole_number_from(variable: str, default: int, maximum: int) -> int:
    """Return the positive integer that an environment variable holds, or `default` if it is not set."""
    text = os.environ.get(variable, "").strip() or str(default)
    if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= maximum):
        raise InputError(f"{variable} is '{text[:40]}'. Give a whole number from 1 to {maximum:,}, such as {default}.")
    return int(text)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values under dotted keys, such as `optim.lr`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def import_named(spec: str) -> Any:
    """Return the object that `python:module:name` names. The working folder is searched, as `python -m` does."""
    module, _, name = spec.removeprefix("python:").partition(":")
    if not module or not name:
        raise InputError(f"Cannot read '{spec}'. Write python:module:name.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        imported = importlib.import_module(module)
        if module_file := getattr(imported, "__file__", None):
            record_read(module_file)
        return getattr(imported, name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot load '{spec}': {first_line_of(error)}. Check the name and PYTHONPATH.") from None
