"""Files that are written whole or not at all, and never over those of a user."""

import errno
import glob
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from detox.runtime.errors import DetoxError, InputError

_SCRATCH_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.part")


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
    """Return whether a file or folder is the unfinished output of a write."""
    return _SCRATCH_NAME.fullmatch(path.name) is not None


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.part")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move the file or folder made there to `path` on success."""
    scratch = _scratch_beside(path)
    try:
        with needing_space(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            if scratch.is_dir():
                share_tensors(scratch)
            scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Work like `atomic_write`, for a file that the user named. One that has appeared there meanwhile is not replaced.

    The scratch files that killed jobs left for the same path are removed.
    """
    with atomic_write(path) as scratch:
        yield scratch
        check_new_file(path)
    for leftover in filter(is_scratch, path.parent.glob(f".{glob.escape(path.name)}.????????.part")):
        with suppress(OSError):  # It may be another user's.
            leftover.unlink()


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files go into `folder` on success. That may be an empty one, or a link to one."""
    folder = folder.resolve()
    if not folder.exists():
        with atomic_write(folder) as scratch:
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


def share_tensors(folder: Path) -> None:
    """Give Safetensors files the permissions of their folder. The library lets only their owner read them."""
    for path in folder.glob("*.safetensors"):
        with suppress(OSError):  # Not every file system has modes.
            path.chmod(folder.stat().st_mode & 0o666)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic_write(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def check_new_file(path: Path) -> None:
    """Fail early on an output file that exists, or that could not be written."""
    check_writable(path.parent, "Choose another place.", path.name)
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Choose another name, or remove it.")


def check_free(folder: Path) -> None:
    """Fail early on an output folder that `new_folder` would refuse."""
    check_writable(folder, "Choose another with --output.")
    if folder.exists() and not all(map(is_scratch, folder.iterdir())):
        raise InputError(f"The output folder {folder} is in use. Choose another with --output, or remove it.")


def check_writable(folder: Path, fix: str, name: str = "") -> None:
    """Fail with the advice `fix` unless `folder` could be made, and a file `name` in it.

    This finds out by writing inside a temporary folder, and leaves nothing behind.
    """
    try:
        target = folder.resolve()
        existing_parent = next(path for path in (target, *target.parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=".detox-", suffix=".00000000.part", dir=existing_parent) as trial:
            (Path(trial) / target.relative_to(existing_parent) / name).mkdir(parents=True, exist_ok=True)
    # A loop of links raises a RuntimeError, and a null character a ValueError.
    except (OSError, RuntimeError, ValueError) as error:
        cause = "a file is in the way" if isinstance(error, NotADirectoryError) else getattr(error, "strerror", error)
        raise InputError(f"Cannot write {folder / name}: {cause}. {fix}") from None
