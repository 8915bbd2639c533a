"""YAML files and command-line overrides as nested values, within limits of size and depth."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from detox.runtime.errors import InputError, brief
from detox.runtime.settings import suggestion

MAX_YAML_BYTES = 100_000


MAX_YAML_DEPTH = 20


MAX_YAML_VALUES = 20_000


_PACKAGE = Path(__file__).parents[1]


# The wheel holds the recipes inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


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
