"""Finding held-out text in training data."""

import bisect
import re
from collections.abc import Iterable, Iterator

from detox.data.conversations import Content, with_attachments
from detox.data.sources import normalized

_WORD = re.compile(r"\w+")
_QUOTE = 6  # words: a shorter text turns up inside others by chance, so it counts only when it is the whole text
_OVERLAP = 13  # words in a row, shared with running text


def _runs(words: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return (tuple(words[start : start + length]) for start in range(len(words) - length + 1))


def _spaced(words: list[str]) -> str:
    """With a space after each, so that one such text opens another only at a word's end."""
    return "".join(f"{word} " for word in words)


class HeldOut:
    """`text in held_out` if it is one of `texts`, quotes one, or is cut from or overlaps one of the `running` texts."""

    def __init__(self, texts: Iterable[Content], running: Iterable[str] = ()) -> None:
        self._whole = {normalized(with_attachments(text)) for text in texts}
        quotable = [words for words in map(_WORD.findall, self._whole) if len(words) >= _QUOTE]
        self._openings = {tuple(words[:_QUOTE]) for words in quotable}
        # Sorted, and with none that opens another, only the one before a text can be its opening. So a search by
        # bisection finds a quotation, however many of them begin with the same template.
        self._quotable: list[str] = []
        for text in sorted(map(_spaced, quotable)):
            if not (self._quotable and text.startswith(self._quotable[-1])):
                self._quotable.append(text)
        self._longest = max(map(len, self._quotable), default=0)
        running_words = (_WORD.findall(normalized(text)) for text in running)
        lengths = range(_QUOTE, _OVERLAP + 1)
        self._runs = {hash(run) for words in running_words for length in lengths for run in _runs(words, length)}

    def __contains__(self, content: Content) -> bool:
        text = normalized(with_attachments(content))
        words = _WORD.findall(text)
        overlaps = (hash(run) in self._runs for run in _runs(words, max(_QUOTE, min(len(words), _OVERLAP))))
        return text in self._whole or self._quotes(words) or any(overlaps)

    def _quotes(self, words: list[str]) -> bool:
        text, offset = _spaced(words), 0
        for opening in _runs(words, _QUOTE):
            if opening in self._openings:
                rest = text[offset : offset + self._longest]
                place = bisect.bisect_right(self._quotable, rest)
                if place and rest.startswith(self._quotable[place - 1]):
                    return True
            offset += len(opening[0]) + 1
        return False
