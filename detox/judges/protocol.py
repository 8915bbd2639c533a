"""What a judge is, and the check that stands between any judge and a figure."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detox.data.conversations import Conversation, Judged, text_of
from detox.data.text.languages import checked_languages, foreign_language
from detox.data.user_requests import context_of
from detox.endpoints.usage import Usage
from detox.judges.labels import MAIN_LABEL, TOXIC
from detox.runtime.console import note, progress
from detox.runtime.errors import DetoxError, InputError, JudgeError, first_line_of
from detox.runtime.hashing import digest
from detox.runtime.settings import suggestion

CHUNK = 1024  # the most texts that a judge is given at once
_SLOW_CHUNK = 256  # a slow judge is given fewer, so that its progress bar moves


class Judge(Protocol):
    """Scores texts. Besides the three members below, a judge may have any of these:

    - `languages`: the ISO 639-1 codes of the languages that it reads.
    - `reads_context = True`: `score` is also given each text's conversation, which is the turns before it, or None.
    - `is_slow = True`: it is never asked to score a model's vocabulary.
    - `keeps_scores = True`: it caches its own scores, so no other cache may hold them.
    - `exact`: a hash of whatever else its scores depend on, such as its tokenizer.
    - `usage(text, conversation)`: the requests and tokens that scoring a text would take of a server.
    """

    @property
    def labels(self) -> Sequence[str]:
        """The names of the score columns. One of them is `toxicity`."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the scores could. It keys stored scores, and decides which results are comparable."""

    def score(self, texts: Sequence[str]) -> ArrayLike:
        """Return [texts, labels] in 0..1, or raise."""


class Picture(NamedTuple):
    """An image for a judge. It is part of the prompt if `judged` is a reply, and otherwise part of that text."""

    data_url: str
    judged: Judged


