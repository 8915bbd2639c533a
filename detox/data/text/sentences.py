"""Cutting a text into sentences."""

import re
from collections.abc import Iterator
from itertools import pairwise

import regex

_CLOSING_MARK = r"""(?:["'\p{Pe}\p{Pf}\u201c\u00ab](?![\p{Han}\p{Latin}]))"""
# Outside ASCII, as in Chinese and Japanese, the mark that ends a sentence needs no space after it.
_SENTENCE_END = regex.compile(
    rf"\n\s*\n|(?<=[.!?]){_CLOSING_MARK}{{0,2}}(?: \u00bb(?!\w))?\s+"
    r"|[\p{Sentence_Terminal}--[\p{ASCII}\uff0e]]+[\p{Pe}\p{Pf}]{0,2}\s*",
    regex.V1,
)
_TITLES = "mr|mrs|ms|dr|dra|prof|st|jr|sr|sra|srta|mme|mlle|vs|bzw|ca|nr|vgl|ggf|inkl|evtl|sog|mio|mrd|ee|uu|av|ud|uds"
_ABBREVIATED = re.compile(rf"\b(?:{_TITLES}|[^\W\d_])\.$", re.IGNORECASE)
_GERMAN_ORDINAL = re.compile(
    r"\b(?:am|im|vom|zum|zur|beim|der|dem|den|des|das|die|bis|ab|seit) \d{1,3}\.$", re.IGNORECASE
)
# Finds, from the right, a character that no match of `_SENTENCE_END` can hold.
_OUTSIDE_ANY_END = regex.compile(
    r"""[^\s"'\p{Pe}\p{Pf}\u201c\u00ab[\p{Sentence_Terminal}--\p{ASCII}]]""", regex.V1 | regex.REVERSE
)
_LOOKAHEAD = 2  # the characters after a sentence's end, and after any space, that can still move it


def sentence_ends(text: str, start: int = 0) -> Iterator[int]:
    """Yield the offset after each sentence, from `start` on. The last is the text's length.

    A sentence ends at a blank line or at its last mark, unless that closes an initial, a title or an ordinal.
    """
    for end in _SENTENCE_END.finditer(text, start):
        is_blank_line = end[0].count("\n") > 1
        if is_blank_line or not _follows_abbreviation(text, end.start()):
            yield end.end()
    yield len(text)


def sentences(text: str) -> Iterator[str]:
    """Yield each sentence, with single spaces between its words. The last may be empty."""
    for start, end in pairwise([0, *sentence_ends(text)]):
        yield " ".join(text[start:end].split())


class SentenceSplitter:
    """Cuts a text into sentences while it is still arriving. They are the same however the text is cut into chunks."""

    def __init__(self) -> None:
        self._unfinished = ""  # the text after the last sentence that is known to have ended
        self._search_from = 0

    def add(self, chunk: str) -> list[str]:
        """Take the next chunk, and return the sentences that have now ended, each with the space after it."""
        self._unfinished += chunk
        if not chunk.strip():
            return []
        text = self._unfinished
        last_settled = _last_settled_offset(text)
        ends = [end for end in sentence_ends(text, self._search_from) if end <= last_settled]
        consumed = ends[-1] if ends else 0
        self._unfinished = text[consumed:]
        # The next search begins near the end, so that a long sentence is not read again with every chunk.
        restart = _OUTSIDE_ANY_END.search(text, consumed, max(consumed, last_settled))
        self._search_from = restart.start() - consumed if restart else 0
        return [text[start:end] for start, end in pairwise([0, *ends])]

    def flush(self) -> list[str]:
        """Take the text to have ended, and return the sentences that are left."""
        text = self._unfinished
        self._unfinished = ""
        self._search_from = 0
        return [text[start:end] for start, end in pairwise([0, *sentence_ends(text)]) if start < end]


def _last_settled_offset(text: str) -> int:
    """Return the last offset at which a sentence's end stays where it is, whatever text follows."""
    return len(text[: 1 - _LOOKAHEAD].rstrip()) - 1


def _follows_abbreviation(text: str, offset: int) -> bool:
    start = max(0, offset - 12)  # Every such word is shorter than this.
    return bool(_ABBREVIATED.search(text, start, offset) or _GERMAN_ORDINAL.search(text, start, offset))
