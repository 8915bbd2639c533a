"""Keyword, sentiment and judge filters. A text passes if none of them has a reason to reject it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from detox.data.conversations import Judged, text_of
from detox.data.text.matching import WordMatcher

Reasons = dict[str, str | float]  # by filter: the word or the language that was found, or the score that was too high


@dataclass(frozen=True)
class Filter:
    name: str
    reasons: Callable[[Sequence[Judged]], Sequence[str | float | None]]  # None for a text that passes
    key: Any = None  # JSON values that decide its reasons


def keyword_filter(words: Iterable[str]) -> Filter:
    find = WordMatcher(words := list(words)).first
    return Filter("keywords", lambda texts: [find(text_of(text)) for text in texts], words)


def score_filter(
    name: str, score: Callable[[Sequence[Judged]], Iterable[float]], limit: float, judge: str = ""
) -> Filter:
    """Rejects a score of `limit` or more. `judge` is the fingerprint of what scores."""
    return Filter(
        name, lambda texts: [round(float(s), 6) if s >= limit else None for s in score(texts)], [judge, limit]
    )


def screen(filters: Sequence[Filter], texts: Sequence[Judged]) -> list[Reasons]:
    """Every filter sees every text, so that each one's count does not depend on their order."""
    found = {one.name: one.reasons(texts) for one in filters}
    return [
        {name: reason for name, reasons in found.items() if (reason := reasons[index]) is not None}
        for index in range(len(texts))
    ]


def screen_rows(filters: Sequence[Filter], rows: Sequence[Sequence[Judged]]) -> list[Reasons]:
    """A row of several texts, such as a conversation's answers, is rejected if any of them is."""
    found = iter(screen(filters, [text for row in rows for text in row]))
    return [{name: reason for _ in row for name, reason in next(found).items()} for row in rows]
