"""A job's output folder: one job at a time, and resumed only with the settings and inputs that it began with."""

import json
import reprlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from detox.runtime.errors import InputError
from detox.runtime.files import check_writable, is_scratch, write_text
from detox.runtime.processes import on_main

_LOCK = ".lock"
CHECKPOINTS, TRAINING_LOG = "checkpoints", "metrics.jsonl"


def _is_empty(folder: Path) -> bool:
    return not folder.exists() or (
        folder.is_dir() and all(path.name == _LOCK or is_scratch(path) for path in folder.iterdir())
    )


def _acquire(folder: Path) -> Any:
    """The system drops the lock when its process ends, however it ends."""
    try:
        return FileLock(folder / _LOCK, blocking=False).acquire()
    except Timeout:
        raise InputError(f"Another job is running in {folder}. Wait for it, or choose another --output.") from None


def _check_contents(folder: Path, first: str, resume: bool) -> None:
    begun = (folder / first).is_file()
    if not _is_empty(folder) and not (begun and resume):
        fix = "Add --resume to go on with it, choose" if begun else "Choose"
        raise InputError(f"The output folder {folder} is in use. {fix} another with --output, or remove it.")


def check_folder(folder: Path, first: str, resume: bool) -> None:
    """Fail early where `holding` would. `first` is the file that this kind of job writes first."""
    check_writable(folder, "Choose another with --output.")
    if not _is_empty(folder) and (folder / _LOCK).exists():
        with _acquire(folder):
            pass
    _check_contents(folder, first, resume)


@contextmanager
def holding(folder: Path, first: str, text: str, resume: bool) -> Iterator[None]:
    """Keep other jobs out, write the first file, and clear away what a killed job left half written."""

    def take() -> None:
        folder.resolve().mkdir(parents=True, exist_ok=True)
        stack.enter_context(_acquire(folder))
        _check_contents(folder, first, resume)
        for path in [path for path in folder.rglob(".*") if is_scratch(path)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if not (folder / first).exists():
            write_text(folder / first, text)

    with ExitStack() as stack:
        on_main(take)
        yield


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Each key that differs, with both values."""
    keys = [key for key in {**stored, **given} if stored.get(key) != given.get(key)]
    return "; ".join(f"{key} was {reprlib.repr(stored.get(key))}, now {reprlib.repr(given.get(key))}" for key in keys)


def refuse_changed_inputs(folder: Path, recorded: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    given = json.loads(json.dumps(inputs))
    if changed := [key for key in recorded if recorded[key] != given.get(key)]:
        raise InputError(
            f"Cannot resume {folder}: these have changed since it began: {', '.join(changed)}. "
            "Restore them, or choose another --output."
        )


class Record:
    """`checkpoints/job.json`: what a job chose by itself, and hashes of what it read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / CHECKPOINTS / "job.json"

    def read(self) -> dict[str, Any]:
        return on_main(self._read)

    def _read(self) -> dict[str, Any]:
        try:
            stored = json.loads(self._path.read_bytes()) if self._path.exists() else {"format": 1}
        except ValueError:
            stored = None
        if not isinstance(stored, dict) or stored.get("format") != 1:
            raise InputError(f"{self._path} is not of format 1. A newer detox-lm may be needed.")
        return stored

    def settle(self, inputs: Mapping[str, Any], **choices: Any) -> None:
        """Write the record, or refuse inputs that are not those which it has."""

        def work() -> None:
            stored = self._read()
            refuse_changed_inputs(self._folder, stored.get("inputs", {}), inputs)
            write_text(self._path, json.dumps(choices | stored | {"inputs": inputs}, indent=2) + "\n")

        on_main(work)
