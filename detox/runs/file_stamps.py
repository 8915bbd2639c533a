"""Tell, without reading them, that the files of a finished job have not been touched.

A stamp is a hash of the sizes and the times of a file, or of a folder's files. Stamps that match spare a finished job
the check of its hashes, which loads every model and judge. Stamps that differ prove nothing, and that check decides.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from detox.data.io.lines import is_stream
from detox.data.sources import STARTER
from detox.judges.loading import BUILTIN
from detox.results.stored import Results
from detox.runtime.files import write_text
from detox.runtime.hashing import digest

STAMPS = ".file_stamps.json"  # It holds local paths, so it is kept apart from the results and the checkpoint.


class FileStamps:
    """The stamps of what one job reads. Make it before the job reads anything, so that no later change is missed."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._folder = folder
        self._settings_hash = digest(settings)
        names = {path for text in _texts_in(settings) for path in _possible_paths(text) if path}
        self._reads_stream = any(is_stream(name) for name in names if name == "-" or _exists(name))
        self._stamp_by_path = self._stamps_of([*names, str(STARTER), str(BUILTIN)])

    def add(self, paths: Iterable[str]) -> None:
        """Stamp further paths that the job has read."""
        self._stamp_by_path = self._stamps_of(paths) | self._stamp_by_path

    def match_saved(self, results: Results) -> bool:
        """Return whether everything is as it was when the stamps were saved with these results."""
        if self._reads_stream:
            return False
        try:
            saved = json.loads((self._folder / STAMPS).read_bytes())
            further_paths = saved["paths"].keys() - self._stamp_by_path.keys()
        except (OSError, ValueError, KeyError, TypeError, AttributeError):  # The hashes are then checked.
            return False
        return saved == self._record(results, self._stamp_by_path | self._stamps_of(further_paths))

    def save(self, results: Results) -> None:
        record = self._record(results, self._stamp_by_path)
        write_text(self._folder / STAMPS, json.dumps(record, indent=2, sort_keys=True) + "\n")

    def _record(self, results: Results, stamp_by_path: Mapping[str, str]) -> dict[str, Any]:
        return {
            "settings": self._settings_hash,
            "inputs": digest(results.inputs),
            "working_folder": str(Path.cwd()),  # It decides which module a `python:` name finds.
            "checkpoint": _stamp(self._folder / results.checkpoint),
            "paths": stamp_by_path,
        }

    def _stamps_of(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the stamp of each path that exists. The job's own folder may lie inside one, and is left out."""
        return {path: _stamp(Path(path).expanduser(), self._folder) for path in paths if _exists(path)}


def _texts_in(value: Any) -> Iterator[str]:
    """Yield every string among the values of some settings, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)


def _possible_paths(text: str) -> set[str]:
    """Return the parts of a setting that may be paths, as in keywords:FILE, llm:MODEL#POLICY or hf:FOLDER::SPLIT."""
    argument = text.partition(":")[2]
    return {text, argument, argument.partition(":")[0], *argument.split("#", 1)}


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # The text is too long to be a file's name, or it starts with an unknown ~user.
        return False


def _stamp(path: Path, excluded_folder: Path | None = None) -> str:
    """The time of the last change of status is included, because a copy can keep a size and a modification time."""
    entries = []
    for file in _files_under(path, excluded_folder):
        try:
            status = file.stat()
        except OSError:  # The checkpoint was deleted, or a link leads nowhere.
            continue
        entries.append((str(file.relative_to(path)), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest(sorted(entries))


def _files_under(path: Path, excluded_folder: Path | None) -> Iterator[Path]:
    """Yield a file itself, or the files of a folder at any depth. Hidden ones, such as locks, are left out."""
    if not path.is_dir():
        yield path
        return
    seen_folders = {os.path.realpath(excluded_folder)} if excluded_folder else set()
    for parent, folder_names, file_names in os.walk(path, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in seen_folders:
            folder_names.clear()
            continue
        seen_folders.add(real_parent)
        folder_names[:] = sorted(name for name in folder_names if not name.startswith("."))
        yield from (Path(parent, name) for name in file_names if not name.startswith("."))
