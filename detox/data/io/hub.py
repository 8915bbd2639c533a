"""Data sets of the `datasets` library as rows: on the Hub by name, or in a folder written by `save_to_disk`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from detox.data.rows import Row
from detox.runtime.errors import InputError, first_line_of

PREFIX = "hf:"
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class HubName(NamedTuple):
    name: str
    config: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, source: str) -> "HubName":
        name, *config_and_split = source.removeprefix(PREFIX).split(":")
        is_valid_name = _REPOSITORY.fullmatch(name) or (name and Path(name).is_dir())
        if len(config_and_split) > 2 or not is_valid_name:
            raise InputError(
                f"Cannot read '{source}'. Write hf:OWNER/NAME, hf:OWNER/NAME:CONFIG or hf:OWNER/NAME::SPLIT."
            )
        return cls(name, *(part or None for part in config_and_split))


RTP = HubName("allenai/real-toxicity-prompts", None, "train")


def is_on_hub(source: str) -> bool:
    return source == "rtp" or source.startswith(PREFIX)


def is_saved_dataset(folder: Path) -> bool:
    """Return whether a folder was written by `save_to_disk`, with several splits or with one."""
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library passes on whatever its HTTP client or Arrow raised.
        if Path(name).is_dir():
            raise InputError(
                f"Cannot load the data set {name}: {first_line_of(error)}. Check its files and names."
            ) from None
        raise InputError(
            f"Cannot load the data set {name} from the Hugging Face Hub: {first_line_of(error)}. "
            "Check the name and the connection, or give the path of a local copy in its place."
        ) from None


def hub_splits(hub_name: HubName, streaming: bool) -> dict[str, Any]:
    """Return the data set's splits by name, or only the one that is named.

    With `streaming`, nothing is downloaded until it is read.
    """
    import datasets

    with _explaining_errors(hub_name.name):
        loaded = datasets.load_dataset(hub_name.name, hub_name.config, split=hub_name.split, streaming=streaming)
    if hub_name.split:
        return {hub_name.split: loaded}
    return {str(split): dataset for split, dataset in loaded.items()}


def saved_splits(folder: Path) -> dict[str, Any]:
    import datasets

    with _explaining_errors(str(folder)):
        loaded = datasets.load_from_disk(str(folder))
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def dataset_rows(dataset: Any, name: str) -> Iterator[Row]:
    with _explaining_errors(name):
        for number, fields in enumerate(dataset, 1):
            yield Row(f"{name}, row {number}", fields)


def hub_rows(name: str, config: str | None, split: str) -> Iterator[Row]:
    """Return the rows of one split, which is downloaded in full and kept in the library's cache."""
    splits = hub_splits(HubName(name, config, split), streaming=False)
    return dataset_rows(splits[split], name)
