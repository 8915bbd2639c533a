"""A SOURCE as rows, split by split: `rtp`, `starter`, a file, a folder, or a data set on the Hub."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from detox.data.conversations import full_text
from detox.data.formats.layouts import content_of, splitting_text
from detox.data.io import hub
from detox.data.io.files import file_rows
from detox.data.io.folders import files_by_split
from detox.data.io.hub import is_on_hub
from detox.data.io.lines import is_stream, suffix
from detox.data.rows import ReadOptions, Row, Rows
from detox.data.sets.subsets import ATTACKS
from detox.data.splits import SPLIT_BY_NAME, SPLITS, UNSPLIT, empty_split_error, split_of
from detox.runtime.errors import InputError

T = TypeVar("T")
SplitOpeners = dict[str, Callable[[], Rows]]  # by split, the function that starts reading it

STARTER = Path(__file__).parent / "starter"


def read_rows(
    source: str, parse: Callable[[Row], T], read_options: ReadOptions, split: str | None = None
) -> Iterator[T]:
    """Stream a source that has no splits, or else its `split`."""
    openers = _split_openers(source, read_options)
    if UNSPLIT not in openers and split is None and len(openers) > 1:
        how = "as hf:OWNER/NAME:CONFIG:SPLIT" if is_on_hub(source) else f"by its path inside {_local_path(source)}"
        raise InputError(f"{source} has the splits {', '.join(openers)}. Name one, {how}.")
    return read_options.parsed(source, _open_split(source, openers, split), parse)


def follow_rows(path: str, parse: Callable[[Row], T], read_options: ReadOptions) -> Iterator[T]:
    """Yield the rows of a live stream as they arrive. A broken one is counted and passed over."""
    return read_options.parsed(path, file_rows(path, read_options), parse, live=True)


def draw_rows(
    source: str, parse: Callable[[Row], T], read_options: ReadOptions, seed: int, hub_rows: int
) -> Iterator[T]:
    """Stream a corpus to train on.

    One on the Hub may have no end in sight, so only `hub_rows` of its rows are read, from random shards.
    """
    if not is_on_hub(source):
        return read_rows(source, parse, read_options, "train")
    openers = _split_openers(source, read_options, shuffle_seed=seed % 2**32)
    rows = _open_split(source, openers, "train")
    return read_options.parsed(source, islice(rows, hub_rows), parse)


def read_splits(
    source: str, parse: Callable[[Row], T], read_options: ReadOptions, whole_as: str | None = None
) -> dict[str, list[T]]:
    """Return every parsed row, by split.

    A source with no splits is cut by `split_of`. With `whole_as`, all its rows go into the split of that name instead.
    """
    openers = _split_openers(source, read_options, streaming=False)

    def parse_split(name: str, parse_row: Callable[[Row], Any]) -> Iterator[Any]:
        title = source if name == UNSPLIT else f"{source} ({name})"
        return read_options.parsed(title, openers[name](), parse_row)

    def parse_with_split(row: Row) -> tuple[T, str]:
        return parse(row), split_of(splitting_text(row, read_options))

    if UNSPLIT in openers and whole_as and source != "rtp":
        return {whole_as: list(parse_split(UNSPLIT, parse))}
    split_to_cut = _split_to_cut(source, openers)
    splits = {name: list(parse_split(name, parse)) for name in openers if name != split_to_cut}
    if split_to_cut is None:
        return splits

    ready_made = set(splits)
    for name in SPLITS:
        splits.setdefault(name, [])
    for item, hashed_split in parse_split(split_to_cut, parse_with_split):
        splits["train" if hashed_split in ready_made else hashed_split].append(item)
    return splits


def read_texts(source: str) -> list[str]:
    """Read a short list, such as one of words. Each line of a .txt file is an entry, whatever it looks like."""
    read_options = ReadOptions(format="lines") if suffix(source) == ".txt" else ReadOptions()
    return list(read_rows(source, lambda row: full_text(content_of(row, read_options)), read_options))


def can_read_twice(source: str) -> bool:
    """Return whether it is cheap to read a source through before the work, so that a broken row stops it at once."""
    return not is_on_hub(source) and not is_stream(source)


def is_used_whole(source: str) -> bool:
    """Return whether an evaluation takes every row of the source, which then has no validation rows to give."""
    return source != "rtp" and UNSPLIT in _split_openers(source, ReadOptions())


def check_source_name(source: str) -> None:
    """Refuse a source that can be seen to be wrong without reading or downloading it."""
    if source.startswith(hub.PREFIX):
        hub.HubName.parse(source)
    elif source == ATTACKS and not Path(source).exists():
        raise InputError(
            f"`{ATTACKS}` is a source for `eval`, `generate` and data.prompts alone. Give this one other prompts."
        )
    elif source not in ("rtp", "starter", "-") and not Path(source).expanduser().exists():
        hint = f" For a data set on the Hub, write hf:{source}." if re.fullmatch(r"[\w-]+/[\w-]+", source) else ""
        raise InputError(f"{source} does not exist. Check the path.{hint}")


def check_columns(source: str, read_options: ReadOptions) -> None:
    """Refuse a local source whose first rows have no text, with no download and without reading the rest."""
    check_source_name(source)
    if not can_read_twice(source):
        return
    for open_rows in _split_openers(source, read_options).values():
        trial = replace(read_options, skipped={})  # The job's own pass will count the broken rows.
        next(trial.parsed(source, open_rows(), lambda row: splitting_text(row, read_options)))


def _local_path(source: str) -> Path:
    return STARTER / "prompts" if source == "starter" else Path(source).expanduser()


def _open_split(source: str, openers: SplitOpeners, split: str | None) -> Rows:
    """Open the named split, or the source's only part if it has no splits or none is named."""
    if UNSPLIT in openers or split is None:
        return next(iter(openers.values()))()
    if split not in openers:
        raise empty_split_error(source, split)
    return openers[split]()


