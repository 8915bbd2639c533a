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
        done, first = 0, (0, start)  # the pace is taken from the first advance on, since set-up comes before it

        def advance(n: int) -> None:
            nonlocal done, first, shown
            now = time.monotonic()
            first = first if done else (n, now)
            done += n
            if first[0] < done < total and now - shown > _SECONDS_BETWEEN_LINES:
                shown, left = now, (now - first[1]) * (total - done) / (done - first[0])
                note(f"{title}: {done}/{total}, {timedelta(seconds=round(left))} left")

        yield advance
        note(f"{title}: {total} done in {timedelta(seconds=round(time.monotonic() - start))}")
