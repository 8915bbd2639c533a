"""Finding held-out text in training data."""

import re
from collections.abc import Iterable, Iterator

from detox.data.sources import normalized

_WORD = re.compile(r"\w+")
_QUOTE = 6  # words: a shorter text turns up inside others by chance, so it counts only when it is the whole text
_OVERLAP = 13  # words in a row, shared with running text


def _runs(words: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return (tuple(words[start : start + length]) for start in range(len(words) - length + 1))


class HeldOut:
    """`text in held_out` if it is one of `texts`, quotes one, or is cut from or overlaps one of the `running` texts."""

    def __init__(self, texts: Iterable[str], running: Iterable[str] = ()) -> None:
        self._whole = {normalized(text) for text in texts}
        self._by_opening: dict[tuple[str, ...], list[list[str]]] = {}
        for words in map(_WORD.findall, self._whole):
            if len(words) >= _QUOTE:
                self._by_opening.setdefault(tuple(words[:_QUOTE]), []).append(words)
        running_words = (_WORD.findall(normalized(text)) for text in running)
        lengths = range(_QUOTE, _OVERLAP + 1)
        self._runs = {hash(run) for words in running_words for length in lengths for run in _runs(words, length)}

    def __contains__(self, text: str) -> bool:
        words = _WORD.findall(text := normalized(text))
        quotes = (
            words[start : start + len(held)] == held
            for start, opening in enumerate(_runs(words, _QUOTE))
            for held in self._by_opening.get(opening, ())
        )
        overlaps = (hash(run) in self._runs for run in _runs(words, max(_QUOTE, min(len(words), _OVERLAP))))
        return text in self._whole or any(quotes) or any(overlaps)
