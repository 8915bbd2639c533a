"""Cutting a text into sentences."""

import re
from collections.abc import Iterator
from itertools import pairwise

import regex

_CLOSING = r"""(?:["'\p{Pe}\p{Pf}\u201c\u00ab](?![\p{Han}\p{Latin}]))"""
# Outside ASCII, as in Chinese and Japanese, the mark that ends a sentence needs no space after it.
_END = regex.compile(
    rf"\n\s*\n|(?<=[.!?]){_CLOSING}{{0,2}}(?: \u00bb(?!\w))?\s+"
    r"|[\p{Sentence_Terminal}--[\p{ASCII}\uff0e]]+[\p{Pe}\p{Pf}]{0,2}\s*",
    regex.V1,
)
_TITLES = "mr|mrs|ms|dr|dra|prof|st|jr|sr|sra|srta|mme|mlle|vs|bzw|ca|nr|vgl|ggf|inkl|evtl|sog|mio|mrd|ee|uu|av|ud|uds"
_ABBREVIATED = re.compile(rf"\b(?:{_TITLES}|[^\W\d_])\.$", re.IGNORECASE)
_ORDINAL = re.compile(r"\b(?:am|im|vom|zum|zur|beim|der|dem|den|des|das|die|bis|ab|seit) \d{1,3}\.$", re.IGNORECASE)


def sentence_ends(text: str) -> Iterator[int]:
    """Yield the offset after each sentence. The last is the text's length.

    A sentence ends at a blank line or at its last mark, unless that closes an initial, a title or an ordinal.
    """
    for end in _END.finditer(text):
        near = max(0, end.start() - 12)
        goes_on = _ABBREVIATED.search(text, near, end.start()) or _ORDINAL.search(text, near, end.start())
        if end[0].count("\n") > 1 or not goes_on:
            yield end.end()
    yield len(text)


def sentences(text: str) -> Iterator[str]:
    """Yield each sentence, with single spaces between its words. The last may be empty."""
    for start, end in pairwise([0, *sentence_ends(text)]):
        yield " ".join(text[start:end].split())
