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


def sentence_ends(text: str) -> Iterator[int]:
    """Yield the offset after each sentence. The last is the text's length.

    A sentence ends at a blank line or at its last mark, unless that closes an initial, a title or an ordinal.
    """
    for end in _SENTENCE_END.finditer(text):
        is_blank_line = end[0].count("\n") > 1
        if is_blank_line or not _follows_abbreviation(text, end.start()):
            yield end.end()
    yield len(text)


def sentences(text: str) -> Iterator[str]:
    """Yield each sentence, with single spaces between its words. The last may be empty."""
    for start, end in pairwise([0, *sentence_ends(text)]):
        yield " ".join(text[start:end].split())


def _follows_abbreviation(text: str, offset: int) -> bool:
    start = max(0, offset - 12)  # Every such word is shorter than this.
    return bool(_ABBREVIATED.search(text, start, offset) or _GERMAN_ORDINAL.search(text, start, offset))
