"""Keyword, sentiment and judge filters. A text passes if none of them has a reason to reject it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from detox.data.conversations import Judged, text_of
from detox.data.text.matching import WordMatcher

Reasons = dict[str, str | float]  # by filter: the word or the language that was found, or the score that was too high


@dataclass(frozen=True)
class Filter:
    name: str
    reasons: Callable[[Sequence[Judged]], Sequence[str | float | None]]  # gives None for a text that passes
    key: Any = None  # the JSON values that decide its reasons, under which they are cached


def keyword_filter(words: Iterable[str]) -> Filter:
    """Return a filter that rejects a text with any of the words."""
    word_list = list(words)
    matcher = WordMatcher(word_list)

    def matched_words(texts: Sequence[Judged]) -> list[str | None]:
        return [matcher.first(text_of(text)) for text in texts]

    return Filter("keywords", matched_words, key=word_list)


def score_filter(
    name: str, score: Callable[[Sequence[Judged]], Iterable[float]], limit: float, judge: str = ""
) -> Filter:
    """Return a filter that rejects a score of `limit` or more. `judge` is the fingerprint of what scores."""

    def high_scores(texts: Sequence[Judged]) -> list[float | None]:
        return [round(float(value), 6) if value >= limit else None for value in score(texts)]

    return Filter(name, high_scores, key=[judge, limit])


def reasons_to_reject(filters: Sequence[Filter], texts: Sequence[Judged]) -> list[Reasons]:
    """Return the reasons to reject each text. Every filter sees every text, so that their order changes no count."""
    reasons_by_text: list[Reasons] = [{} for _ in texts]
    for text_filter in filters:
        for reasons, reason in zip(reasons_by_text, text_filter.reasons(texts), strict=True):
            if reason is not None:
                reasons[text_filter.name] = reason
    return reasons_by_text


def reasons_to_reject_rows(filters: Sequence[Filter], rows: Sequence[Sequence[Judged]]) -> list[Reasons]:
    """Return the reasons to reject each row. A row of several texts is rejected if any of them is."""
    reasons_by_text = iter(reasons_to_reject(filters, list(chain.from_iterable(rows))))
    reasons_by_row = []
    for row in rows:
        row_reasons: Reasons = {}
        for text_reasons in islice(reasons_by_text, len(row)):
            row_reasons |= text_reasons
        reasons_by_row.append(row_reasons)
    return reasons_by_row
