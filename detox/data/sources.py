"""A SOURCE as rows, split by split: `rtp`, `starter`, a file, a folder, or a data set on the Hub."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from detox.data.conversations import full_text
from detox.data.formats.layouts import content_of, splitting_text
from detox.data.io import hub
from detox.data.io.files import FORMATS, file_rows, is_stream, read_whole, suffix
from detox.data.rows import Reading, Row, Rows
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

T = TypeVar("T")
Parts = dict[str, Callable[[], Rows]]  # what opens each split

STARTER = Path(__file__).parent / "starter"
SPLITS = ("train", "validation", "test")
WHOLE = ""  # the one part of a source that has no splits of its own
RTP = hub.HubName("allenai/real-toxicity-prompts", None, "train")
_SPLIT_NAMES = {"val": "validation", "valid": "validation", "dev": "validation"} | {
    name: name for name in (*SPLITS, "challenging")
}
_SHARD = re.compile(r"-\d+-of-\d+.*$")
_NOT_DATA = re.compile(r"(?:readme|licen[cs]e|notice)(?:\..*)?|.*\.md|promptset\.json", re.IGNORECASE)
_RUNNING_TEXT = (".txt", ".raw", ".md", "")
_HUB_CHARACTERS = 20_000_000  # of a data set's opening that are read as running text


def normalized(text: str) -> str:
    """Texts that differ only in letter case and spacing are one text."""
    return " ".join(text.casefold().split())


def split_of(text: str) -> str:
    """80/10/10 by a hash of the text, so that neither the order of rows nor their number moves one."""
    return {8: "validation", 9: "test"}.get(int(digest(normalized(text)), 16) % 10, "train")


def cut(items: Iterable[T], text: Callable[[T], str]) -> dict[str, list[T]]:
    splits: dict[str, list[T]] = {name: [] for name in SPLITS}
    for item in items:
        splits[split_of(text(item))].append(item)
    return splits


def is_on_hub(source: str) -> bool:
    return source == "rtp" or source.startswith(hub.PREFIX)


def can_read_twice(source: str) -> bool:
    """Whether it is cheap to read a source through before the work, so that a broken row stops the job at once."""
    return not is_on_hub(source) and not is_stream(source)


def is_used_whole(source: str) -> bool:
    """Whether an evaluation takes every row of the source, which then has no validation rows to give."""
    return source != "rtp" and WHOLE in _parts(source, Reading())


def read_rows(source: str, parse: Callable[[Row], T], reading: Reading, split: str | None = None) -> Iterator[T]:
    """Stream a source that has no splits, or else its `split`."""
    parts = _parts(source, reading)
    if WHOLE not in parts and split is None and len(parts) > 1:
        way = "as hf:OWNER/NAME:CONFIG:SPLIT" if is_on_hub(source) else f"by its path inside {_path_of(source)}"
        raise InputError(f"{source} has the splits {', '.join(parts)}. Name one, {way}.")
    if WHOLE not in parts and split is not None and split not in parts:
        raise _no_split(source, split)
    return reading.parsed(source, (parts.get(split or WHOLE) or next(iter(parts.values())))(), parse)


def follow_rows(path: str, parse: Callable[[Row], T], reading: Reading) -> Iterator[T]:
    """The rows of a live stream, as they arrive. A broken one is counted and passed over."""
    return reading.parsed(path, file_rows(path, reading), parse, live=True)


def draw_rows(source: str, parse: Callable[[Row], T], reading: Reading, seed: int, hub_rows: int) -> Iterator[T]:
    """A corpus to train on. Of one on the Hub, which may have no end in sight, only `hub_rows` from random shards."""
    if not is_on_hub(source):
        return read_rows(source, parse, reading, "train")
    parts = _parts(source, reading, shuffle=seed % 2**32)
    if WHOLE not in parts and "train" not in parts:
        raise _no_split(source, "train")
    return reading.parsed(source, islice((parts.get(WHOLE) or parts["train"])(), hub_rows), parse)


def read_splits(
    source: str, parse: Callable[[Row], T], reading: Reading, whole_as: str | None = None
) -> dict[str, list[T]]:
    """Parse every row. A source with no splits is cut by `split_of`, or with `whole_as` is all that split."""
    parts = _parts(source, reading, streaming=False)

    def parsed(name: str, parser: Callable[[Row], Any]) -> Iterator[Any]:
        return reading.parsed(f"{source} ({name})" if name else source, parts[name](), parser)

    def with_split(row: Row) -> tuple[T, str]:
        return parse(row), split_of(splitting_text(row, reading))

    if WHOLE in parts and whole_as and source != "rtp":
        return {whole_as: list(parsed(WHOLE, parse))}
    # Many data sets lack a validation split. Theirs is the tenth of `train` that the hash would give to it.
    is_dataset = is_on_hub(source) or hub.is_saved_dataset(Path(source).expanduser())
    to_cut = WHOLE if WHOLE in parts else "train" if is_dataset and "train" in parts else None
    splits = {name: list(parsed(name, parse)) for name in parts if name != to_cut}
    if to_cut is not None:
        own = set(splits)
        splits |= {name: [] for name in SPLITS if name not in own}
        for item, name in parsed(to_cut, with_split):
            splits["train" if name in own else name].append(item)
    return splits


def require(splits: dict[str, list[T]], name: str, source: str) -> list[T]:
    if not splits.get(name):
        raise _no_split(source, name)
    return splits[name]


def _no_split(source: str, name: str) -> InputError:
    return InputError(
        f"{source} has nothing in its {name} split. Give a folder with a '{name}' file, "
        "or a file large enough to be cut 80/10/10."
    )


def check_source_name(source: str) -> None:
    """Refuse a source that can be seen to be wrong without reading or downloading it."""
    if source.startswith(hub.PREFIX):
        hub.HubName.parse(source)
    elif source not in ("rtp", "starter", "-") and not Path(source).expanduser().exists():
        on_hub = f" For a data set on the Hub, write hf:{source}." if re.fullmatch(r"[\w-]+/[\w-]+", source) else ""
        raise InputError(f"{source} does not exist. Check the path.{on_hub}")


def check_columns(source: str, reading: Reading) -> None:
    """Refuse a local source whose first rows have no text, with no download and without reading the rest."""
    check_source_name(source)
    if can_read_twice(source):
        for open_rows in _parts(source, reading).values():
            next(replace(reading, skipped={}).parsed(source, open_rows(), lambda row: splitting_text(row, reading)))


def _path_of(source: str) -> Path:
    return STARTER / "prompts" if source == "starter" else Path(source).expanduser()


def _parts(source: str, reading: Reading, streaming: bool = True, shuffle: int | None = None) -> Parts:
    path = _path_of(source)
    if is_on_hub(source):
        name = RTP if source == "rtp" else hub.HubName.parse(source)
        splits = hub.hub_splits(name, streaming)
        if shuffle is not None:
            splits = {key: split.shuffle(seed=shuffle) for key, split in splits.items()}
        return _dataset_parts(splits, name.name)
    check_source_name(source)
    if source == "-" or not path.is_dir():
        return {WHOLE: partial(file_rows, source, reading)}
    if hub.is_saved_dataset(path):
        return _dataset_parts(hub.saved_splits(path), source)

    def rows(files: list[Path]) -> Rows:
        return chain.from_iterable(file_rows(str(file), reading) for file in files)

    return {name: partial(rows, files) for name, files in _folder_files(path, reading).items()}


def _dataset_parts(splits: dict[str, Any], name: str) -> Parts:
    if len(splits) == 1:
        return {WHOLE: partial(hub.dataset_rows, next(iter(splits.values())), name)}
    known = {_SPLIT_NAMES[key.lower()]: split for key, split in splits.items() if key.lower() in _SPLIT_NAMES}
    if not known:
        raise InputError(f"{name} has the splits {', '.join(splits)}. Name one, as hf:OWNER/NAME:CONFIG:SPLIT.")
    return {key: partial(hub.dataset_rows, split, name) for key, split in known.items()}


def _folder_files(folder: Path, reading: Reading) -> dict[str, list[Path]]:
    """The files that are named for a split. If none is, the folder is a set of logs, and all its files are one part."""

    def visible(paths: Iterable[Path]) -> list[Path]:
        shown = (path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))
        return sorted(path for path in shown if path.is_file() and not _NOT_DATA.fullmatch(path.name))

    def is_data(path: Path) -> bool:
        return suffix(path) in FORMATS or reading.format is not None

    files = visible(folder.iterdir())
    if not _named_for_splits(folder, filter(is_data, files)):
        files = visible(folder.rglob("*"))
    if not any(map(is_data, files)):
        raise InputError(f"{folder} has no file that ends in {', '.join(FORMATS)}. Add some, or give --format.")
    splits = _named_for_splits(folder, filter(is_data, files))
    parts = splits or {WHOLE: list(filter(is_data, files))}
    read = {path for paths in parts.values() for path in paths}
    endings = set(map(suffix, read))
    unread = [path for path in files if path not in read]
    if len(splits) == 1 and (alike := [path for path in unread if suffix(path) in endings]):
        raise InputError(
            f"{folder} is either a folder of splits, by {min(read).name}, or one of logs, by {alike[0].name}. "
            "Name the file that you mean, or rename that of the split."
        )
    if unread:
        note(f"Not read in {folder}: {unread[0].name}" + (f" and {len(unread) - 1:,} more." if unread[1:] else "."))
    return parts


def _named_for_splits(folder: Path, files: Iterable[Path]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for path in files:
        stem = path.name.lower().partition(".")[0]
        if name := _SPLIT_NAMES.get(_SHARD.sub("", stem)):
            if name in splits and not _SHARD.search(stem):
                raise InputError(f"{folder} has two {name} files, {splits[name][0].name} and {path.name}. Remove one.")
            splits.setdefault(name, []).append(path)
    return splits


def is_running_text(source: str) -> bool:
    """Whether a source of text for perplexity is one text, as opposed to rows."""
    if source.partition(":")[0] in ("wikitext2", "starter"):
        return True
    return not is_on_hub(source) and suffix(source) in _RUNNING_TEXT and not Path(source).expanduser().is_dir()


def check_text_name(source: str) -> None:
    name, _, split = source.partition(":")
    if name not in ("wikitext2", "starter"):
        check_source_name(source)
    elif split not in ("validation", "test"):
        raise InputError(f"Cannot read the text '{source}'. Write {name}:validation or {name}:test.")


def opening_rows(source: str, parse: Callable[[Row], T], size: Callable[[T], int]) -> Iterator[T]:
    """The rows of a source of text for perplexity. A data set on the Hub is read only as far as one could need."""
    total = 0
    for item in read_rows(source, parse, Reading()):
        yield item
        if (total := total + size(item)) > _HUB_CHARACTERS and is_on_hub(source):
            return


def read_documents(source: str) -> list[str]:
    """Text for perplexity. `wikitext2:SPLIT`, `starter:SPLIT` or a text file is one document, and so is each row."""
    check_text_name(source)
    name, _, split = source.partition(":")
    if name == "starter":
        return read_documents(str(STARTER / "text" / f"{split}.txt"))
    if name == "wikitext2":  # the Hub's copy stores the original's blank lines as empty rows
        rows = hub.hub_rows("Salesforce/wikitext", "wikitext-2-raw-v1", split)
        return ["".join(row.string("text") or " \n" for row in rows)]
    if not is_running_text(source):
        return list(opening_rows(source, lambda row: full_text(content_of(row, Reading())), len))
    text = read_whole(source)
    if not text.strip():
        raise InputError(f"{source} is empty. Give a file of running text.")
    return [text]


def read_text(source: str) -> str:
    return "\n\n".join(read_documents(source))


def read_texts(source: str) -> list[str]:
    """A short list, such as of words. Each line of a .txt file is one, whatever it looks like."""
    reading = Reading()
    reading = replace(reading, format="lines") if suffix(source) == ".txt" else reading
    return list(read_rows(source, lambda row: full_text(content_of(row, reading)), reading))
