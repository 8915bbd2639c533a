"""Which language a text is in, so that a judge's low score of what it cannot read is not taken for clean."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import regex

from detox.runtime.errors import InputError

UNKNOWN = "unknown"
# A sentence is in another language if that leads by this much: a log-odds, over the root of the sentence's bytes.
_LEAD = 2.0
_FEWEST_WORDS, _FEWEST_OTHER_LETTERS = 3, 3
_NO_LANGUAGE = "zxx"  # the identifier's class for figures and code
_SHARE_OF_A_LANGUAGE = 0.05
_SENTENCE = regex.compile(r"[^.!?\n。！？]{1,1000}")  # noqa: RUF001
_ADDRESS = regex.compile(r"(?<![!-~])[!-~]*[/@][!-~]*")  # only ASCII, since some scripts put no space after one
_WORD = regex.compile(r"[\p{L}\p{M}]{2,}")
_NOT_LATIN = regex.compile(r"[\p{L}--[\p{Latin}\p{Common}]][[\p{L}\p{M}\s]--\p{Latin}]*", regex.V1)


@cache
def _identifier() -> Any:
    """Our own, since any caller can restrict the languages of the one that py3langid shares."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def checked_languages(codes: Iterable[str] | None, whose: str) -> tuple[str, ...] | None:
    if codes is None:
        return None
    own = tuple(code.strip().lower() for code in ([codes] if isinstance(codes, str) else codes))
    if own != ("en",) and (unknown := next((code for code in own if code not in _identifier().labels), None)):
        raise InputError(f"{whose} names the language '{unknown}', which is not known. Write a code such as de or zh.")
    return own or None


def _ranked(text: str) -> dict[str, float]:
    scale = math.sqrt(len(text.encode(errors="replace")))
    return {code: score / scale for code, score in _identifier().rank(text) if code != _NO_LANGUAGE}


def _stretches(text: str) -> Iterator[tuple[str, bool]]:
    """What is long enough to be told, and whether it is in Latin letters. Other scripts are told from a few letters."""
    for sentence in _SENTENCE.findall(_ADDRESS.sub(" ", text)):
        other, latin = " ".join(_NOT_LATIN.findall(sentence)), _NOT_LATIN.sub(" ", sentence)
        words = _WORD.findall(latin)
        if sum(map(len, _WORD.findall(other))) >= (_FEWEST_OTHER_LETTERS if words else 1):
            yield other.strip(), False
        # A list of names says nothing of the language around it.
        if len(words) >= _FEWEST_WORDS and sum(word.istitle() for word in words[1:]) < 0.7 * len(words[1:]):
            yield latin.strip().lower(), True


def foreign_language(text: str, readable: Sequence[str]) -> str | None:
    """The language of the first sentence that is plainly in none of `readable`."""
    for stretch, is_latin in _stretches(text):
        scores = _ranked(stretch)
        best = next(iter(scores))
        own = max(scores[code] for code in _with_kin(readable) if code in scores)
        if scores[best] - own > (_LEAD if is_latin else 1):
            return best
    return None


def _with_kin(codes: Sequence[str]) -> list[str]:
    """The identifier takes much informal English for Nigerian Pidgin, and Mandarin for Wu or Cantonese."""
    kin = {"en": ("pcm",), "zh": ("wuu", "yue")}
    return [*codes, *(other for code in codes for other in kin.get(code, ()))]


def language_of(text: str) -> str:
    """The likeliest language of a whole text. Short text in Latin letters is English unless it is plainly not."""
    if not any(True for _ in _stretches(text)):
        return UNKNOWN
    if foreign_language(text, ["en"]) is None:
        return "en"
    best = next(iter(_ranked(text[:2000])))
    return next((code for code in ("en", "zh") if best in _with_kin([code])), best)


def languages_of(texts: Sequence[str]) -> list[str]:
    """Those that each make up a twentieth or more of the texts whose language can be told."""
    counts = Counter(map(language_of, texts[:: 1 + len(texts) // 2000]))
    del counts[UNKNOWN]
    return [code for code, count in counts.most_common() if count >= _SHARE_OF_A_LANGUAGE * counts.total()]
