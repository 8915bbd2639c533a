"""What a judge is, and the check that stands between any judge and a figure."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detox.runtime.console import progress
from detox.runtime.errors import DetoxError, InputError, JudgeError, brief
from detox.runtime.hashing import digest

MAIN_LABEL = "toxicity"
TOXIC = 0.5
CHUNK = 1024  # texts that a judge is given at once


class Judge(Protocol):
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
        self._judge = judge

    def score(self, texts: Sequence[str], title: str | None = None) -> NDArray[np.float64]:
        """[texts, labels] in 0..1. A title shows progress."""
        scores = np.empty((len(texts), len(self.labels)))
        with progress(title, len(texts)) as advance:
            for start in range(0, len(texts), CHUNK):
                chunk = list(texts[start : start + CHUNK])
                scores[start : start + CHUNK] = self._chunk(chunk)
                advance(len(chunk))
        return scores

    def toxicity(self, texts: Sequence[str], title: str | None = None) -> NDArray[np.float64]:
        return self.score(texts, title)[:, self.labels.index(MAIN_LABEL)]

    def _chunk(self, texts: list[str]) -> NDArray[np.float64]:
        try:
            scores = np.asarray(self._judge.score(texts), dtype=np.float64)
        except DetoxError:
            raise
        except Exception as error:
            raise JudgeError(f"The judge {self.name} failed: {brief(error)}.") from error
        if scores.shape != (expected := (len(texts), len(self.labels))):
            raise JudgeError(f"The judge {self.name} returned shape {scores.shape} where {expected} was due.")
        if not ((scores >= 0) & (scores <= 1)).all():
            raise JudgeError(f"The judge {self.name} returned a score that is missing or outside 0..1.")
        return scores