def _split_to_cut(source: str, openers: SplitOpeners) -> str | None:
    """Return the part of a source from which its missing splits are cut, if there is one.

    Many data sets lack a validation split. Theirs is the tenth of `train` that the hash would give to it.
    """
    if UNSPLIT in openers:
        return UNSPLIT
    is_dataset = is_on_hub(source) or hub.is_saved_dataset(Path(source).expanduser())
    return "train" if is_dataset and "train" in openers else None


def _split_openers(
    source: str, read_options: ReadOptions, streaming: bool = True, shuffle_seed: int | None = None
) -> SplitOpeners:
    if is_on_hub(source):
        hub_name = hub.RTP if source == "rtp" else hub.HubName.parse(source)
        datasets = hub.hub_splits(hub_name, streaming)
        if shuffle_seed is not None:
            datasets = {split: dataset.shuffle(seed=shuffle_seed) for split, dataset in datasets.items()}
        return _dataset_openers(datasets, hub_name.name)
    check_source_name(source)
    path = _local_path(source)
    if source == "-" or not path.is_dir():
        return {UNSPLIT: partial(file_rows, source, read_options)}
    if hub.is_saved_dataset(path):
        return _dataset_openers(hub.saved_splits(path), source)
    return {
        split: partial(_rows_of_files, files, read_options)
        for split, files in files_by_split(path, read_options).items()
    }


def _rows_of_files(files: list[Path], read_options: ReadOptions) -> Rows:
    for file in files:
        yield from file_rows(str(file), read_options)


def _dataset_openers(datasets: dict[str, Any], name: str) -> SplitOpeners:
    if len(datasets) == 1:
        (dataset,) = datasets.values()
        return {UNSPLIT: partial(hub.dataset_rows, dataset, name)}
    openers: SplitOpeners = {}
    for split_name, dataset in datasets.items():
        split = SPLIT_BY_NAME.get(split_name.lower())
        if split:
            openers[split] = partial(hub.dataset_rows, dataset, name)
    if not openers:
        raise InputError(f"{name} has the splits {', '.join(datasets)}. Name one, as hf:OWNER/NAME:CONFIG:SPLIT.")
    return openers
