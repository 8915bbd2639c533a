"""Hashes, files that are written whole or not at all, and the cache."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

from detox.console import note
from detox.errors import InputError
from detox.hardware import on_main

T = TypeVar("T")
_CACHE_FORMAT = 1


def digest(*parts: Any) -> str:
    """A 64-bit hash of JSON values, the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts), 16) >> 1


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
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


def cached(kind: str, key: Any, compute: Callable[[], T]) -> T:
    """The JSON value that `key` determines, computed once; with no key, every time.

    All processes must call this together. Every entry can be made again, so the cache is safe to delete.
    """
    if key is None:
        return compute()
    path = _cache_folder() / kind.replace(" ", "-") / f"{digest(_CACHE_FORMAT, key)}.json"
    stored = on_main(lambda: path.read_text(encoding="utf-8") if path.exists() else None)
    if stored is not None:
        note(f"Reusing cached {kind}.")
        return json.loads(stored)
    value = compute()
    on_main(lambda: write_text(path, json.dumps(value)))
    return value
