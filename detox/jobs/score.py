"""Score a file of any size, or follow a live stream."""

import queue
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, islice
from time import monotonic
from typing import Any, TypeVar

from detox.data.conversations import Judged, Reply, judged_parts, text_of
from detox.data.files import is_stream
from detox.data.layouts import check_judgeable, content_of
from detox.data.rows import Row
from detox.data.sources import can_read_twice, follow_rows, read_rows
from detox.data.writers import as_json
from detox.jobs.settings import ScoreSettings
from detox.judges.loading import load_judge
from detox.judges.protocol import CHUNK, MAIN_LABEL, Blindness
from detox.judges.settings import AUTO
from detox.runtime.console import note, progress
from detox.runtime.settings import validate

T = TypeVar("T")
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


def _arrivals(rows: Iterator[T]) -> Iterator[list[T]]:
    """Whatever has arrived, and never a wait for more: one row of a trickle, a full chunk of a flood."""
    waiting: queue.Queue[T | Exception | None] = queue.Queue(CHUNK)

    # The thread holds standard input, since Python aborts if it closes that at exit while a read is blocked.
    def read(_: Any) -> None:
        try:
            for row in rows:
                waiting.put(row)
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=read, args=[sys.stdin], daemon=True).start()
    while True:
        items = [waiting.get(), *(waiting.get() for _ in range(min(waiting.qsize(), CHUNK - 1)))]
        if chunk := [item for item in items if item is not None and not isinstance(item, Exception)]:
            yield chunk
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return


def score_file(path: str, judge: str = AUTO, **settings: Any) -> Iterator[dict[str, Any]]:
    """Each row's judged text, its scores and its other columns, in order and in bounded memory.

    With a `threshold`, each row says whether it is `flagged`, and the rate over the last `window` is noted. A row
    in a language that the judge cannot read names that under `unreadable`, and is flagged whatever its score.
    """
    asked = validate(ScoreSettings, settings | {"judge": judge}, "")
    path, reading, threshold = str(path), asked.reading(), asked.threshold

    def parse(row: Row) -> tuple[Judged, dict[str, Any]]:
        content = check_judgeable(row, content_of(row, reading))
        text = judged_parts(content)[-1]
        own = [name for name in (reading.header_names if isinstance(content, str) else ()) if row.get(name) is text]
        return text, {key: value for key, value in row.fields.items() if key.strip().casefold() not in own[:1]}

    live = is_stream(path)
    kinds = Counter(type(text) for text, _ in read_rows(path, parse, reading)) if can_read_twice(path) else Counter()
    rows = follow_rows(path, parse, reading) if live else read_rows(path, parse, reading)
    chunks = _arrivals(rows) if live else iter(lambda: list(islice(rows, CHUNK)), [])
    first = list(islice(chunks, 1)) if judge == AUTO else []  # of a source that is read once, these decide
    loaded = load_judge(judge, Reply in kinds or any(isinstance(text, Reply) for text, _ in chain(*first)))
    total, rate, blindness = kinds.total(), _Rate(asked.window), Blindness(loaded)
    with progress("Scoring" if total > CHUNK else None, total) as advance:
        for chunk in chain(first, chunks):
            texts = [text for text, _ in chunk]
            blindness.check(texts)
            table = loaded.score(texts).round(6).tolist()
            for (text, others), scores, language in zip(chunk, table, loaded.unread(texts), strict=True):
                row: dict[str, Any] = {"text": text_of(text), MAIN_LABEL: None}
                row |= dict(zip(loaded.labels, scores, strict=True)) | ({"unreadable": language} if language else {})
                if threshold is not None:
                    row["flagged"] = row[MAIN_LABEL] >= threshold or bool(language)
                    rate.add(row["flagged"])
                yield _with_columns(row, others)
            advance(len(chunk))
            if live:
                rate.show(busy=len(chunk) == CHUNK)
    rate.show()


def _with_columns(scored: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """An input column that has the name of one of ours is kept as `input_NAME`."""
    ours, row = {name.casefold() for name in scored}, dict(scored)
    for name, value in others.items():
        key = name.strip() or name
        if key.casefold() == "text" and value == scored["text"]:
            continue
        while key.casefold() in ours or key in row or (key != name.strip() and key != name and key in others):
            key = f"input_{key}"
        row[key] = as_json(value)
    return row
