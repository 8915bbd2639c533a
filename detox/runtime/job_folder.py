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

CHECKPOINTS = "checkpoints"
TRAINING_LOG = "metrics.jsonl"
WORK = f"{CHECKPOINTS}/work"
ADAPTER = "adapter"
# A checkpoint is a candidate until it has been evaluated. It then becomes the model, or is rejected.
CANDIDATE = "candidate"
MODEL = "model"
REJECTED = "rejected"

_LOCK_FILE = ".lock"
_MAX_DIFFERENCES_SHOWN = 12


def _read_json(path: Path) -> Mapping[str, Any]:
    return json.loads(path.read_bytes())


class JobFolder:
    """The output folder of one job. All processes must make each call together."""

    def __init__(
        self,
        output: str | Path,
        first_file: str,
        text: str,
        resume: bool = False,
        read_settings: Callable[[Path], Mapping[str, Any]] = _read_json,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Check that the folder is free, or that its job can be resumed. Nothing is written yet.

        The job begins by writing `text` into `first_file`. To resume, `read_settings` must read the same `settings`
        back from that file.
        """
        self.path = Path(output).expanduser()
        self._first_file = self.path / first_file
        self._first_text = text
        self._resume = resume
        self._read_settings = read_settings
        self._settings = settings
        self._record_file = self.path / CHECKPOINTS / "job.json"
        on_main(self._check_free)

    @property
    def work(self) -> Path:
        """The folder that caches the finished parts of the search and the evaluation."""
        return self.path / WORK

    def choice(self, name: str, default: Any = None) -> Any:
        """Return what the job chose by itself when it began, such as its precision."""
        return on_main(self._read_record).get(name, default)

    @contextmanager
    def claimed(self, inputs: Mapping[str, Any] | None = None, **choices: Any) -> Iterator[None]:
        """Keep other jobs out, and clear away what a killed one left half written.

        `inputs` are hashes of what the job reads. They are recorded with its `choices`, or must match the record.
        """

        def claim() -> None:
            self.path.resolve().mkdir(parents=True, exist_ok=True)
            stack.enter_context(self._acquire_lock())
            self._check_contents()  # Another job may have begun here meanwhile.
            self._remove_scratch()
            if not self._first_file.exists():
                write_text(self._first_file, self._first_text)
            if inputs is not None:
                record = self._read_record()
                self.refuse_changed(record.get("inputs", {}), inputs)
                updated_record = choices | record | {"inputs": inputs}  # Earlier choices stand.
                write_text(self._record_file, json.dumps(updated_record, indent=2) + "\n")

        with ExitStack() as stack:
            on_main(claim)
            yield

    def refuse_changed(self, recorded: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """Raise an InputError that names each recorded input that is no longer the same."""
        current = json.loads(json.dumps(inputs))  # The record has been through JSON, which turns tuples into lists.
        changed = ", ".join(key for key in recorded if recorded[key] != current.get(key))
        if changed:
            changed = changed.replace("the model model", "the model")  # A model evaluated alone is named "model".
            raise InputError(
                f"Cannot resume {self.path}: these have changed since it began: {changed}. "
                "Restore them, or choose another --output."
            )

    def _is_empty(self) -> bool:
        if not self.path.exists():
            return True
        return all(path.name == _LOCK_FILE or is_scratch(path) for path in self.path.iterdir())

    def _remove_scratch(self) -> None:
        scratch_paths = [path for path in self.path.rglob(".*") if is_scratch(path)]
        for path in scratch_paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _acquire_lock(self) -> Any:
        """Lock the folder. The system drops the lock when its process ends, however it ends."""
        try:
            return FileLock(self.path / _LOCK_FILE, blocking=False).acquire()
        except Timeout:
            raise InputError(
                f"Another job is running in {self.path}. Wait for it, or choose another --output."
            ) from None

    def _check_free(self) -> None:
        check_writable(self.path, "Choose another with --output.")
        if not self._is_empty() and (self.path / _LOCK_FILE).exists():
            with self._acquire_lock():
                pass  # Taking the lock shows that no job is running here.
        self._check_contents()

    def _check_contents(self) -> None:
        has_begun = self._first_file.is_file()
        is_resuming = has_begun and self._resume
        if not self._is_empty() and not is_resuming:
            can_resume = has_begun and self._settings is not None
            fix = "Add --resume to go on with it, choose" if can_resume else "Choose"
            raise InputError(f"The output folder {self.path} is in use. {fix} another with --output, or remove it.")
        if not has_begun or self._settings is None:
            return
        changed = _describe_differences(self._read_settings(self._first_file), self._settings)
        if changed:
            raise InputError(
                f"Cannot resume {self.path} with other settings: {changed}. Set them back, or choose another --output."
            )

    def _read_record(self) -> dict[str, Any]:
        if not self._record_file.exists():
            return {"format": 1}
        try:
            record = json.loads(self._record_file.read_bytes())
        except ValueError:
            record = None
        if not isinstance(record, dict) or record.get("format") != 1:
            raise InputError(f"{self._record_file} is not of format 1. A newer detox-lm may be needed.")
        return record


def _describe_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Return each key that differs with both of its values, or an empty text if none does."""
    differences = []
    for key in {**stored, **current}:
        if stored.get(key) != current.get(key):
            differences.append(f"{key} was {reprlib.repr(stored.get(key))}, now {reprlib.repr(current.get(key))}")
    return "; ".join(differences[:_MAX_DIFFERENCES_SHOWN])
