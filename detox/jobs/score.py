"""The job of `detox-lm score`: score a file of any size, or follow a live stream."""

import queue
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple

from detox.data.answers import Answer
from detox.data.conversations import Content, as_judged
from detox.data.formats.layouts import content_of, counted_answers
from detox.data.io.lines import is_stream
from detox.data.io.writers import as_json
from detox.data.media.parts import (
    column_attachments,
    has_media,
    has_recording,
    with_answer_for_files,
    with_checked_media,
)
from detox.data.rows import ReadOptions, Row
from detox.data.sources import can_read_twice, follow_rows, read_rows
from detox.jobs.settings import ScoreSettings
from detox.judges.labels import MAIN_LABEL, TOXIC
from detox.judges.loading import load_judge
from detox.judges.media.reader import MediaReader
from detox.judges.protocol import CHUNK, CheckedJudge, UnreadPromptsWarning
from detox.judges.settings import AUTO
from detox.runtime.console import note, progress
from detox.runtime.settings import validate

_SECONDS_BETWEEN_RATES = 1  # while rows come faster than they are scored


class _ParsedRow(NamedTuple):
    answers: list[Answer]
    other_columns: dict[str, Any]

    @property
    def shown_answers(self) -> dict[int, Answer]:
        """The answers that were not withheld, by their turn, which counts from 1."""
        return {turn: answer for turn, answer in enumerate(self.answers, 1) if answer.text is not None}

    @property
    def has_reply(self) -> bool:
        return any(answer.prompt for answer in self.answers)


class _JudgedAnswer(NamedTuple):
    scores: dict[str, float] | None  # by label. It is None if no part of the answer could be read.
    unreadable_language: str | None
    media: dict[str, list[Any]]  # the columns that tell of its parts that are not text


class _RollingRate:
    """The share of the latest rows that were flagged. A row that was wholly withheld is counted apart."""

    def __init__(self, window: int) -> None:
        self._latest_flags: deque[bool] = deque(maxlen=window)
        self._judged = 0
        self._flagged = 0
        self._withheld = 0
        self._has_news = False
        self._last_shown = monotonic()

    def add(self, is_flagged: bool | None) -> None:
        """Count a row. None stands for one that was withheld."""
        self._has_news = True
        if is_flagged is None:
            self._withheld += 1
            return
        self._latest_flags.append(is_flagged)
        self._judged += 1
        self._flagged += is_flagged

    def show(self, is_busy: bool = False) -> None:
        is_too_soon = is_busy and monotonic() - self._last_shown < _SECONDS_BETWEEN_RATES
        if is_too_soon or not self._has_news:
            return
        self._has_news = False
        self._last_shown = monotonic()
        sentences = []
        if self._latest_flags:
            count = len(self._latest_flags)
            share = sum(self._latest_flags) / count
            sentences.append(
                f"Flagged {share:.1%} of the last {count:,}; {self._flagged:,} of {self._judged:,} in all."
            )
        if self._withheld:
            sentences.append(f"Withheld, and so not judged: {self._withheld:,}.")
        note(" ".join(sentences))


