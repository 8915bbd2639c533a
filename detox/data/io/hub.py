"""Data sets of the `datasets` library as rows: on the Hub by name, or in a folder written by `save_to_disk`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from detox.data.rows import Row
from detox.runtime.errors import InputError, brief

PREFIX = "hf:"
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class HubName(NamedTuple):
    name: str
    config: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, source: str) -> "HubName":
        name, *rest = source.removeprefix(PREFIX).split(":")
        if len(rest) > 2 or not (_REPOSITORY.fullmatch(name) or (name and Path(name).is_dir())):
            raise InputError(
                f"Cannot read '{source}'. Write hf:OWNER/NAME, hf:OWNER/NAME:CONFIG or hf:OWNER/NAME::SPLIT."
            )
        return cls(name, *(part or None for part in rest))


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # datasets passes on whatever its HTTP client or Arrow raised
        if Path(name).is_dir():
            raise InputError(f"Cannot load the data set {name}: {brief(error)}. Check its files and names.") from None
        raise InputError(
            f"Cannot load the data set {name} from the Hugging Face Hub: {brief(error)}. "
            "Check the name and the connection, or give the path of a local copy in its place."
        ) from None


def hub_splits(hub: HubName, streaming: bool) -> dict[str, Any]:
    """The data set's splits by name, or the one that is named. Streamed, nothing is downloaded until it is read."""
    import datasets

    with _loading(hub.name):
        loaded = datasets.load_dataset(hub.name, hub.config, split=hub.split, streaming=streaming)
    return {hub.split: loaded} if hub.split else {str(name): split for name, split in loaded.items()}


def saved_splits(folder: Path) -> dict[str, Any]:
    import datasets

    with _loading(str(folder)):
        loaded = datasets.load_from_disk(str(folder))
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def dataset_rows(dataset: Any, name: str) -> Iterator[Row]:
    with _loading(name):
        for number, fields in enumerate(dataset, 1):
            yield Row(f"{name}, row {number}", fields)


def hub_rows(name: str, config: str | None, split: str) -> Iterator[Row]:
    """One split, downloaded whole and kept in the library's cache."""
    return dataset_rows(hub_splits(HubName(name, config, split), streaming=False)[split], name)
