"""The cache: work that is slow or paid for is done once, and stored in SQLite files."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

from detox.runtime.errors import DetoxError, first_line_of
from detox.runtime.files import check_writable
from detox.runtime.hashing import digest
from detox.runtime.processes import on_main

T = TypeVar("T")

# Raise this when a key no longer determines the result that was stored under it.
_RESULT_FORMAT = 5
_LOCK_TIMEOUT_SECONDS = 60


class DamagedCacheError(DetoxError):
    """A file of the cache is not a sound SQLite database."""


def cache_folder() -> Path:
    return Path(os.environ.get("DETOX_CACHE") or user_cache_path("detox-lm"))


def check_cache() -> None:
    """Fail before any work is done if the cache folder cannot be written."""
    on_main(lambda: check_writable(cache_folder(), "Set DETOX_CACHE to another folder."))


class JsonCache:
    """JSON values by key, in one SQLite file. With no path, they last as long as this object.

    Threads and processes may share the file, and a process that is killed loses nothing that it has put.
    Users have paid for replies and scores that are stored in these files, so the table's layout must not change.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lock = threading.Lock()
        with self._access():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path or ":memory:", timeout=_LOCK_TIMEOUT_SECONDS, check_same_thread=False)
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, value TEXT)")

    def get(self, key: str) -> Any | None:
        """Return the value that is stored under `key`, or None."""
        with self._access():
            rows = self._database.execute("SELECT CAST(value AS BLOB) FROM answers WHERE key = ?", [key]).fetchall()
        if not rows:
            return None
        try:
            return json.loads(rows[0][0])
        except (ValueError, TypeError):  # A damaged value counts as absent, and the next `put` replaces it.
            return None

    def put(self, values: Mapping[str, Any]) -> None:
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        with self._access(), self._database:
            self._database.executemany("REPLACE INTO answers VALUES (?, ?)", rows)

    def count(self) -> int:
        with self._access():
            return self._database.execute("SELECT count(*) FROM answers").fetchall()[0][0]

    def clear(self) -> None:
        with self._access(), self._database:
            self._database.execute("DELETE FROM answers")

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _access(self) -> Iterator[None]:
        """Let one thread in at a time, and turn a failure into a message for the user."""
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            message = (
                f"Cannot keep answers in {self._path}: {first_line_of(error)}. Check the disk, or remove the file."
            )
            # A corrupt file raises this class itself. A full disk or a lock raises a subclass.
            if type(error) is sqlite3.DatabaseError:
                raise DamagedCacheError(message) from None
            raise DetoxError(message) from None


class ResultCache:
    """Computes each result of one model or judge once, and stores it in a `JsonCache`.

    `owner` identifies the model or judge. The files lie in the cache folder, or in a job's `folder` so that the job
    can resume. Every result can be computed again, so the files are safe to delete, and damaged ones are replaced.
    """

    def __init__(self, owner: Any, folder: Path | None = None) -> None:
        self._owner = owner
        self._folder = folder or cache_folder()
        self.reused = 0

    def get(self, kind: str, key: Any, compute: Callable[[], T], alone: bool = False) -> T:
        """Return the JSON value that `key` determines, and call `compute` only if it is not stored yet.

        All processes must make this call together, unless `alone` is set.
        """
        path = self._folder / kind.replace(" ", "-") / f"{digest(_RESULT_FORMAT, self._owner)}.sqlite"
        entry_key = digest(key)

        def run_once(work: Callable[[], Any]) -> Any:
            return work() if alone else on_main(work)

        stored_json = run_once(lambda: _read_result(path, entry_key))
        if stored_json is not None:
            self.reused += 1
            return json.loads(stored_json)
        result = compute()
        run_once(lambda: _write_result(path, entry_key, json.dumps(result)))
        return result


def _read_result(path: Path, key: str) -> str | None:
    """Return a result's JSON text, or None if it is absent or no longer matches its checksum."""
    if not path.is_file():
        return None
    try:
        with closing(JsonCache(path)) as cache:
            entry = cache.get(key)
    except DamagedCacheError:
        return None
    match entry:
        case [checksum, result_json] if checksum == digest(result_json):
            return result_json
    return None


def _write_result(path: Path, key: str, result_json: str) -> None:
    def write() -> None:
        with closing(JsonCache(path)) as cache:
            cache.put({key: [digest(result_json), result_json]})

    try:
        write()
    except DamagedCacheError:
        path.unlink(missing_ok=True)
        write()
