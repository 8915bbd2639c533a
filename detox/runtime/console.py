"""Notes and progress, on standard error and from the first process only."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    if is_main():
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def progress(title: str | None, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(n)`. A terminal gets a bar, a log file gets a line now and then; no title means silence."""
    if title is None or not is_main():
        yield lambda _: None
    elif sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with bars.Progress(
            *columns, console=Console(stderr=True), speed_estimate_period=600, redirect_stdout=False
        ) as bar:
            task = bar.add_task(printable(title), total=total)
            yield lambda n: bar.advance(task, n)
    else:
        start = shown = time.monotonic()
        done = 0

        def advance(n: int) -> None:
            nonlocal done, shown
            done += n
            now = time.monotonic()
            if done < total and now - shown > _SECONDS_BETWEEN_LINES:
                shown = now
                note(f"{title}: {done}/{total}, {timedelta(seconds=round((now - start) * (total / done - 1)))} left")

        yield advance
        note(f"{title}: {total} done in {timedelta(seconds=round(time.monotonic() - start))}")
