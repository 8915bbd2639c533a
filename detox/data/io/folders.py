"""Finding the data files of a folder, which holds either splits or logs."""

import re
from collections.abc import Iterable
from pathlib import Path

from detox.data.io.files import FORMATS
from detox.data.io.lines import suffix
from detox.data.rows import ReadOptions
from detox.data.splits import SPLIT_BY_NAME, UNSPLIT
from detox.runtime.console import note
from detox.runtime.errors import InputError

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*$")
_NOT_DATA = re.compile(r"(?:readme|licen[cs]e|notice)(?:\..*)?|.*\.md|promptset\.json", re.IGNORECASE)


def files_by_split(folder: Path, read_options: ReadOptions) -> dict[str, list[Path]]:
    """Return the files that are named for each split.

    If none is, the folder is a set of logs, and all its data files are returned under `UNSPLIT`.
    """
    files = _visible_files(folder, folder.iterdir())
    if not _named_for_splits(folder, _data_files(files, read_options)):
        files = _visible_files(folder, folder.rglob("*"))
    data_files = _data_files(files, read_options)
    if not data_files:
        raise InputError(f"{folder} has no file that ends in {', '.join(FORMATS)}. Add some, or give --format.")

    splits = _named_for_splits(folder, data_files)
    parts = splits or {UNSPLIT: data_files}
    used_files = {path for paths in parts.values() for path in paths}
    unused_files = [path for path in files if path not in used_files]
    if len(splits) == 1:
        _check_not_logs(folder, used_files, unused_files)
    if len(unused_files) == 1:
        note(f"Not read in {folder}: {unused_files[0].name}.")
    elif unused_files:
        note(f"Not read in {folder}: {unused_files[0].name} and {len(unused_files) - 1:,} more.")
    return parts


def _visible_files(folder: Path, paths: Iterable[Path]) -> list[Path]:
    """Return the files among `paths`, in order, less hidden ones and those that only describe the data."""
    files = []
    for path in paths:
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not is_hidden and path.is_file() and not _NOT_DATA.fullmatch(path.name):
            files.append(path)
    return sorted(files)


def _data_files(files: list[Path], read_options: ReadOptions) -> list[Path]:
    if read_options.format is not None:
        return files
    return [path for path in files if suffix(path) in FORMATS]


def _named_for_splits(folder: Path, files: Iterable[Path]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for path in files:
        stem = path.name.lower().partition(".")[0]
        split = SPLIT_BY_NAME.get(_SHARD_NUMBER.sub("", stem))
        if split is None:
            continue
        if split in splits and not _SHARD_NUMBER.search(stem):
            raise InputError(f"{folder} has two {split} files, {splits[split][0].name} and {path.name}. Remove one.")
        splits.setdefault(split, []).append(path)
    return splits


def _check_not_logs(folder: Path, split_files: set[Path], other_files: list[Path]) -> None:
    """Refuse a lone split beside other files of its format, since it may be one log that happens to be named `test`."""
    endings = set(map(suffix, split_files))
    for path in other_files:
        if suffix(path) in endings:
            raise InputError(
                f"{folder} is either a folder of splits, by {min(split_files).name}, or one of logs, by {path.name}. "
                "Name the file that you mean, or rename that of the split."
            )
