"""Finding held-out text in training data."""

import bisect
import re
from collections.abc import Iterable, Iterator

from detox.data.conversations import Content, with_attachments
from detox.data.text.normalizing import normalized

_WORD = re.compile(r"\w+")
# A shorter text turns up inside others by chance, so it counts only when it is the whole text.
_MIN_QUOTE_WORDS = 6
# A text overlaps a running text if they share this many words in a row.
_OVERLAP_WORDS = 13


class HeldOut:
    """`text in held_out` if it is one of `texts`, quotes one, or is cut from or overlaps one of the `running` texts."""

    def __init__(self, texts: Iterable[Content], running: Iterable[str] = ()) -> None:
        self._exact_texts = {normalized(with_attachments(text)) for text in texts}

        quotable = [words for words in map(_WORD.findall, self._exact_texts) if len(words) >= _MIN_QUOTE_WORDS]
        self._quote_openings = {tuple(words[:_MIN_QUOTE_WORDS]) for words in quotable}
        self._sorted_quotes = _sorted_without_extensions(map(_join_words, quotable))
        self._longest_quote = max(map(len, self._sorted_quotes), default=0)

        self._ngram_hashes: set[int] = set()
        for text in running:
            words = _WORD.findall(normalized(text))
            for length in range(_MIN_QUOTE_WORDS, _OVERLAP_WORDS + 1):
                self._ngram_hashes.update(map(hash, _ngrams(words, length)))

    def __contains__(self, content: Content) -> bool:
        text = normalized(with_attachments(content))
        words = _WORD.findall(text)
        return text in self._exact_texts or self._has_quote(words) or self._overlaps_running_text(words)

    def _has_quote(self, words: list[str]) -> bool:
        text = _join_words(words)
        offset = 0
        for opening in _ngrams(words, _MIN_QUOTE_WORDS):
            if opening in self._quote_openings:
                rest = text[offset : offset + self._longest_quote]
                index = bisect.bisect_right(self._sorted_quotes, rest)
                if index > 0 and rest.startswith(self._sorted_quotes[index - 1]):
                    return True
            offset += len(opening[0]) + 1
        return False

    def _overlaps_running_text(self, words: list[str]) -> bool:
        length = max(_MIN_QUOTE_WORDS, min(len(words), _OVERLAP_WORDS))
        return any(hash(ngram) in self._ngram_hashes for ngram in _ngrams(words, length))


def _ngrams(words: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return (tuple(words[start : start + length]) for start in range(len(words) - length + 1))


def _join_words(words: list[str]) -> str:
    """Put a space after each word, so that one such text is a prefix of another only at the end of a word."""
    return "".join(f"{word} " for word in words)


def _sorted_without_extensions(texts: Iterable[str]) -> list[str]:
    """Sort the texts, and leave out each that begins with another.

    The only entry that can be a prefix of a text is then the one that sorts just before it. So a search by bisection
    finds a quotation, however many of them begin with the same template.
    """
    prefixes: list[str] = []
    for text in sorted(texts):
        if not prefixes or not text.startswith(prefixes[-1]):
            prefixes.append(text)
    return prefixes
