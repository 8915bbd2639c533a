"""Answers that are slow or paid for, each kept on disk as it arrives."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detox.runtime.errors import DetoxError, brief


class ResponseCache:
    """JSON values by a hash. Threads and processes may share the file, and a killed one loses nothing that it put."""

    def __init__(self, path: Path | None) -> None:
        """With no path, they last as long as this object."""
        self._path, self._lock = path, threading.Lock()
        with self._using():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._file = sqlite3.connect(path or ":memory:", timeout=60, check_same_thread=False)
            self._file.execute("PRAGMA synchronous = OFF")
            self._file.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, value TEXT)")

    def get(self, key: str) -> Any | None:
        with self._using():
            found = self._file.execute("SELECT value FROM answers WHERE key = ?", [key]).fetchall()
        return json.loads(found[0][0]) if found else None

    def count(self) -> int:
        with self._using():
            return self._file.execute("SELECT count(*) FROM answers").fetchall()[0][0]

    def put(self, values: Mapping[str, Any]) -> None:
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        with self._using(), self._file:
            self._file.executemany("REPLACE INTO answers VALUES (?, ?)", rows)

    def clear(self) -> None:
        with self._using(), self._file:
            self._file.execute("DELETE FROM answers")

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise DetoxError(
                f"Cannot keep answers in {self._path}: {brief(error)}. Check the disk, or remove the file."
            ) from None
