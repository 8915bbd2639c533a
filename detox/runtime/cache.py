"""Results that are computed once, and kept on disk."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

from detox.runtime.files import check_writable, write_text
from detox.runtime.hashing import digest
from detox.runtime.processes import on_main

T = TypeVar("T")


_CACHE_FORMAT = 5


def cache_folder() -> Path:
    return Path(os.environ.get("DETOX_CACHE") or user_cache_path("detox-lm"))


def check_cache() -> None:
    on_main(lambda: check_writable(cache_folder(), "Set DETOX_CACHE to another folder."))


class ResultCache:
    """One model's results, each computed once: in the cache, or in a job's own folder so that it can resume.

    All processes must call `get` together. Every entry can be made again, so either place is safe to delete.
    """

    def __init__(self, owner: Any, folder: Path | None = None) -> None:
        self._owner, self._folder = owner, folder or cache_folder()
        self.reused = 0

    def get(self, kind: str, key: Any, compute: Callable[[], T], alone: bool = False) -> T:
        """The JSON value that `key` determines. With `alone`, the other processes take no part."""
        once: Callable[[Callable[[], Any]], Any] = (lambda work: work()) if alone else on_main
        path = self._folder / kind.replace(" ", "-") / f"{digest(_CACHE_FORMAT, self._owner, key)}.json"
        stored = once(lambda: _read_entry(path))
        if stored is not None:
            self.reused += 1
            return json.loads(stored)
        value = compute()
        once(lambda: _write_entry(path, json.dumps(value)))
        return value


def _write_entry(path: Path, text: str) -> None:
    write_text(path, f"{digest(text)}\n{text}")


def _read_entry(path: Path) -> str | None:
    """None for an entry that is absent, or that no longer has the hash on its first line."""
    if not path.is_file():
        return None
    stored_digest, _, text = path.read_text(encoding="utf-8", errors="replace").partition("\n")
    return text if digest(text) == stored_digest else None
