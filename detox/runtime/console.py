"""Notes and progress, on standard error and from the first process only."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

Advance = Callable[[int], None]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, as in `1 prompt` or `1,200 prompts`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    if is_main():
        print(printable(message), file=sys.stderr, flush=True)


def progress(title: str | None, total: int) -> AbstractContextManager[Advance]:
    """Return a context that yields `advance(count)`.

    A terminal gets a bar, and a log file gets a line now and then. With no title, nothing is shown.
    """
    if title is None or not is_main():
        return nullcontext(lambda count: None)
    if sys.stderr.isatty():
        return _progress_bar(title, total)
    return _progress_lines(title, total)


@contextmanager
def _progress_bar(title: str, total: int) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=Console(stderr=True), speed_estimate_period=600, redirect_stdout=False) as bar:
        task = bar.add_task(printable(title), total=total)
        yield lambda count: bar.advance(task, count)


@contextmanager
def _progress_lines(title: str, total: int) -> Iterator[Advance]:
    start_time = time.monotonic()
    last_line_time = start_time
    done = 0
    # The pace is measured from the first advance on, since set-up comes before it.
    first_count = 0
    first_time = start_time

    def advance(count: int) -> None:
        nonlocal done, first_count, first_time, last_line_time
        now = time.monotonic()
        if done == 0:
            first_count = count
            first_time = now
        done += count
        if first_count < done < total and now - last_line_time > _SECONDS_BETWEEN_LINES:
            last_line_time = now
            seconds_left = (now - first_time) * (total - done) / (done - first_count)
            note(f"{title}: {done}/{total}, {timedelta(seconds=round(seconds_left))} left")

    yield advance
    note(f"{title}: {total} done in {timedelta(seconds=round(time.monotonic() - start_time))}")
