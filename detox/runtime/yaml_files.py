"""YAML files and command-line overrides as nested values, within limits of size and depth."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from detox.runtime.errors import InputError, first_line_of
from detox.runtime.settings import suggestion

MAX_YAML_BYTES = 100_000
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 20_000

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the recipes inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last, and nesting or aliases past the limits."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = 0
        self._expanded_sizes: dict[int, int] = {}  # by the id of each finished node, with its aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_YAML_DEPTH:
            raise yaml.YAMLError(f"it nests more than {MAX_YAML_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._check_size(node)
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
        return node

    def _check_size(self, node: Any) -> None:
        if node.end_mark is None:
            raise yaml.YAMLError("an alias refers to itself")
        size = 1 + sum(self._expanded_sizes[id(child)] for child in _children(node))
        if size > MAX_YAML_VALUES:
            raise yaml.YAMLError(f"it expands to more than {MAX_YAML_VALUES:,} values")
        self._expanded_sizes[id(node)] = size


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        return node.value
    if isinstance(node, yaml.MappingNode):
        return list(chain.from_iterable(node.value))
    return []


def _check_unique_keys(mapping: yaml.MappingNode) -> None:
    seen_keys = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen_keys:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'")
            seen_keys.add(key.value)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{origin}, line {line}: not valid YAML: {error.problem}. Correct that line.") from None
    except (yaml.YAMLError, ValueError) as error:  # A value that looks like a date may raise a ValueError.
        raise InputError(f"{origin}: not valid YAML: {first_line_of(error)}. Correct it.") from None


def read_yaml(name: str | Path, shipped: Path) -> dict[str, Any]:
    """Read a recipe, given as a path or as the name of one in the folder `shipped`."""
    files = (*shipped.glob("*.yaml"), *shipped.glob("gpu/*.yaml"))
    shipped_paths = {path.relative_to(shipped).with_suffix("").as_posix(): path for path in files}
    path = Path(name) if Path(name).is_file() else shipped_paths.get(str(name))
    if path is None:
        hint = suggestion(Path(name).stem, shipped_paths)
        raise InputError(f"{name} is neither a recipe file nor the name of a shipped recipe. {hint}")
    return read_yaml_file(path, "recipe", f"Start from a recipe in {shipped}.")


def read_yaml_file(path: Path, kind: str, fix: str) -> dict[str, Any]:
    """Read a file of keys and values. Errors call the file a `kind`, and advise `fix` if it holds no keys."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over {MAX_YAML_BYTES:,} bytes, too large for a {kind}. Check the path.")
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no 'key: value' lines. {fix}")
    return values


def parse_arguments(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the positional arguments, and the overrides, which are `--key.path=value` or `--key.path value`."""
    positional = []
    overrides: dict[str, Any] = {}
    remaining_words = iter(words)
    for word in remaining_words:
        if not word.startswith("--"):
            positional.append(word)
            continue
        key, equals_sign, attached_value = word.removeprefix("--").partition("=")
        value = attached_value if equals_sign else next(remaining_words, None)
        if not key or value is None or (not equals_sign and value.startswith("--")):
            raise InputError(f"Cannot read the argument '{word}'. Write a setting as --key.path=value.")
        overrides[key] = _parse_override(key, value)
    return positional, overrides


def _parse_override(key: str, value: str) -> Any:
    """Parse null, a list or a block. Any other value stays a string, for the setting's own type to convert.

    That is how `1e-05` and `False`, as a W&B agent writes them, come out right, and how a folder can be called `007`.
    """
    if value in ("None", "null"):
        return None
    if value.startswith(("[", "{")):
        return _parse_yaml(value, f"--{key}")
    return value


def with_value(values: Any, path: Sequence[str], value: Any) -> Any:
    """Return a copy of nested `values` with one key set. A block given as the value is merged into the block there.

    In a list, the key of an item is its position, counted from 0.
    """
    if len(path) > MAX_YAML_DEPTH:
        raise InputError(f"The key {'.'.join(path[:3])}... has more than {MAX_YAML_DEPTH} parts. No setting does.")
    if not path and not isinstance(value, dict):
        return value
    if isinstance(values, list) and path and path[0].isdecimal():
        position = int(path[0])
        if position >= len(values):
            raise InputError(f"A key names item {position} of a list that has {len(values)}. Items are counted from 0.")
        return [*values[:position], with_value(values[position], path[1:], value), *values[position + 1 :]]
    block = dict(values) if isinstance(values, dict) else {}
    updates = {path[0]: value} if path else value
    for key, inner in updates.items():
        block[key] = with_value(block.get(key), path[1:], inner)
    return block