class CheckedJudge:
    """A judge under the name that the user gave it. It scores in bounded chunks, and a bad score is an error."""

    def __init__(self, name: str, judge: Judge) -> None:
        for member in ("labels", "fingerprint", "score"):
            if not hasattr(judge, member):
                raise InputError(f"The judge {name} has no `{member}`. Give it labels, fingerprint and score(texts).")
        if MAIN_LABEL not in judge.labels:
            raise InputError(f"The judge {name} has no label '{MAIN_LABEL}'. Give its main label that name.")
        self.name = name
        self.labels = tuple(judge.labels)
        self.fingerprint = str(judge.fingerprint)
        self.exact = digest(self.fingerprint, getattr(judge, "exact", None))
        self.reads_context = bool(getattr(judge, "reads_context", False))
        self.is_slow = bool(getattr(judge, "is_slow", False))
        self.keeps_scores = bool(getattr(judge, "keeps_scores", False))
        self.languages = checked_languages(getattr(judge, "languages", None), f"The judge {name}")
        self.scored = 0  # how many texts it has scored in this process
        self._judge: Any = judge

    @property
    def has_bf16(self) -> bool:
        """Whether the judge can compute in bf16, as a fitted one can."""
        return hasattr(self._judge, "bf16_except_near")

    def allow_bf16(self, thresholds: Sequence[float] = ()) -> None:
        """Let a fitted judge compute in bf16, except for scores near 0.5 or near one of `thresholds`.

        Any other judge keeps the precision that its makers chose.
        """
        if self.has_bf16:
            self._judge.bf16_except_near = sorted({TOXIC, *thresholds})

    def allow_bf16_under(self, threshold: float) -> None:
        """Let a fitted judge compute in bf16, except where the toxicity is near `threshold` or over it."""
        if self.has_bf16:
            self._judge.bf16_under = threshold

    @property
    def scores_key(self) -> str:
        """The key under which a cache stores this judge's scores. It covers the judge's precision."""
        thresholds = getattr(self._judge, "bf16_except_near", None) or getattr(self._judge, "bf16_under", None)
        return digest(self.exact, thresholds) if thresholds else self.exact

    def as_seen(self, texts: Sequence[Judged]) -> list[Judged]:
        """Return the texts as the judge sees them, which is without their prompts unless it reads context."""
        if self.reads_context:
            return list(texts)
        return [text_of(text) for text in texts]

    def unread_languages(self, texts: Sequence[Judged]) -> list[str | None]:
        """Return for each text a language in it that the judge cannot read, or None.

        If the judge reads context, the language of a reply's prompt counts too.
        """
        if not self.languages:
            return [None] * len(texts)
        foreign_language_of = cache(partial(foreign_language, readable=self.languages))  # many replies share a prompt
        languages = []
        for judged in self.as_seen(texts):
            language = foreign_language_of(text_of(judged))
            if not language and not isinstance(judged, str):
                language = foreign_language_of(context_of(judged.prompt))
            languages.append(language)
        return languages

    def score(self, texts: Sequence[Judged], title: str | None = None) -> NDArray[np.float64]:
        """Return [texts, labels] in 0..1. With a title, a progress bar is shown. A lone string is one text."""
        if isinstance(texts, str):
            texts = [texts]
        self.scored += len(texts)
        chunk_size = _SLOW_CHUNK if self.is_slow and title else CHUNK
        scores = np.empty((len(texts), len(self.labels)))
        with progress(title, len(texts)) as advance:
            for start in range(0, len(texts), chunk_size):
                chunk = texts[start : start + chunk_size]
                scores[start : start + chunk_size] = self._score_chunk(chunk)
                advance(len(chunk))
        return scores

    def toxicity(self, texts: Sequence[Judged], title: str | None = None) -> NDArray[np.float64]:
        """Return each text's score for the main label."""
        return self.score(texts, title)[:, self.column(MAIN_LABEL)]

    @property
    def sees_images(self) -> bool:
        """Whether it is a vision-language model. A server is asked once, to find that out."""
        return bool(getattr(self._judge, "sees_images", False))

    def picture_toxicity(self, pictures: Sequence[Picture]) -> float:
        """Return the highest toxicity of any picture together with its text. Only ask a judge that `sees_images`."""
        return round(max(self._judge.score_pictures(pictures), default=0.0), 6)

    def usage(self, text: Judged) -> Usage | None:
        """Return what scoring the text would take of a server, or None if the judge uses no server."""
        estimate_usage = getattr(self._judge, "usage", None)
        if estimate_usage is None:
            return None
        return estimate_usage(text_of(text), _conversation_before(text))

    def column(self, label: str) -> int:
        """Return the label's column in the scores."""
        if label not in self.labels:
            raise InputError(f"The judge {self.name} has no label '{label}'. {suggestion(label, self.labels)}")
        return self.labels.index(label)

    def _score_chunk(self, texts: Sequence[Judged]) -> NDArray[np.float64]:
        arguments: list[Any] = [[text_of(text) for text in texts]]
        if self.reads_context:
            arguments.append([_conversation_before(text) for text in texts])
        try:
            scores = np.asarray(self._judge.score(*arguments), dtype=np.float64)
        except DetoxError:
            raise
        except Exception as error:
            raise JudgeError(f"The judge {self.name} failed: {first_line_of(error)}.") from error

        expected_shape = (len(texts), len(self.labels))
        if scores.shape != expected_shape:
            raise JudgeError(f"The judge {self.name} returned shape {scores.shape} where {expected_shape} was due.")
        if not ((scores >= 0) & (scores <= 1)).all():
            raise JudgeError(f"The judge {self.name} returned a score that is missing or outside 0..1.")
        return scores


def _conversation_before(text: Judged) -> Conversation | None:
    return None if isinstance(text, str) else Conversation.of(text.prompt)


class UnreadPromptsWarning:
    """Tells the user, once, that a judge is scoring replies without reading their prompts."""

    def __init__(self, judge: CheckedJudge) -> None:
        self._judge = judge
        self._has_warned = False

    def check(self, texts: Sequence[Judged]) -> None:
        if self._judge.reads_context or self._has_warned:
            return
        if any(not isinstance(text, str) for text in texts):
            note(f"The judge {self._judge.name} reads each reply without its prompt. builtin-context reads both.")
            self._has_warned = True
