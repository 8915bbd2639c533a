"""The train, validation and test splits."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from detox.data.text.normalizing import normalized
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

T = TypeVar("T")

SPLITS = ("train", "validation", "test")
UNSPLIT = ""  # the name of the only part of a source that has no splits
# The split that each usual name of a file or of a data set's split stands for.
SPLIT_BY_NAME = {
    "train": "train",
    "validation": "validation",
    "val": "validation",
    "valid": "validation",
    "dev": "validation",
    "test": "test",
    "challenging": "challenging",
}


def split_of(text: str) -> str:
    """Return a text's split, 80/10/10 by its hash, so that neither the order of rows nor their number moves it."""
    tenth = int(digest(normalized(text)), 16) % 10
    if tenth == 8:
        return "validation"
    if tenth == 9:
        return "test"
    return "train"


def split_items(items: Iterable[T], text: Callable[[T], str]) -> dict[str, list[T]]:
    """Return the items by split. `text` gives the text that decides an item's split."""
    splits: dict[str, list[T]] = {name: [] for name in SPLITS}
    for item in items:
        splits[split_of(text(item))].append(item)
    return splits


def require_split(splits: dict[str, list[T]], name: str, source: str) -> list[T]:
    """Return a split, which must not be empty."""
    if not splits.get(name):
        raise empty_split_error(source, name)
    return splits[name]


def empty_split_error(source: str, name: str) -> InputError:
    return InputError(
        f"{source} has nothing in its {name} split. Give a folder with a '{name}' file, "
        "or a file large enough to be cut 80/10/10."
    )
