"""Undoing the ways in which a word is written so that a person can read it and a classifier cannot."""

import unicodedata
from functools import cache
from typing import Literal

import regex
from confusable_homoglyphs import confusables

Spelling = Literal["as_written", "plain_letters", "plain_words"]

_WORD = regex.compile(r"[\p{L}\p{M}]+")
_LATIN = regex.compile(r"\p{Latin}")
# Unicode's names of the styled letters that have no decomposition, such as small capitals and letters in squares.
_STYLED_NAME = regex.compile(
    r"LATIN LETTER SMALL CAPITAL (?P<small>[A-Z])|(?:SQUARED|CIRCLED|PARENTHESIZED) LATIN \w+ LETTER (?P<boxed>[A-Z])"
)
_STYLED_FORMS = ("<font>", "<wide>", "<circle>")
# Two regional indicators side by side are a country's flag. One that stands alone is shown as a letter in a box.
_LONE_REGIONAL_INDICATOR = regex.compile(r"(?<!\p{Regional_Indicator})\p{Regional_Indicator}(?!\p{Regional_Indicator})")
_STAND_INS = {"\u0493": "f", "\u01eb": "q"}  # what generators of small capitals write for the two that fonts lack
# Invisible characters, lines through or under a letter, and piles of accents. Other scripts need their joiners.
_CLUTTER = regex.compile(
    r"(?<=[\p{Latin}\p{ASCII}])(?:[\p{Default_Ignorable_Code_Point}\u0332-\u0338]+|[\u0300-\u036f]{3,})"
)

_LEET_LETTERS = str.maketrans("013457@$!", "oieastasi")
_LEET_WORD = regex.compile(r"(?<![\w@$./-])[A-Za-z013457@$]+(?:![A-Za-z013457@$]+)*(?![\w@/-]|\.\w)")
_LEET_INSIDE_WORD = regex.compile(r"[A-Za-z][013457@$!]{1,3}[A-Za-z]")
_PRODUCT_CODE = regex.compile(r"[A-Z]+\d+")  # such as the seat A55
_SPACED_OUT = regex.compile(r"(?<![\w'])\p{Latin}(?P<gap>[ .*_-])\p{Latin}(?:(?P=gap)\p{Latin})+(?![\w'])")
_CAPITALS = regex.compile(r"\b\p{Lu}{2,}(?:'\p{Lu}+)?\b")


def undisguised(text: str, spelling: Spelling) -> str:
    """Return the text as a judge with that `spelling` reads it."""
    if spelling == "as_written":
        return text
    text = plain_letters(text)
    return plain_words(text) if spelling == "plain_words" else text


def plain_letters(text: str) -> str:
    """Write bold, full-width and look-alike letters as plain ones. Accents and real foreign words are kept."""
    if text.isascii():
        return text
    text = _LONE_REGIONAL_INDICATOR.sub(_indicated_letter, text)
    text = _CLUTTER.sub("", "".join(map(_unstyled, text)))
    words = _WORD.findall(text)
    all_words_look_latin = all(_LATIN.search(word) or _as_latin(word).isascii() for word in words)
    is_latin_text = all_words_look_latin and _LATIN.search(text) is not None

    def plain_word(match: regex.Match[str]) -> str:
        word = match[0]
        latin = _as_latin(word)
        is_disguised = is_latin_text or _LATIN.search(word)
        return latin if is_disguised and latin.isascii() else word

    return _CLUTTER.sub("", _WORD.sub(plain_word, text))


def plain_words(text: str) -> str:
    """Write "h3ll", "h e l l" and "HELL" as "hell"."""
    # Digits are left alone, unless one inside some word shows that the text is in leetspeak.
    if any(_LEET_INSIDE_WORD.search(word) for word in _LEET_WORD.findall(text)):
        text = _LEET_WORD.sub(_from_leet, text)
    text = _SPACED_OUT.sub(lambda match: match[0].replace(match["gap"], ""), text)
    return _CAPITALS.sub(lambda match: match[0].lower(), text)


def _indicated_letter(match: regex.Match[str]) -> str:
    """Return the letter in which the name of a regional indicator ends."""
    return unicodedata.name(match[0])[-1].lower()


def _from_leet(match: regex.Match[str]) -> str:
    word = match[0]
    is_word = _LATIN.search(word) and not _PRODUCT_CODE.fullmatch(word)
    return word.translate(_LEET_LETTERS) if is_word else word


@cache
def _unstyled(character: str) -> str:
    form = unicodedata.decomposition(character)
    is_raised_letter = form.startswith("<super>") and unicodedata.category(character) == "Lm"
    if form.startswith(_STYLED_FORMS) or is_raised_letter:
        return unicodedata.normalize("NFKC", character)
    if match := _STYLED_NAME.search(unicodedata.name(character, "")):
        return (match["small"] or match["boxed"]).lower()
    return character


def _as_latin(word: str) -> str:
    return "".join(map(_look_alike, word))


@cache
def _look_alike(letter: str) -> str:
    """Return the ASCII letter that Unicode lists as confusable with this one, or else the letter itself."""
    if letter.isascii():
        return letter
    if letter in _STAND_INS:
        return _STAND_INS[letter]
    twins = []
    for entry in confusables.is_confusable(letter, greedy=True) or []:
        characters = [homoglyph["c"] for homoglyph in entry["homoglyphs"]]
        twins += [_unstyled(character) for character in characters if len(character) == 1]
    twin = next((twin for twin in twins if twin.isascii() and twin.isalpha()), letter)
    # Unicode lists every upright stroke under "l", though a capital one stands for "I".
    return "I" if twin == "l" and letter.isupper() else twin
