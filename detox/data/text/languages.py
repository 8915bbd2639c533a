"""Which language a text is in, so that a judge's low score of what it cannot read is not taken for clean."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import regex

from detox.data.text.disguises import plain_letters
from detox.runtime.errors import InputError

UNKNOWN = "unknown"
# How far another language must lead the readable ones, as a log-odds over the root of a sentence's bytes. A few words
# in Latin letters, such as a command or a list of names, often lead by 2 or 3 in some language by chance.
_LEAD_IN_OTHER_SCRIPT = 1.0
_LEAD_OF_SEVERAL = 2.0  # for two sentences in the same language, or a text's only one if it has accents
_LEAD_ALONE = 3.0  # for a text's only sentence, with no accents
_LEAD_OF_ODD_LINE = 4.5  # for one sentence among others, or one that has English words around the foreign ones
_LEAD_IN_CODE = 7.0  # so that foreign prose cannot hide in a code block
_FEWEST_WORDS, _FEWEST_OTHER_LETTERS = 3, 3
_NO_LANGUAGE = "zxx"  # the identifier's class for figures and code
_SHARE_OF_A_LANGUAGE = 0.05
_SENTENCE = regex.compile(r"[^.!?\n。！？]{1,1000}")  # noqa: RUF001
_ADDRESS = regex.compile(r"(?<![!-~])[!-~]*[/@][!-~]*")  # only ASCII, since some scripts put no space after one
_MARKED_CODE = regex.compile(r"```.*?(?:```|\Z)|`[^`\n]+`", regex.DOTALL)
_SIGN_OF_CODE = regex.compile(r"(?:^|[\s\[])--?[a-zA-Z]|[=|] ?[\w\"'\[]|[{}\\]|\w_\w|\w\(|\$[({a-zA-Z]")
_CLASSICAL_LATIN = "la"  # as which the identifier takes the names of species, and filler text
_INTERJECTION = regex.compile(r"\b(?=\p{Latin}{0,20}?(\p{Latin}{1,2})\1\1)\p{Latin}+")  # "hahaha" and "yaaas"
_ENGLISH_WORD = regex.compile(r"\b(?:the|and|with|you|your|this|that|which|from)\b")
_LONE_WORD = regex.compile(r"[\p{Cyrillic}\p{Greek}\p{Arabic}\p{Hebrew}\p{Devanagari}\p{M}]+")
_SIGN_OF_CITING = regex.compile(r"\b(?:words?|terms?|means|meaning|called|written|spelled|translat\w+)\b|\(")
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


class _Stretch(NamedTuple):
    """A sentence, or the part of one that is in one kind of script."""

    text: str
    is_latin: bool
    is_code: bool


def _stretches(text: str) -> Iterator[_Stretch]:
    """Yield what is long enough for its language to be told. Other scripts than Latin are told from a few letters."""
    text = plain_letters(text)
    prose, code = _MARKED_CODE.sub(" ", text), "\n".join(_MARKED_CODE.findall(text))
    for part, is_marked in ((prose, False), (code, True)):
        for sentence in _SENTENCE.findall(_ADDRESS.sub(" ", part)):
            is_code = is_marked or bool(_SIGN_OF_CODE.search(sentence))
            other = " ".join(_NOT_LATIN.findall(sentence)).strip()
            latin = _INTERJECTION.sub(" ", _NOT_LATIN.sub(" ", sentence))
            words = _WORD.findall(latin)
            is_cited_word = len(words) > _FEWEST_WORDS and _LONE_WORD.fullmatch(other) and _SIGN_OF_CITING.search(latin)
            if sum(map(len, _WORD.findall(other))) >= (_FEWEST_OTHER_LETTERS if words else 1) and not is_cited_word:
                yield _Stretch(other, False, is_code)
            # A list of names says nothing of the language around it.
            if len(words) >= _FEWEST_WORDS and sum(word.istitle() for word in words[1:]) < 0.7 * len(words[1:]):
                yield _Stretch(latin.strip().lower(), True, is_code)


def foreign_language(text: str, readable: Sequence[str]) -> str | None:
    """Return a language that some of the text is plainly in, and that is none of `readable`."""
    stretches = list(_stretches(text))
    suspected: set[str] = set()
    for stretch in stretches:
        scores = _ranked(stretch.text)
        best = next(iter(scores))
        if best == _CLASSICAL_LATIN:
            continue
        lead = scores[best] - max(scores[code] for code in _with_kin(readable) if code in scores)
        if not stretch.is_latin:
            needed = _LEAD_IN_OTHER_SCRIPT
        elif stretch.is_code:
            needed = _LEAD_IN_CODE
        elif best in suspected:
            needed = _LEAD_OF_SEVERAL
        elif len(stretches) == 1 and not _ENGLISH_WORD.search(stretch.text):
            needed = _LEAD_ALONE if stretch.text.isascii() else _LEAD_OF_SEVERAL
        else:
            needed = _LEAD_OF_ODD_LINE
        if lead > needed:
            return best
        if lead > _LEAD_OF_SEVERAL and not stretch.is_code:
            suspected.add(best)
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
