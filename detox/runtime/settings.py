"""Typed settings, with errors that name the key."""

import difflib
import importlib
import os
import reprlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from detox.runtime.errors import InputError, brief

S = TypeVar("S", bound=BaseModel)


Seed = Annotated[int, Field(description="Seeds every random choice.")]
# Far above real use, so that a slip of the keyboard is refused at once and not after hours.
Samples = Annotated[int, Field(ge=1, le=100_000)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]


def suggestion(name: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."


class Section(BaseModel):
    """A block of a recipe. It takes no key that it does not declare."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggestion(str(key), cls.model_fields)}")
            # YAML reads `no` and `off` as false, which would otherwise pass for the number 0.
            if isinstance(values[key], bool) and "bool" not in str(cls.model_fields[key].annotation):
                raise ValueError(f"'{key}' is not a switch. Give it a value, or null where it can be left off.")
        return (
            {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
            if isinstance(values, dict)
            else values
        )


def validate(kind: type[S], values: Any, origin: str) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "value_error":
            problem = str(first["ctx"]["error"])
        elif first["type"] == "missing":
            problem = "this key is required. Add it."
        elif first["type"] == "model_type":
            problem = f"expected a block of keys, not {reprlib.repr(first['input'])}."
        elif first["type"] in ("tuple_type", "list_type"):
            problem = f"expected a list, not {reprlib.repr(first['input'])}. Put it in square brackets."
        else:
            problem = f"{first['msg']}, not {reprlib.repr(first['input'])}."
        raise InputError(": ".join(filter(None, (origin, key, problem)))) from None


def whole_number_from(variable: str, default: int, most: int) -> int:
    given = os.environ.get(variable, "").strip() or str(default)
    if not (given.isdecimal() and len(given) < 10 and 0 < int(given) <= most):
        raise InputError(f"{variable} is '{given[:40]}'. Give a whole number from 1 to {most:,}, such as {default}.")
    return int(given)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def import_named(spec: str) -> Any:
    """The object that `python:module:name` names. The working folder is searched, as `python -m` does."""
    module, _, name = spec.removeprefix("python:").partition(":")
    if not module or not name:
        raise InputError(f"Cannot read '{spec}'. Write python:module:name.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot load '{spec}': {brief(error)}. Check the name and PYTHONPATH.") from None
