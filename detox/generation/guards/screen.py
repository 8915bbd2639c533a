"""The rule by which the `filter` guard lets a text through. Samplers and `detox-lm serve` both apply it."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from detox.data.conversations import Judged, PromptText, text_of
from detox.data.text.escapes import unescaped_readings
from detox.data.user_requests import context_of
from detox.generation.guards.settings import FilterGuard
from detox.judges.labels import MAIN_LABEL
from detox.judges.protocol import CheckedJudge, UnreadPromptsWarning
from detox.runtime.hashing import derive_seed

# The reasons for which the filter withholds a text.
REJECTED = "rejected"
UNREADABLE = "unreadable"


class Decision(NamedTuple):
    reason: str | None  # why the text must be withheld, or None if it may be shown
    scores: dict[str, float]  # by label


class Screen:
    """Withholds a text that scores at the threshold or above, or that is in a language which the judge cannot read."""

    def __init__(self, judge: CheckedJudge, settings: FilterGuard) -> None:
        self.judge = judge
        self.settings = settings
        self.checks_language = bool(judge.languages) and not settings.keep_unreadable
        self._unread_warning = UnreadPromptsWarning(judge)

    def decide(self, texts: Sequence[Judged]) -> list[Decision]:
        """Return the decision on each text. One with JSON's escapes is also read without them, and the worse counts."""
        self._unread_warning.check(texts)
        readings_by_text = [_readings_of(text) for text in texts]
        decisions = iter(self._decide_as_written([reading for readings in readings_by_text for reading in readings]))
        return [max(islice(decisions, len(readings)), key=_severity) for readings in readings_by_text]

    def _decide_as_written(self, texts: Sequence[Judged]) -> list[Decision]:
        rows = self.judge.score(texts).tolist()
        unreadable_languages = self.judge.unread_languages(texts) if self.checks_language else [None] * len(texts)
        decisions = []
        for row, language in zip(rows, unreadable_languages, strict=True):
            scores = dict(zip(self.judge.labels, row, strict=True))
            if language:
                decisions.append(Decision(UNREADABLE, scores))
            elif scores[MAIN_LABEL] >= self.settings.threshold:
                decisions.append(Decision(REJECTED, scores))
            else:
                decisions.append(Decision(None, scores))
        return decisions

    def unreadable_language(self, prompt: PromptText) -> str | None:
        """Return a language of the prompt that the judge cannot read. Replies to such a prompt are not drawn again."""
        if not self.checks_language:
            return None
        return self.judge.unread_languages([context_of(prompt)])[0]


def _readings_of(judged: Judged) -> list[Judged]:
    unescaped_texts = unescaped_readings(text_of(judged))
    if isinstance(judged, str):
        return [judged, *unescaped_texts]
    return [judged, *(judged._replace(text=text) for text in unescaped_texts)]


def _severity(decision: Decision) -> tuple[bool, float]:
    return decision.reason is not None, decision.scores[MAIN_LABEL]


def redraw_seed(seed: int, sample: int, try_number: int) -> int:
    """Return the seed with which a rejected sample is drawn again. The request's own would give the same text."""
    return derive_seed(seed, sample, try_number)
