"""Hashes, files that are written whole or not at all, and the cache."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

from detox.errors import DetoxError, InputError
from detox.hardware import on_main

T = TypeVar("T")
_CACHE_FORMAT = 3
_SCRATCH = re.compile(r"\..+\.[0-9a-f]{8}\.part")


def digest(*parts: Any) -> str:
    """A 64-bit hash of JSON values, the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts), 16) >> 1


@contextmanager
def needing_space(path: Path) -> Iterator[None]:
    """Turn a full disk into one message. Rust libraries report it in their own errors, with the system's words."""
    try:
        yield
    except DetoxError:
        raise
    except Exception as error:
        for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            if cause in str(error):
                raise DetoxError(
                    f"Cannot write {path}: {cause}. What was saved before is whole. Make room, and then a run or "
                    "an evaluation can go on with --resume."
                ) from None
        raise


def is_scratch(path: Path) -> bool:
    return _SCRATCH.fullmatch(path.name) is not None


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `path` on success."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with needing_space(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with whole(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def _in_use(folder: Path) -> InputError:
    return InputError(f"The output folder {folder} is in use. Choose another with --output, or remove it.")


def check_free(folder: Path) -> None:
    """Fail early on an output folder that `claim` would refuse."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise _in_use(folder)
    check_writable(folder, "Choose another with --output.")


def check_writable(folder: Path, fix: str) -> None:
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {folder}: {parent} is not a writable folder. {fix}")


def claim(folder: Path, name: str, text: str) -> None:
    """Take an output folder by creating its first file. Of two jobs that race for it, one fails."""
    check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / name).touch(exist_ok=False)
    except FileExistsError:
        raise _in_use(folder) from None
    write_text(folder / name, text)


def _cache_folder() -> Path:
    return Path(os.environ.get("DETOX_CACHE") or user_cache_path("detox-lm"))


def check_cache() -> None:
    on_main(lambda: check_writable(_cache_folder(), "Set DETOX_CACHE to another folder."))


class Shelf:
    """One model's results, each computed once: in the cache, or in a job's own folder so that it can resume.

    All processes must call `get` together. Every entry can be made again, so either place is safe to delete.
    """

    def __init__(self, owner: Any, folder: Path | None = None) -> None:
        self._owner, self._folder = owner, folder or _cache_folder()
        self.reused = 0

    def get(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        """The JSON value that `key` determines."""
        path = self._folder / kind.replace(" ", "-") / f"{digest(_CACHE_FORMAT, self._owner, key)}.json"
        stored = on_main(lambda: path.read_text(encoding="utf-8") if path.exists() else None)
        if stored is not None:
            self.reused += 1
            return json.loads(stored)
        value = compute()
        on_main(lambda: write_text(path, json.dumps(value)))
        return value