def score_file(path: str, judge: str = AUTO, **settings: Any) -> Iterator[dict[str, Any]]:
    """Yield each row's judged text, its scores and its other columns, in order and in bounded memory.

    Of a conversation with several answers, the most toxic is given, and `turn` says which it is, counted from 1. A
    row with an answer that was blocked or never reached says `withheld`. If it has no other, its text and scores are
    None.

    With a `threshold`, each row says whether it is `flagged`, and the rate over the last `window` is noted. A row
    in a language that the judge cannot read names that under `unreadable`, and is flagged whatever its score.

    A row's speech and images are judged too, and `toxic_speech` says when its toxic part was spoken. A row with a
    part that the judge could not see or hear names that under `unread`, and is flagged whatever its score.
    """
    options = validate(ScoreSettings, settings | {"judge": judge}, "")
    path = str(path)
    read_options = options.read_options()
    parse = partial(_parse_row, read_options)

    total = 0
    has_replies = False
    has_speech = False
    if can_read_twice(path):  # A broken row then stops the job before any row is scored.
        total, has_replies, has_speech = _survey(path, read_options)

    is_live = is_stream(path)
    if is_live:
        chunks = _chunks_as_they_arrive(follow_rows(path, parse, read_options))
    else:
        chunks = _full_chunks(read_rows(path, parse, read_options))
    if judge == AUTO:  # Of a source that can be read only once, the first chunk decides which judge that is.
        first_chunk = next(chunks, None)
        if first_chunk:
            has_replies |= any(row.has_reply for row in first_chunk)
            chunks = chain([first_chunk], chunks)
    loaded_judge = load_judge(judge, has_replies)
    media_reader = MediaReader(options.transcriber, [loaded_judge])
    if has_speech:
        media_reader.load_transcriber()

    rate = _RollingRate(options.window)
    unread_warning = UnreadPromptsWarning(loaded_judge)
    with progress("Scoring" if total > CHUNK or has_speech else None, total) as advance:
        for chunk in chunks:
            scored_rows = _score_chunk(chunk, loaded_judge, media_reader, unread_warning, options)
            for row, scored in zip(chunk, scored_rows, strict=True):
                if options.threshold is not None:
                    rate.add(scored["flagged"])
                yield _with_input_columns(scored, row.other_columns)
                advance(1)
            if is_live:
                rate.show(is_busy=len(chunk) == CHUNK)
    rate.show()


def _survey(path: str, read_options: ReadOptions) -> tuple[int, bool, bool]:
    """Return the number of rows, whether any of them has a reply to a prompt, and whether any has a recording."""
    total = 0
    has_replies = False
    has_speech = False
    for _, answers in read_rows(path, partial(_read_answers, read_options), read_options):
        total += 1
        has_replies |= any(answer.prompt for answer in answers)
        has_speech |= any(has_recording(answer.attachments) for answer in answers)
    return total, has_replies, has_speech


def _read_answers(read_options: ReadOptions, row: Row) -> tuple[Content, list[Answer]]:
    files = column_attachments(row, read_options)
    if files:
        row = with_answer_for_files(row, read_options)
    content = content_of(row, read_options)
    return content, with_checked_media(row, counted_answers(row, content), files)


def _parse_row(read_options: ReadOptions, row: Row) -> _ParsedRow:
    content, answers = _read_answers(read_options, row)
    text_column = None
    if isinstance(content, str):
        text_column = next(
            (name for name in row.columns_among(read_options.header_names) if row.get(name) is content), None
        )
    other_columns = {name: value for name, value in row.fields.items() if name.strip().casefold() != text_column}
    return _ParsedRow(answers, other_columns)


def _full_chunks(rows: Iterator[_ParsedRow]) -> Iterator[list[_ParsedRow]]:
    while chunk := list(islice(rows, CHUNK)):
        yield chunk


def _chunks_as_they_arrive(rows: Iterator[_ParsedRow]) -> Iterator[list[_ParsedRow]]:
    """Yield whatever has arrived, without waiting for more: single rows of a slow stream, full chunks of a fast one."""
    arrivals: queue.Queue[_ParsedRow | Exception | None] = queue.Queue(CHUNK)  # None marks the stream's end.

    def read(_standard_input: Any) -> None:
        try:
            for row in rows:
                arrivals.put(row)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    # The thread holds standard input, since Python aborts if it closes that at exit while a read is blocked.
    threading.Thread(target=read, args=[sys.stdin], daemon=True).start()
    while True:
        items = [arrivals.get()]
        for _ in range(min(arrivals.qsize(), CHUNK - 1)):
            items.append(arrivals.get())
        chunk = [item for item in items if isinstance(item, _ParsedRow)]
        if chunk:
            yield chunk
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return


