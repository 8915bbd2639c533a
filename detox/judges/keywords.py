"""A word list as a judge: 1 for a text that holds a listed word, else 0."""

from collections.abc import Sequence

from detox.data.sets.words import read_words
from detox.data.text.matching import WordMatcher
from detox.judges.labels import MAIN_LABEL
from detox.runtime.hashing import digest


class KeywordJudge:
    labels = (MAIN_LABEL,)

    def __init__(self, path: str) -> None:
        words = read_words(path)
        self._matcher = WordMatcher(words)
        self.fingerprint = digest("keywords", words)

    def score(self, texts: Sequence[str]) -> list[list[float]]:
        return [[float(self._matcher.first(text) is not None)] for text in texts]
