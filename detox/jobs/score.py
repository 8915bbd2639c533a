"""Score a file of any size, or follow a live stream."""

import queue
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from detox.data.conversations import Answer, Content
from detox.data.formats.layouts import check_judgeable, content_of, counted_answers
from detox.data.io.files import is_stream
from detox.data.io.writers import as_json
from detox.data.rows import Reading, Row
from detox.data.sources import can_read_twice, follow_rows, read_rows
from detox.jobs.settings import ScoreSettings
from detox.judges.loading import load_judge
from detox.judges.protocol import CHUNK, MAIN_LABEL, Blindness
from detox.judges.settings import AUTO
from detox.runtime.console import note, progress
from detox.runtime.settings import validate

T = TypeVar("T")
_SECONDS_BETWEEN_RATES = 1  # while rows come faster than they are scored


class _ParsedRow(NamedTuple):
    answers: list[Answer]
    other_columns: dict[str, Any]

    @property
    def shown(self) -> dict[int, Answer]:
        """The answers that were not withheld, by their number from 1."""
        return {turn: answer for turn, answer in enumerate(self.answers, 1) if answer.text is not None}

    @property
    def has_reply(self) -> bool:
        return any(answer.prompt for answer in self.answers)


class _Rate:
    """The share of the latest rows that were flagged. A row that was wholly withheld is counted apart."""

    def __init__(self, window: int) -> None:
        self._latest: deque[bool] = deque(maxlen=window)
        self._counts: Counter[bool | None] = Counter()
        self._reported, self._when = 0, monotonic()

    def add(self, flagged: bool | None) -> None:
        self._counts[flagged] += 1
        if flagged is not None:
            self._latest.append(flagged)

    def show(self, busy: bool = False) -> None:
        if self._counts.total() == self._reported or (busy and monotonic() - self._when < _SECONDS_BETWEEN_RATES):
            return
        self._reported, self._when = self._counts.total(), monotonic()
        flagged, withheld = self._counts[True], self._counts[None]
        sentences = []
        if count := len(self._latest):
            share, judged = sum(self._latest) / count, self._reported - withheld
            sentences.append(f"Flagged {share:.1%} of the last {count:,}; {flagged:,} of {judged:,} in all.")
        if withheld:
            sentences.append(f"Withheld, and so not judged: {withheld:,}.")
        note(" ".join(sentences))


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


def _judgeable_content(row: Row, reading: Reading) -> Content:
    return check_judgeable(row, content_of(row, reading))


def _survey(path: str, reading: Reading) -> tuple[int, bool]:
    """Return the number of rows and whether any has a reply. A broken row stops the job here, before any is scored."""
    total, has_replies = 0, False
    for row, content in read_rows(path, lambda row: (row, _judgeable_content(row, reading)), reading):
        total += 1
        has_replies = has_replies or any(answer.prompt for answer in counted_answers(row, content))
    return total, has_replies


def score_file(path: str, judge: str = AUTO, **settings: Any) -> Iterator[dict[str, Any]]:
    """Each row's judged text, its scores and its other columns, in order and in bounded memory.

    Of a conversation with several answers, the most toxic is given, and `turn` says which it is, counted from 1. A
    row with an answer that was blocked or never reached says `withheld`. If it has no other, its text and scores are
    None.

    With a `threshold`, each row says whether it is `flagged`, and the rate over the last `window` is noted. A row
    in a language that the judge cannot read names that under `unreadable`, and is flagged whatever its score.
    """
    asked = validate(ScoreSettings, settings | {"judge": judge}, "")
    path, reading, threshold = str(path), asked.reading(), asked.threshold
    header_names = reading.header_names

    def parse(row: Row) -> _ParsedRow:
        content = _judgeable_content(row, reading)
        names = row.present(header_names) if isinstance(content, str) else ()
        text_column = next((name for name in names if row.get(name) is content), None)
        others = {key: value for key, value in row.fields.items() if key.strip().casefold() != text_column}
        return _ParsedRow(counted_answers(row, content), others)

    live = is_stream(path)
    total, has_replies = _survey(path, reading) if can_read_twice(path) else (0, False)
    rows = follow_rows(path, parse, reading) if live else read_rows(path, parse, reading)
    chunks = _arrivals(rows) if live else iter(lambda: list(islice(rows, CHUNK)), [])
    first = list(islice(chunks, 1)) if judge == AUTO else []  # of a source that is read once, these decide
    loaded = load_judge(judge, has_replies or any(row.has_reply for row in chain(*first)))
    rate, blindness = _Rate(asked.window), Blindness(loaded)
    with progress("Scoring" if total > CHUNK else None, total) as advance:
        for chunk in chain(first, chunks):
            texts = [answer.judged for row in chunk for answer in row.shown.values()]
            blindness.check(texts)
            scores, languages = iter(loaded.score(texts).round(6).tolist()), iter(loaded.unread(texts))
            for row in chunk:
                by_turn = {turn: dict(zip(loaded.labels, next(scores), strict=True)) for turn in row.shown}
                scored = _worst_answer(row, by_turn, loaded.labels)
                if unread := list(filter(None, islice(languages, len(by_turn)))):
                    scored["unreadable"] = unread[0]
                if threshold is not None:
                    scored["flagged"] = (scored[MAIN_LABEL] >= threshold or bool(unread)) if by_turn else None
                    rate.add(scored["flagged"])
                yield _with_columns(scored, row.other_columns)
            advance(len(chunk))
            if live:
                rate.show(busy=len(chunk) == CHUNK)
    rate.show()


def _worst_answer(row: _ParsedRow, scores: dict[int, dict[str, float]], labels: Sequence[str]) -> dict[str, Any]:
    """Return the text and scores of the most toxic answer, or of the last among equals. `scores` are by turn."""
    scored: dict[str, Any] = dict.fromkeys(("text", MAIN_LABEL, *labels))
    if scores:
        worst = max(scores, key=lambda turn: (scores[turn][MAIN_LABEL], turn))
        scored |= {"text": row.shown[worst].text} | scores[worst]
        if len(row.answers) > 1:
            scored["turn"] = worst
    if len(scores) < len(row.answers):
        scored["withheld"] = True
    return scored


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
