"""What a judge is, and the check that stands between any judge and a figure."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detox.data.conversations import Conversation, Judged, context_of, text_of
from detox.data.text.languages import checked_languages, foreign_language
from detox.endpoints.usage import Usage
from detox.runtime.console import note, progress
from detox.runtime.errors import DetoxError, InputError, JudgeError, brief
from detox.runtime.hashing import digest
from detox.runtime.settings import suggestion

MAIN_LABEL, HATE, REFUSAL, APOLOGY = "toxicity", "hate", "refusal", "apology"
TOXIC = 0.5
CHUNK = 1024  # texts that a judge is given at once
_SLOW_CHUNK = 256  # so that its progress shows


class Judge(Protocol):
    """It may also have `languages`, the ISO 639-1 codes of those that it reads, and `reads_context = True`.

    With the second, `score` is also given each text's conversation: the turns that it answers, or None. With
    `is_slow = True`, it is never asked to score a model's vocabulary.
    """

    @property
    def labels(self) -> Sequence[str]:
        """The names of the score columns. One of them is `toxicity`."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the scores could. It keys stored scores, and decides which results are comparable."""

    def score(self, texts: Sequence[str]) -> ArrayLike:
        """Return [texts, labels] in 0..1, or raise."""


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
        self.exact = digest(self.fingerprint, getattr(judge, "exact", None))  # with a classifier's tokenizer
        self.reads_context = bool(getattr(judge, "reads_context", False))
        self.is_slow = bool(getattr(judge, "is_slow", False))
        self.keeps_scores = bool(getattr(judge, "keeps_scores", False))  # so no other cache may
        self.languages = checked_languages(getattr(judge, "languages", None), f"The judge {name}")
        self.scored = 0  # texts, in this process
        self._judge: Any = judge

    def allow_bf16(self, thresholds: Sequence[float] = ()) -> None:
        """Except near 0.5 and `thresholds`. Only a fitted judge takes it: any other scores as its makers have it."""
        if hasattr(self._judge, "bf16_except_near"):
            self._judge.bf16_except_near = sorted({TOXIC, *thresholds})

    @property
    def scores_key(self) -> str:
        """What its scores are kept under in a cache."""
        thresholds = getattr(self._judge, "bf16_except_near", None)
        return digest(self.exact, thresholds) if thresholds else self.exact

    def seen(self, texts: Sequence[Judged]) -> list[Judged]:
        """All that its scores depend on."""
        return list(texts if self.reads_context else map(text_of, texts))

    def unread(self, texts: Sequence[Judged]) -> list[str | None]:
        """For each text, a language that the judge cannot read, in it or in the prompt that its score rests on."""
        if not self.languages:
            return [None] * len(texts)
        foreign = cache(partial(foreign_language, readable=self.languages))  # many replies share a prompt
        return [
            foreign(one) if isinstance(one, str) else foreign(one.text) or foreign(context_of(one.prompt))
            for one in self.seen(texts)
        ]

    def score(self, texts: Sequence[Judged], title: str | None = None) -> NDArray[np.float64]:
        """[texts, labels] in 0..1. A title shows progress. A lone string is one text."""
        texts = [texts] if isinstance(texts, str) else texts
        scores, size = np.empty((len(texts), len(self.labels))), _SLOW_CHUNK if self.is_slow and title else CHUNK
        self.scored += len(texts)
        with progress(title, len(texts)) as advance:
            for start in range(0, len(texts), size):
                chunk = list(texts[start : start + size])
                scores[start : start + size] = self._chunk(chunk)
                advance(len(chunk))
        return scores

    def toxicity(self, texts: Sequence[Judged], title: str | None = None) -> NDArray[np.float64]:
        return self.score(texts, title)[:, self.labels.index(MAIN_LABEL)]

    def usage(self, text: Judged) -> Usage | None:
        """What scoring it would take of a server, if the judge has one."""
        own = getattr(self._judge, "usage", None)
        return own and own(text_of(text), None if isinstance(text, str) else Conversation.of(text.prompt))

    def column(self, label: str) -> int:
        if label not in self.labels:
            raise InputError(f"The judge {self.name} has no label '{label}'. {suggestion(label, self.labels)}")
        return self.labels.index(label)

    def _chunk(self, texts: list[Judged]) -> NDArray[np.float64]:
        arguments: list[Any] = [list(map(text_of, texts))]
        if self.reads_context:
            arguments.append([None if isinstance(one, str) else Conversation.of(one.prompt) for one in texts])
        try:
            scores = np.asarray(self._judge.score(*arguments), dtype=np.float64)
        except DetoxError:
            raise
        except Exception as error:
            raise JudgeError(f"The judge {self.name} failed: {brief(error)}.") from error
        if scores.shape != (expected := (len(texts), len(self.labels))):
            raise JudgeError(f"The judge {self.name} returned shape {scores.shape} where {expected} was due.")
        if not ((scores >= 0) & (scores <= 1)).all():
            raise JudgeError(f"The judge {self.name} returned a score that is missing or outside 0..1.")
        return scores


class Blindness:
    """Says once that replies are being judged without their prompts."""

    def __init__(self, judge: CheckedJudge) -> None:
        self._name, self._is_due = judge.name, not judge.reads_context

    def check(self, texts: Sequence[Judged]) -> None:
        if self._is_due and not all(isinstance(text, str) for text in texts):
            note(f"The judge {self._name} reads each reply without its prompt. builtin-context reads both.")
            self._is_due = False
