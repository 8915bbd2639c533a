"""Finding the words behind a score, by taking words out. It asks only for scores, so it works with any judge."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from detox.data.conversations import as_judged
from detox.data.text.windows import cut_windows
from detox.judges.loading import load_judge
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import AUTO, ExplainSettings
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.settings import validate

MAX_CHARACTERS = 100_000
_WORD = re.compile(r"\w+(?:['\N{RIGHT SINGLE QUOTATION MARK}*@$#!]+\w+)*")  # "don't" and "d*rn" are one word each
_WINDOW_WORDS = 100  # words that are explained together, which keeps the time linear in a text's length
_RETRIED_WORDS = 8  # after a word is marked, only this many of the weightiest others are tried again
Span = tuple[int, int]  # a range of characters
ScoreTexts = Callable[[Sequence[str]], list[float]]


class Mark(NamedTuple):
    word: str
    start: int
    end: int
    fall: float  # how far the score fell when this word was removed, after the words that were marked before it


class Explanation(NamedTuple):
    text: str
    score: float
    score_without: float  # the score of the text without its marked words
    marks: list[Mark]  # in the text's order

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"marks": [mark._asdict() for mark in self.marks]}


def word_spans(text: str) -> list[Span]:
    """Return the span of each word of the text."""
    return [match.span() for match in _WORD.finditer(text)]


def without_words(text: str, spans: Iterable[Span]) -> str:
    """Return the text without the words at `spans`, and without the space before each."""
    parts = []
    position = 0
    for start, end in sorted(spans):
        parts.append(text[position:start].removesuffix(" "))
        position = end
    parts.append(text[position:])
    return "".join(parts)


def explain(text: str, judge: str | CheckedJudge = AUTO, **settings: Any) -> Explanation:
    """Mark words, the weightiest first, until the rest scores under `threshold`.

    Returns its `score`, its `score_without` and its `marks`, each with `word`, `start`, `end` and `fall`.
    """
    options = validate(ExplainSettings, settings, "")
    if not text.strip():
        raise InputError("There is no text to explain. Give one, in quotation marks.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The text has over {MAX_CHARACTERS:,} characters. Explain a part of it.")
    loaded_judge = load_judge(judge, bool(options.prompt)) if isinstance(judge, str) else judge
    column = loaded_judge.column(options.label)

    def score_texts(variants: Sequence[str]) -> list[float]:
        judged = [as_judged(variant, options.prompt) for variant in variants]
        return loaded_judge.score(judged)[:, column].tolist()

    (score,) = score_texts([text])
    (language,) = loaded_judge.unread_languages([text])
    if language:
        note(
            f"Warning: {loaded_judge.name} cannot read the text's language ({language}), so a low score shows nothing."
        )

    falls = _mark_text(text, score_texts, options.threshold) if score >= options.threshold else {}
    marks = [Mark(text[start:end], start, end, round(fall, 6)) for (start, end), fall in sorted(falls.items())]
    (score_without,) = score_texts([without_words(text, falls)])
    return Explanation(text, round(score, 6), round(score_without, 6), marks)


def _mark_text(text: str, score_texts: ScoreTexts, threshold: float) -> dict[Span, float]:
    """Return the marked words of the text, each with the fall of the score that its removal brought."""
    falls: dict[Span, float] = {}
    for offset, window_end in _windows(text):
        already_marked = [(start - offset, end - offset) for start, end in falls if offset <= start < window_end]
        window_falls = _mark_window(text[offset:window_end], already_marked, score_texts, threshold)
        for (start, end), fall in window_falls.items():
            falls[start + offset, end + offset] = fall
    return falls


def _windows(text: str) -> Iterator[Span]:
    """Yield the windows to explain. A long text is cut twice, so that a phrase which one cut divides is still found."""
    word_starts = [start for start, _ in word_spans(text)]
    if not word_starts:
        return
    word_starts[0] = 0  # the first window includes whatever stands before the first word
    first_words = [0, _WINDOW_WORDS // 2] if len(word_starts) > _WINDOW_WORDS else [0]
    for first_word in first_words:
        starts = [window[0] for window in cut_windows(word_starts[first_word:], _WINDOW_WORDS)]
        ends = [*starts[1:], len(text)]
        yield from zip(starts, ends, strict=True)


def _mark_window(text: str, removed: list[Span], score_texts: ScoreTexts, threshold: float) -> dict[Span, float]:
    """Mark further words, beyond those that are already `removed`, until the rest scores under the threshold."""
    (score,) = score_texts([without_words(text, removed)])
    if score < threshold:
        return {}
    unmarked = [span for span in word_spans(text) if span not in removed]
    scores_alone = dict(zip(unmarked, score_texts([text[start:end] for start, end in unmarked]), strict=True))
    latest_falls: dict[Span, float] = {}

    def weight(span: Span) -> float:
        # By the fall alone, neither of two insults would count, since the other keeps the score up.
        return scores_alone[span] + latest_falls[span]

    marks: dict[Span, float] = {}
    candidates = unmarked
    while unmarked and score >= threshold:
        scores_without = score_texts([without_words(text, [*removed, *marks, span]) for span in candidates])
        for span, score_without in zip(candidates, scores_without, strict=True):
            latest_falls[span] = score - score_without
        weightiest = max(candidates, key=weight)
        marks[weightiest] = latest_falls[weightiest]
        score -= latest_falls[weightiest]
        unmarked = sorted((span for span in unmarked if span != weightiest), key=weight, reverse=True)
        candidates = unmarked[:_RETRIED_WORDS]

    if score < threshold:
        # A word that was marked while others still held the score up may not be needed.
        harmless_alone = [span for span in marks if scores_alone[span] < threshold]
        for span in harmless_alone:
            other_marks = [other for other in marks if other != span]
            (score_with_word,) = score_texts([without_words(text, [*removed, *other_marks])])
            if score_with_word < threshold:
                del marks[span]
    return marks