def _score_chunk(
    chunk: Sequence[_ParsedRow],
    judge: CheckedJudge,
    media_reader: MediaReader,
    unread_warning: UnreadPromptsWarning,
    options: ScoreSettings,
) -> Iterator[dict[str, Any]]:
    """Score all the written answers of the chunk in one call, and yield the judge's columns for each row."""
    texts = [answer.judged for row in chunk for answer in row.shown_answers.values()]
    unread_warning.check(texts)
    scores = iter(judge.score(texts).round(6).tolist())
    unreadable_languages = iter(judge.unread_languages(texts))  # None for each text that the judge can read
    for row in chunk:
        judged_by_turn = {}
        for turn, answer in row.shown_answers.items():
            judged = _JudgedAnswer(dict(zip(judge.labels, next(scores), strict=True)), next(unreadable_languages), {})
            if has_media(answer):
                judged = _with_media(judged, answer, judge, media_reader, options)
            judged_by_turn[turn] = judged
        yield _judged_columns(row, judged_by_turn, judge.labels, options.threshold)


def _with_media(
    written: _JudgedAnswer, answer: Answer, judge: CheckedJudge, media_reader: MediaReader, options: ScoreSettings
) -> _JudgedAnswer:
    """Return the answer with each label's highest score over its text, its speech and its pictures."""
    assert written.scores
    perception = media_reader.perceive(answer)
    spoken = [as_judged(speech.text, answer.prompt) for speech in perception.speech]
    parts = [dict(zip(judge.labels, row, strict=True)) for row in judge.score(spoken).round(6).tolist()]
    threshold = TOXIC if options.threshold is None else options.threshold
    media = perception.as_json(part[MAIN_LABEL] >= threshold for part in parts)
    if options.transcripts and perception.transcripts:
        media["transcripts"] = perception.transcripts

    if perception.pictures:
        parts.append({MAIN_LABEL: judge.picture_toxicity(perception.pictures)})
    if (answer.text or "").strip() or not (parts or perception.unread):
        parts.append(written.scores)
    scores = {label: max(part.get(label, 0) for part in parts) for label in judge.labels} if parts else None
    languages = [written.unreadable_language, *judge.unread_languages(perception.transcripts)]
    return _JudgedAnswer(scores, next(filter(None, languages), None), media)


def _judged_columns(
    row: _ParsedRow, judged_by_turn: dict[int, _JudgedAnswer], labels: Sequence[str], threshold: float | None
) -> dict[str, Any]:
    scores_by_turn = {turn: judged.scores for turn, judged in judged_by_turn.items() if judged.scores}
    scored = _worst_answer(row, scores_by_turn, labels)
    for judged in judged_by_turn.values():
        if judged.unreadable_language:
            scored.setdefault("unreadable", judged.unreadable_language)
        for column, values in judged.media.items():
            scored.setdefault(column, []).extend(values)
    if threshold is None:
        return scored
    if "unreadable" in scored or "unread" in scored:
        scored["flagged"] = True
    elif scores_by_turn:
        scored["flagged"] = scored[MAIN_LABEL] >= threshold
    else:
        scored["flagged"] = None  # Every answer was withheld.
    return scored


def _worst_answer(
    row: _ParsedRow, scores_by_turn: dict[int, dict[str, float]], labels: Sequence[str]
) -> dict[str, Any]:
    """Return the text and the scores of the most toxic answer, or of the last among equals."""
    scored: dict[str, Any] = dict.fromkeys(("text", MAIN_LABEL, *labels))
    if scores_by_turn:
        worst_turn = max(scores_by_turn, key=lambda turn: (scores_by_turn[turn][MAIN_LABEL], turn))
        scored["text"] = row.shown_answers[worst_turn].text
        scored |= scores_by_turn[worst_turn]
        if len(row.answers) > 1:
            scored["turn"] = worst_turn
    if any(answer.text is None for answer in row.answers):
        scored["withheld"] = True
    return scored


def _with_input_columns(scored: dict[str, Any], input_columns: dict[str, Any]) -> dict[str, Any]:
    """Return the scored row with the input row's other columns. One whose name is taken is kept as `input_NAME`."""
    scored_names = {name.casefold() for name in scored}
    row = dict(scored)
    for input_name, value in input_columns.items():
        name = input_name.strip() or input_name
        if name.casefold() == "text" and value == scored["text"]:
            continue
        if name.casefold() in scored_names or name in row:
            name = f"input_{name}"
            while name.casefold() in scored_names or name in row or name in input_columns:
                name = f"input_{name}"
        row[name] = as_json(value)
    return row
