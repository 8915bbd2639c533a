"""Typed settings from YAML and dotted overrides, with errors that name the key."""

import difflib
import importlib
import reprlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from detox.errors import InputError, brief

S = TypeVar("S", bound=BaseModel)
MAX_YAML_BYTES = 100_000
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 20_000


# Far above real use, so that a slip of the keyboard is refused at once and not after hours.
Samples = Annotated[int, Field(ge=1, le=100_000)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]

_PACKAGE = Path(__file__).parent
# The wheel holds the recipes inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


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
        return values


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
        else:
            problem = f"{first['msg']}, not {reprlib.repr(first['input'])}."
        raise InputError(": ".join(filter(None, (origin, key, problem)))) from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last, and nesting or aliases past the limits."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self.depth = 0
        self.sizes: dict[int, int] = {}  # of each finished node, with its aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_YAML_DEPTH:
            raise yaml.YAMLError(f"it nests more than {MAX_YAML_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        children = node.value if isinstance(node, yaml.SequenceNode) else [child for pair in pairs for child in pair]
        if node.end_mark is None:
            raise yaml.YAMLError("an alias refers to itself")
        self.sizes[id(node)] = 1 + sum(self.sizes[id(child)] for child in children)
        if self.sizes[id(node)] > MAX_YAML_VALUES:
            raise yaml.YAMLError(f"it expands to more than {MAX_YAML_VALUES:,} values")
        seen = set()
        for key in (key for key, _ in pairs if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'")
            seen.add(key.value)
        return node


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{origin}, line {line}: not valid YAML: {error.problem}. Correct that line.") from None
    except (yaml.YAMLError, ValueError) as error:  # the second from a value that looks like a date
        raise InputError(f"{origin}: not valid YAML: {brief(error)}. Correct it.") from None


def read_yaml(name: str | Path, shipped: Path) -> dict[str, Any]:
    """Read a recipe, given as a path or as the name of one in the folder `shipped`."""
    files = (*shipped.glob("*.yaml"), *shipped.glob("gpu/*.yaml"))
    names = {path.relative_to(shipped).with_suffix("").as_posix(): path for path in files}
    path = Path(name) if Path(name).is_file() else names.get(str(name))
    if path is None:
        hint = suggestion(Path(name).stem, names)
        raise InputError(f"{name} is neither a recipe file nor the name of a shipped recipe. {hint}")
    return read_yaml_file(path, "recipe", f"Start from a recipe in {shipped}.")


def read_yaml_file(path: Path, kind: str, start: str) -> dict[str, Any]:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over {MAX_YAML_BYTES:,} bytes, too large for a {kind}. Check the path.")
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no 'key: value' lines. {start}")
    return values


def parse_arguments(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The plain arguments, and the overrides: `--key.path=value` or `--key.path value`.

    Scalars stay strings, for the field's own type to convert: that is how `1e-05` and `False`, as a W&B agent
    writes them, come out right, and how a folder can be called `007`.
    """
    overrides: dict[str, Any] = {}
    plain, rest = [], iter(words)
    for word in rest:
        if not word.startswith("--"):
            plain.append(word)
            continue
        key, equals, given = word.removeprefix("--").partition("=")
        value = given if equals else next(rest, None)
        if not key or value is None or (not equals and value.startswith("--")):
            raise InputError(f"Cannot read the argument '{word}'. Write a setting as --key.path=value.")
        if value in ("None", "null"):
            overrides[key] = None
        else:
            overrides[key] = _parse_yaml(value, f"--{key}") if value.startswith(("[", "{")) else value
    return plain, overrides


def with_value(values: Any, path: Sequence[str], value: Any) -> Any:
    """A copy of nested `values` with one key set. A block given as the value is merged into the block there."""
    if len(path) > MAX_YAML_DEPTH:
        raise InputError(f"The key {'.'.join(path[:3])}... has more than {MAX_YAML_DEPTH} parts. No setting does.")
    if not path and not isinstance(value, dict):
        return value
    block = dict(values) if isinstance(values, dict) else {}
    for key, inner in value.items() if not path else [(path[0], value)]:
        block[key] = with_value(block.get(key), path[1:], inner)
    return block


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
