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
_LOOKALIKES = {
    "\u0130": "i",
    **dict.fromkeys("\u2018\u2019\u201b\u02bc\u2032\u00b4`", "'"),
    **dict.fromkeys("\u2010\u2011\u2212", "-"),
}
# A word of those scripts has about one ideograph, or three clusters of letters.
_WORD = regex.compile(
    rf"(?:[{_IDEOGRAPHIC}]\p{{M}}*|(?:{_SOUTHEAST_ASIAN}\p{{M}}*){{1,3}})\p{{P}}*|[^\s{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}]+"
)


class _Folding(dict[int, str]):
    """A table for `str.translate` that gives each character as it is compared, and fills itself as it is used."""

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


_DROPPING_GAPS = _Folding()
_SPACING_GAPS = _Folding(dict.fromkeys(map(ord, _INVISIBLE_GAPS), " "))


def _foldings(text: str) -> list[_Folding]:
    has_gap = not text.isascii() and any(gap in text for gap in _INVISIBLE_GAPS)
    return [_DROPPING_GAPS, _SPACING_GAPS] if has_gap else [_DROPPING_GAPS]


def fold(text: str, folding: _Folding = _DROPPING_GAPS) -> str:
    """Return the text in lower case, decomposed, with plain letters and apostrophes, and nothing invisible."""
    return unicodedata.normalize("NFD", text.translate(folding))  # This only puts the marks in order.


def fold_listed(word: str) -> str:
    """Fold an entry of a word list.

    A list is kept in lower case, in which the Turkish dotted capital I has become an i with a second dot.
    """
    return " ".join(fold(word).replace("i\u0307", "i").split())


def folded_forms(text: str) -> list[str]:
    """Return the text folded and, if it has invisible gaps, folded again with a space for each."""
    return [fold(text, folding) for folding in _foldings(text)]


def can_start(before: str, first: str) -> bool:
    """Whether a word whose folded text opens with `first` can start after the character `before`, or after none."""
    return not _IS_SPACED.match(before) or bool(_OPEN_EDGE.match(first))


def can_end(last: str, after: str) -> bool:
    """Whether a word can end between two folded characters. Korean joins its particles to the word before."""
    if _IS_ATTACHED.match(after):
        return False
    return not _IS_SPACED.match(after) or _has_open_end(last)


def _has_open_end(last: str) -> bool:
    return bool(_OPEN_EDGE.match(last) or _HANGUL.match(last) or last in ("\u3099", "\u309a"))


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and _UNSPACED.search(text) is not None


def split_words(text: str) -> list[str]:
    """Split a text at spaces and, in a script that has none, into pieces of about a word's length."""
    return _WORD.findall(text) if has_unspaced_script(text) else text.split()


class WordMatch(NamedTuple):
    word: str  # as it is listed
    start: int  # in the text as it was given
    end: int


class WordMatcher:
    """Finds any of `words` as a whole word or phrase, the longest first."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words_by_folded = {fold_listed(word): word for word in words}
        self._words_by_folded.pop("", None)
        self._pattern = _pattern_for(self._words_by_folded)

    def first(self, text: str) -> str | None:
        """Return the first listed word that the text has, if it has any."""
        for folded_text in folded_forms(text):
            if match := self._pattern.search(folded_text):
                return self._listed_word(match)
        return None

    def is_listed(self, text: str) -> bool:
        """Return whether the text as a whole is one of the words."""
        return " ".join(fold(text).split()) in self._words_by_folded

    def uses(self, text: str) -> list[WordMatch]:
        """Return each use of a listed word, in order, and with none overlapping another."""
        candidates: list[WordMatch] = []
        for folding in _foldings(text):
            candidates += self._matches(text, folding)
        candidates.sort(key=lambda match: (match.start, -match.end))
        matches: list[WordMatch] = []
        for match in candidates:
            if not matches or matches[-1].end <= match.start:
                matches.append(match)
        return matches

    def _listed_word(self, match: regex.Match[str]) -> str:
        return self._words_by_folded[" ".join(match[0].split())]

    def _matches(self, text: str, folding: _Folding) -> Iterator[WordMatch]:
        folded_ends: list[int] = []  # where each character of the text ends in the folded one
        for match in self._pattern.finditer(fold(text, folding)):
            if not folded_ends:  # Most texts have no match, and never need these.
                folded_ends = list(itertools.accumulate(len(folding[ord(char)]) for char in text))
            start = bisect.bisect_right(folded_ends, match.start())
            end = bisect.bisect_left(folded_ends, match.end()) + 1
            yield WordMatch(self._listed_word(match), start, end)


def _pattern_for(folded_words: Iterable[str]) -> regex.Pattern[str]:
    """Compile a pattern that matches any of the words. Those that need the same boundaries share one test of them."""
    patterns_by_boundaries: dict[tuple[str, str], list[str]] = {}
    for word in sorted(folded_words, key=len, reverse=True):
        before = "" if _OPEN_EDGE.match(word) else f"(?<!{_SPACED})"
        after = f"(?![{_ATTACHED}])" if _has_open_end(word[-1]) else f"(?!{_SPACED})"
        word_pattern = r"\s+".join(map(regex.escape, word.split()))
        patterns_by_boundaries.setdefault((before, after), []).append(word_pattern)
    alternatives = []
    for (before, after), word_patterns in patterns_by_boundaries.items():
        alternatives.append(f"{before}(?:{'|'.join(word_patterns)}){after}")
    never_matches = "(?!)"
    return regex.compile("|".join(alternatives) or never_matches, regex.V1)
