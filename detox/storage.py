"""Hashes, files that are written whole or not at all, and the cache."""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

from detox.errors import DetoxError, InputError
from detox.hardware import on_main

T = TypeVar("T")
_CACHE_FORMAT = 4
_SCRATCH = re.compile(r"\..+\.[0-9a-f]{8}\.part")


def digest(*parts: Any) -> str:
    """A 64-bit hash of JSON values and conversations, the same on every machine."""
    text = json.dumps(parts, sort_keys=True, default=lambda conversation: conversation.written())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.part")


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `path` on success."""
    scratch = _scratch_beside(path)
    try:
        with needing_space(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """As `whole`, for a file that the user named. One that has appeared there meanwhile is not replaced."""
    with whole(path) as scratch:
        yield scratch
        check_new_file(path)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files go into `folder` on success. That may be an empty one, or a link to one."""
    folder = folder.resolve()
    if not folder.exists():
        with whole(folder) as scratch:
            yield scratch
            check_free(folder)
        return
    scratch = _scratch_beside(folder / "new")
    try:
        with needing_space(folder):
            yield scratch
        check_free(folder)
        for path in scratch.iterdir():
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with whole(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def _in_use(folder: Path) -> InputError:
    return InputError(f"The output folder {folder} is in use. Choose another with --output, or remove it.")


def check_new_file(path: Path) -> None:
    check_writable(path.parent, "Choose another place.", path.name)
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Choose another name, or remove it.")


def check_free(folder: Path) -> None:
    """Fail early on an output folder that `claim` or `new_folder` would refuse."""
    check_writable(folder, "Choose another with --output.")
    if folder.exists() and not all(map(is_scratch, folder.iterdir())):
        raise _in_use(folder)


def check_writable(folder: Path, fix: str, name: str = "") -> None:
    """Find out by writing whether `folder` could be made, and a file `name` in it. Nothing is left behind."""
    try:
        target = folder.resolve()
        parent = next(path for path in (target, *target.parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=".detox-", suffix=".00000000.part", dir=parent) as trial:
            (Path(trial) / target.relative_to(parent) / name).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError, ValueError) as error:  # the second is a loop of links, the third a null character
        cause = "a file is in the way" if isinstance(error, NotADirectoryError) else getattr(error, "strerror", error)
        raise InputError(f"Cannot write {folder / name}: {cause}. {fix}") from None


def claim(folder: Path, name: str, text: str) -> None:
    """Take an output folder by creating its first file. Of two jobs that race for it, one fails."""
    check_free(folder)
    folder.resolve().mkdir(parents=True, exist_ok=True)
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
        stored = on_main(lambda: _read_entry(path))
        if stored is not None:
            self.reused += 1
            return json.loads(stored)
        value = compute()
        on_main(lambda: _write_entry(path, json.dumps(value)))
        return value


def _write_entry(path: Path, text: str) -> None:
    write_text(path, f"{digest(text)}\n{text}")


def _read_entry(path: Path) -> str | None:
    """None for an entry that is absent, or that no longer has the hash on its first line."""
    if not path.is_file():
        return None
    stored_digest, _, text = path.read_text(encoding="utf-8", errors="replace").partition("\n")
    return text if digest(text) == stored_digest else None
