"""Finding and counting words in text as it is written: in any Unicode form, and in scripts that have no spaces."""

import bisect
import itertools
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

_IDEOGRAPHIC = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc"
_SOUTHEAST_ASIAN = r"\p{Line_Break=Complex_Context}"  # Thai, Lao, Khmer and Myanmar
_UNSPACED = regex.compile(f"[{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}]")
# A mark, or the rest of a Korean syllable once that is decomposed, belongs to the character before it.
_ATTACHED = r"\p{M}\u1160-\u11ff"
_IS_ATTACHED = regex.compile(f"[{_ATTACHED}]")
_SPACED = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}\u3099\u309a]]"
_IS_SPACED = regex.compile(_SPACED, regex.V1)
_HANGUL = regex.compile(r"\p{Hangul}")
# With them go the stretching stroke of Arabic, and the vowel signs that Arabic and Hebrew mostly leave out.
_INVISIBLE = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}\p{Cf}\u0640\u064b-\u0652\u0670\u05b0-\u05bd\u05c1\u05c2]|(?!\s)\p{Cc}"
)
_OPEN_EDGE = regex.compile(rf"[{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}\p{{So}}]")  # a word may touch these, and emoji
_INVISIBLE_GAPS = "\u200b\u200c\u2060\u2063\ufeff\u3164\u180e"  # each may stand inside a word, or between two
_LOOKALIKES = {"\u0130": "i"}
_LOOKALIKES |= dict.fromkeys("\u2018\u2019\u201b\u02bc\u2032\u00b4`", "'") | dict.fromkeys("\u2010\u2011\u2212", "-")
# A word of those scripts has about one ideograph, or three clusters of letters.
_WORD = regex.compile(
    rf"(?:[{_IDEOGRAPHIC}]\p{{M}}*|(?:{_SOUTHEAST_ASIAN}\p{{M}}*){{1,3}})\p{{P}}*|[^\s{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}]+"
)


class _Folding(dict[int, str]):
    """For `str.translate`: each character as it is compared, worked out when it is first met."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", char).casefold())
        if char in _LOOKALIKES:
            folded = _LOOKALIKES[char]
        elif _INVISIBLE.match(char):
            folded = ""
        elif unicodedata.category(char) == "No" or (unicodedata.category(char) == "So" and len(folded) > 1):
            folded = "*"  # a footnote's number or a trade mark sign is no part of the word before it
        self[code] = folded
        return folded


_JOINING, _PARTING = _Folding(), _Folding(dict.fromkeys(map(ord, _INVISIBLE_GAPS), " "))


def _foldings(text: str) -> list[_Folding]:
    has_gap = not text.isascii() and any(gap in text for gap in _INVISIBLE_GAPS)
    return [_JOINING, _PARTING] if has_gap else [_JOINING]


def fold(text: str, folding: _Folding = _JOINING) -> str:
    """In lower case, decomposed, with plain letters and apostrophes, and with no invisible characters."""
    return unicodedata.normalize("NFD", text.translate(folding))  # this only puts the marks in order


def fold_listed(word: str) -> str:
    """A list is kept in lower case, in which the Turkish dotted capital I has become an i with a second dot."""
    return " ".join(fold(word).replace("i\u0307", "i").split())


def folded_forms(text: str) -> list[str]:
    """The text folded and, if it has invisible gaps, folded again with a space for each."""
    return [fold(text, folding) for folding in _foldings(text)]


def can_start(before: str, first: str) -> bool:
    """Whether a word whose folded text opens with `first` can start after the character `before`, or after none."""
    return not (_IS_SPACED.match(before) and not _OPEN_EDGE.match(first))


def can_end(last: str, after: str) -> bool:
    """Whether a word can end between two folded characters. Korean joins its particles to the word before."""
    if _IS_ATTACHED.match(after):
        return False
    return not (_IS_SPACED.match(after) and not _has_open_end(last))


def _has_open_end(last: str) -> bool:
    return bool(_OPEN_EDGE.match(last) or _HANGUL.match(last) or last in ("\u3099", "\u309a"))


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and _UNSPACED.search(text) is not None


def split_words(text: str) -> list[str]:
    """At spaces, and in a script that has none, into pieces of about a word's length."""
    return _WORD.findall(text) if has_unspaced_script(text) else text.split()


class Use(NamedTuple):
    word: str  # as it is listed
    start: int  # in the text as it was given
    end: int


class WordMatcher:
    """Finds any of `words` as a whole word or phrase, the longest first."""

    def __init__(self, words: Iterable[str]) -> None:
        self._listed = {key: word for word in words if (key := fold_listed(word))}
        by_edges: dict[tuple[str, str], list[str]] = {}
        for key in sorted(self._listed, key=len, reverse=True):
            before = "" if _OPEN_EDGE.match(key) else f"(?<!{_SPACED})"
            after = f"(?![{_ATTACHED}])" if _has_open_end(key[-1]) else f"(?!{_SPACED})"
            by_edges.setdefault((before, after), []).append(r"\s+".join(map(regex.escape, key.split())))
        choices = [f"{before}(?:{'|'.join(keys)}){after}" for (before, after), keys in by_edges.items()]
        self._pattern = regex.compile("|".join(choices) or "(?!)", regex.V1)

    def _word(self, match: regex.Match[str]) -> str:
        return self._listed[" ".join(match[0].split())]

    def first(self, text: str) -> str | None:
        matches = (self._pattern.search(form) for form in folded_forms(text))
        return next((self._word(match) for match in matches if match), None)

    def is_listed(self, text: str) -> bool:
        return " ".join(fold(text).split()) in self._listed

    def uses(self, text: str) -> list[Use]:
        """In order, and with none overlapping another."""
        found: list[Use] = []
        every = (use for folding in _foldings(text) for use in self._uses(text, folding))
        for use in sorted(every, key=lambda use: (use.start, -use.end)):
            if not found or found[-1].end <= use.start:
                found.append(use)
        return found

    def _uses(self, text: str, folding: _Folding) -> Iterator[Use]:
        ends: list[int] = []  # where each character of the text ends in the folded one
        for match in self._pattern.finditer(fold(text, folding)):
            ends = ends or list(itertools.accumulate(len(folding[ord(char)]) for char in text))
            start, end = bisect.bisect_right(ends, match.start()), bisect.bisect_left(ends, match.end()) + 1
            yield Use(self._word(match), start, end)
