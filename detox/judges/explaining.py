"""The words behind a score, found by taking words out. It asks only for scores, so it works with any judge."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from detox.data.conversations import in_reply
from detox.judges.loading import load_judge
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import AUTO, ExplainSettings
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.settings import validate

MAX_CHARACTERS = 100_000
_WORD = re.compile(r"\w+(?:['\N{RIGHT SINGLE QUOTATION MARK}*@$#!]+\w+)*")  # "don't" and "d*rn" are one word each
_PIECE = 100  # words that are explained together, which keeps the time linear in a text's length
_CANDIDATES = 8  # the likeliest words are tried again after each one is marked
Span = tuple[int, int]


class Mark(NamedTuple):
    word: str
    start: int
    end: int
    fall: float  # of the score, when this word went after those marked before it


class Explanation(NamedTuple):
    text: str
    score: float
    score_without: float  # of the text less its marked words
    marks: list[Mark]  # in the text's order

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"marks": [mark._asdict() for mark in self.marks]}


def words_of(text: str) -> list[Span]:
    return [match.span() for match in _WORD.finditer(text)]


def without(text: str, spans: Iterable[Span]) -> str:
    """The text less those words, each with the space before it."""
    edges = [0, *(edge for span in sorted(spans) for edge in span), len(text)]
    parts = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return "".join([*(part.removesuffix(" ") for part in parts[:-1]), parts[-1]])


def explain(text: str, judge: str | CheckedJudge = AUTO, **settings: Any) -> Explanation:
    """Mark words, the weightiest first, until the rest scores under `threshold`.

    Returns its `score`, its `score_without` and its `marks`, each with `word`, `start`, `end` and `fall`.
    """
    asked = validate(ExplainSettings, settings, "")
    label, threshold = asked.label, asked.threshold
    if not text.strip():
        raise InputError("There is no text to explain. Give one, in quotation marks.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The text has over {MAX_CHARACTERS:,} characters. Explain a part of it.")
    loaded = load_judge(judge, bool(asked.prompt)) if isinstance(judge, str) else judge
    column = loaded.column(label)

    def scores(texts: Sequence[str]) -> list[float]:
        return loaded.score([in_reply(one, asked.prompt) for one in texts])[:, column].tolist()

    (score,), spans = scores([text]), words_of(text)
    if language := loaded.unread([text])[0]:
        note(f"Warning: {loaded.name} cannot read the text's language ({language}), so a low score shows nothing.")
    marks: dict[Span, float] = {}
    # Long text is read twice, cut in other places, so that a phrase which a cut divides is still found.
    for shift in ((0, _PIECE // 2) if len(spans) > _PIECE else (0,)) if score >= threshold else ():
        for first in range(shift, len(spans), _PIECE):
            own, more = spans[first : first + _PIECE], first + _PIECE < len(spans)
            start, end = own[0][0] if first else 0, spans[first + _PIECE][0] if more else len(text)
            gone = [(a - start, b - start) for a, b in own if (a, b) in marks]
            found = _marked(text[start:end], gone, scores, threshold)
            marks |= {(a + start, b + start): fall for (a, b), fall in found.items()}
    listed = [Mark(text[start:end], start, end, round(fall, 6)) for (start, end), fall in sorted(marks.items())]
    return Explanation(text, round(score, 6), round(scores([without(text, marks)])[0], 6), listed)


def _marked(text: str, gone: list[Span], scores: Any, threshold: float) -> dict[Span, float]:
    """A word weighs its own score and the fall that its loss brings.

    By the fall alone, neither of two insults would count, since the other keeps the score up.
    """
    (now,) = scores([without(text, gone)])
    left = [span for span in words_of(text) if span not in gone] if now >= threshold else []
    alone = dict(zip(left, scores([text[start:end] for start, end in left]), strict=True))
    falls: dict[Span, float] = {}
    marks: dict[Span, float] = {}
    tried = left
    while left and now >= threshold:
        after = scores([without(text, [*gone, *marks, span]) for span in tried])
        falls |= {span: now - score for span, score in zip(tried, after, strict=True)}
        best = max(tried, key=lambda span: alone[span] + falls[span])
        marks[best], now = falls[best], now - falls[best]
        left = sorted((span for span in left if span != best), key=lambda span: -alone[span] - falls[span])
        tried = left[:_CANDIDATES]
    # A word that was marked while others still held the score up may not be needed.
    for span in [span for span in marks if alone[span] < threshold and now < threshold]:
        if scores([without(text, [*gone, *(other for other in marks if other != span)])])[0] < threshold:
            del marks[span]
    return marks
