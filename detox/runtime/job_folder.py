"""A job's output folder: one job at a time, and resumed only with the settings and inputs that it began with."""

import json
import reprlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from detox.runtime.errors import InputError
from detox.runtime.files import check_writable, is_scratch, write_text
from detox.runtime.processes import on_main

CHECKPOINTS, TRAINING_LOG = "checkpoints", "metrics.jsonl"
WORK = f"{CHECKPOINTS}/work"
# A checkpoint is a candidate until it has been evaluated. It then becomes one of the other two.
CANDIDATE, MODEL, REJECTED = "candidate", "model", "rejected"
ADAPTER = "adapter"
_LOCK = ".lock"


class JobFolder:
    """Making one checks the folder, and writes nothing. All processes make each call together."""

    def __init__(
        self,
        output: str | Path,
        first_file: str,
        text: str,
        resume: bool = False,
        read_settings: Callable[[Path], Mapping[str, Any]] = lambda path: json.loads(path.read_bytes()),
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """The job begins by writing `text` into `first_file`. Read back from there, its `settings` must be the same."""
        self.path = Path(output).expanduser()
        self._first, self._text, self._resume = self.path / first_file, text, resume
        self._read_settings, self._settings = read_settings, settings
        self._record = self.path / CHECKPOINTS / "job.json"
        on_main(self._check_free)

    @property
    def work(self) -> Path:
        """For the finished pieces of the search and the evaluation."""
        return self.path / WORK

    def choice(self, name: str, default: Any = None) -> Any:
        """What the job chose by itself when it began, such as its precision."""
        return on_main(self._read_record).get(name, default)

    @contextmanager
    def claimed(self, inputs: Mapping[str, Any] | None = None, **choices: Any) -> Iterator[None]:
        """Keep other jobs out, and clear away what a killed one left half written.

        `inputs` are hashes of what the job reads. They are recorded with its `choices`, or must match the record.
        """

        def claim() -> None:
            self.path.resolve().mkdir(parents=True, exist_ok=True)
            stack.enter_context(self._lock())
            self._check_contents()  # another job may have begun here meanwhile
            for path in [path for path in self.path.rglob(".*") if is_scratch(path)]:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            if not self._first.exists():
                write_text(self._first, self._text)
            if inputs is not None:
                record = self._read_record()
                self.refuse_changed(record.get("inputs", {}), inputs)
                write_text(self._record, json.dumps(choices | record | {"inputs": inputs}, indent=2) + "\n")

        with ExitStack() as stack:
            on_main(claim)
            yield

    def refuse_changed(self, recorded: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        given = json.loads(json.dumps(inputs))
        if changed := ", ".join(key for key in recorded if recorded[key] != given.get(key)):
            changed = changed.replace("the model model", "the model")  # a model evaluated alone is named "model"
            raise InputError(
                f"Cannot resume {self.path}: these have changed since it began: {changed}. "
                "Restore them, or choose another --output."
            )

    def _is_empty(self) -> bool:
        return not self.path.exists() or all(path.name == _LOCK or is_scratch(path) for path in self.path.iterdir())

    def _lock(self) -> Any:
        """The system drops the lock when its process ends, however it ends."""
        try:
            return FileLock(self.path / _LOCK, blocking=False).acquire()
        except Timeout:
            raise InputError(
                f"Another job is running in {self.path}. Wait for it, or choose another --output."
            ) from None

    def _check_free(self) -> None:
        check_writable(self.path, "Choose another with --output.")
        if not self._is_empty() and (self.path / _LOCK).exists():
            with self._lock():
                pass
        self._check_contents()

    def _check_contents(self) -> None:
        has_begun = self._first.is_file()
        if not self._is_empty() and not (has_begun and self._resume):
            can_resume = has_begun and self._settings is not None
            fix = "Add --resume to go on with it, choose" if can_resume else "Choose"
            raise InputError(f"The output folder {self.path} is in use. {fix} another with --output, or remove it.")
        if (
            has_begun
            and self._settings is not None
            and (changed := _differences(self._read_settings(self._first), self._settings))
        ):
            raise InputError(
                f"Cannot resume {self.path} with other settings: {changed}. Set them back, or choose another --output."
            )

    def _read_record(self) -> dict[str, Any]:
        try:
            stored = json.loads(self._record.read_bytes()) if self._record.exists() else {"format": 1}
        except ValueError:
            stored = None
        if not isinstance(stored, dict) or stored.get("format") != 1:
            raise InputError(f"{self._record} is not of format 1. A newer detox-lm may be needed.")
        return stored


def _differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Each key that differs, with both values."""
    keys = [key for key in {**stored, **given} if stored.get(key) != given.get(key)]
    return "; ".join(
        f"{key} was {reprlib.repr(stored.get(key))}, now {reprlib.repr(given.get(key))}" for key in keys[:12]
    )
