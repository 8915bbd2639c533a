"""Collect the paths that a job reads although its settings do not name them, such as the base of an adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_paths_read: ContextVar[set[str] | None] = ContextVar("paths_read", default=None)


@contextmanager
def recording_reads() -> Iterator[set[str]]:
    """Yield a set that gains each path that `record_read` is given inside the block."""
    paths: set[str] = set()
    token = _paths_read.set(paths)
    try:
        yield paths
    finally:
        _paths_read.reset(token)


def record_read(path: str | Path) -> None:
    """Say that a job's figures depend on this file or folder, so that a finished job notices when it changes."""
    paths = _paths_read.get()
    if paths is not None:
        paths.add(str(path))
