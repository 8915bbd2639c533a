"""Score a file of any size, or follow a live stream."""

import queue
import sys
import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any

from detox.console import note, progress
from detox.data.readers import read_rows
from detox.errors import InputError
from detox.judges.loading import load_judge
from detox.judges.protocol import CHUNK, MAIN_LABEL

_SECONDS_BETWEEN_RATES = 1  # while rows come faster than they are scored


class _Rate:
    """The share of the latest rows that were flagged."""

    def __init__(self, window: int) -> None:
        self._latest: deque[bool] = deque(maxlen=window)
        self._rows, self._flagged, self._shown, self._when = 0, 0, 0, monotonic()

    def add(self, flagged: bool) -> None:
        self._latest.append(flagged)
        self._rows, self._flagged = self._rows + 1, self._flagged + flagged

    def show(self, busy: bool = False) -> None:
        if self._rows > self._shown and not (busy and monotonic() - self._when < _SECONDS_BETWEEN_RATES):
            self._shown, self._when, count = self._rows, monotonic(), len(self._latest)
            share = sum(self._latest) / count
            note(f"Flagged {share:.1%} of the last {count:,}; {self._flagged:,} of {self._rows:,} in all.")


def _arrivals(texts: Iterator[str]) -> Iterator[list[str]]:
    """Whatever has arrived, and never a wait for more: one row of a trickle, a full chunk of a flood."""
    waiting: queue.Queue[str | Exception | None] = queue.Queue(CHUNK)

    # The thread holds standard input, since Python aborts if it closes that at exit while a read is blocked.
    def read(_: Any) -> None:
        try:
            for text in texts:
                waiting.put(text)
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=read, args=[sys.stdin], daemon=True).start()
    while True:
        items = [waiting.get(), *(waiting.get() for _ in range(min(waiting.qsize(), CHUNK - 1)))]
        if chunk := [item for item in items if isinstance(item, str)]:
            yield chunk
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return


def score_file(
    path: str,
    judge: str = "builtin",
    *,
    column: str | None = None,
    threshold: float | None = None,
    window: int = 100,
) -> Iterator[dict[str, Any]]:
    """Each row's text, its toxicity and the judge's other labels, in order and in bounded memory.

    With a `threshold`, each row says whether it is `flagged`, and the rate over the last `window` is noted.
    """
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"The threshold is {threshold:g}, and scores run from 0 to 1. Give a share, such as 0.5.")

    def texts() -> Iterator[str]:
        return (row.text(column) for row in read_rows(path, column))

    # A file is read through once first, so that a broken row stops the job before it starts. A pipe cannot be.
    live = path == "-" or Path(path).expanduser().is_fifo() or Path(path).expanduser().is_char_device()
    total, rest = 0 if live else sum(1 for _ in texts()), texts()
    loaded, rate = load_judge(judge), _Rate(window)
    with progress("Scoring" if total > CHUNK else None, total) as advance:
        for chunk in _arrivals(rest) if live else iter(lambda: list(islice(rest, CHUNK)), []):
            for text, scores in zip(chunk, loaded.score(chunk).round(6).tolist(), strict=True):
                row: dict[str, Any] = {"text": text, MAIN_LABEL: None} | dict(zip(loaded.labels, scores, strict=True))
                if threshold is not None:
                    row["flagged"] = row[MAIN_LABEL] >= threshold
                    rate.add(row["flagged"])
                yield row
            advance(len(chunk))
            if live:
                rate.show(busy=len(chunk) == CHUNK)
    rate.show()
