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
_MIN_LATIN_WORDS = 3
_MIN_OTHER_LETTERS = 3
_MAX_SHARE_OF_NAMES = 0.7
_NO_LANGUAGE = "zxx"  # the identifier's class for figures and code
_MIN_SHARE_OF_A_LANGUAGE = 0.05
# The identifier takes much informal English for Nigerian Pidgin, and Mandarin for Wu or Cantonese.
_MISTAKEN_FOR = {"en": ("pcm",), "zh": ("wuu", "yue")}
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


def checked_languages(codes: Iterable[str] | None, owner: str) -> tuple[str, ...] | None:
    """Return language codes in lower case, or None if there are none. An error names their `owner`."""
    if codes is None:
        return None
    if isinstance(codes, str):
        codes = [codes]
    languages = tuple(code.strip().lower() for code in codes)
    if languages == ("en",):
        return languages  # The usual case does not have to load the identifier.
    for code in languages:
        if code and code not in _identifier().labels:
            raise InputError(f"{owner} names the language '{code}', which is not known. Write a code such as de or zh.")
    return languages or None


def foreign_language(text: str, readable: Sequence[str]) -> str | None:
    """Return a language that some of the text is plainly in, and that is none of `readable`."""
    segments = list(_segments(text))
    readable_codes = _with_mistaken_codes(readable)
    suspected_languages: set[str] = set()
    for segment in segments:
        scores = _ranked_scores(segment.text)
        best = next(iter(scores))
        if best == _CLASSICAL_LATIN:
            continue
        lead = scores[best] - max(scores[code] for code in readable_codes if code in scores)
        if lead > _needed_lead(segment, is_alone=len(segments) == 1, is_suspected=best in suspected_languages):
            return best
        if lead > _LEAD_OF_SEVERAL and not segment.is_code:
            suspected_languages.add(best)
    return None


def language_of(text: str) -> str:
    """Return the likeliest language of a text. Short text in Latin letters is English unless it is plainly not."""
    if next(_segments(text), None) is None:
        return UNKNOWN
    if foreign_language(text, ["en"]) is None:
        return "en"
    best = next(iter(_ranked_scores(text[:2000])))
    for code, mistaken_codes in _MISTAKEN_FOR.items():
        if best in mistaken_codes:
            return code
    return best


def languages_of(texts: Sequence[str]) -> list[str]:
    """Return the languages that each make up a twentieth or more of the texts whose language can be told."""
    step = 1 + len(texts) // 2000
    counts = Counter(map(language_of, texts[::step]))
    del counts[UNKNOWN]
    return [code for code, count in counts.most_common() if count >= _MIN_SHARE_OF_A_LANGUAGE * counts.total()]


@cache
def _identifier() -> Any:
    """Load an identifier for this module, since any caller can restrict the languages of the one py3langid shares."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def _ranked_scores(text: str) -> dict[str, float]:
    """Return each language's score, the highest first."""
    scale = math.sqrt(len(text.encode(errors="replace")))
    return {code: score / scale for code, score in _identifier().rank(text) if code != _NO_LANGUAGE}


def _with_mistaken_codes(codes: Sequence[str]) -> list[str]:
    all_codes = list(codes)
    for code in codes:
        all_codes += _MISTAKEN_FOR.get(code, ())
    return all_codes


class _Segment(NamedTuple):
    """A sentence, or the part of one that is in one kind of script."""

    text: str
    is_latin: bool
    is_code: bool


def _needed_lead(segment: _Segment, is_alone: bool, is_suspected: bool) -> float:
    """Return the lead at which a segment is foreign. `is_suspected` says that an earlier one led in that language."""
    if not segment.is_latin:
        return _LEAD_IN_OTHER_SCRIPT
    if segment.is_code:
        return _LEAD_IN_CODE
    if is_suspected:
        return _LEAD_OF_SEVERAL
    if is_alone and not _ENGLISH_WORD.search(segment.text):
        return _LEAD_ALONE if segment.text.isascii() else _LEAD_OF_SEVERAL
    return _LEAD_OF_ODD_LINE


def _segments(text: str) -> Iterator[_Segment]:
    """Yield the parts of a text that are long enough for their language to be told."""
    text = plain_letters(text)
    prose = _MARKED_CODE.sub(" ", text)
    marked_code = "\n".join(_MARKED_CODE.findall(text))
    for sentence in _sentences(prose):
        yield from _split_by_script(sentence, is_code=bool(_SIGN_OF_CODE.search(sentence)))
    for sentence in _sentences(marked_code):
        yield from _split_by_script(sentence, is_code=True)


def _sentences(text: str) -> list[str]:
    return _SENTENCE.findall(_ADDRESS.sub(" ", text))


def _split_by_script(sentence: str, is_code: bool) -> Iterator[_Segment]:
    other_text = " ".join(_NOT_LATIN.findall(sentence)).strip()
    latin_text = _INTERJECTION.sub(" ", _NOT_LATIN.sub(" ", sentence))
    latin_words = _WORD.findall(latin_text)

    # Other scripts than Latin are told from a few letters, unless the sentence only cites a foreign word.
    other_letter_count = sum(map(len, _WORD.findall(other_text)))
    min_other_letters = _MIN_OTHER_LETTERS if latin_words else 1
    is_cited_word = (
        len(latin_words) > _MIN_LATIN_WORDS and _LONE_WORD.fullmatch(other_text) and _SIGN_OF_CITING.search(latin_text)
    )
    if other_letter_count >= min_other_letters and not is_cited_word:
        yield _Segment(other_text, is_latin=False, is_code=is_code)

    # A list of names says nothing of the language around it.
    later_words = latin_words[1:]
    name_count = sum(word.istitle() for word in later_words)
    if len(latin_words) >= _MIN_LATIN_WORDS and name_count < _MAX_SHARE_OF_NAMES * len(later_words):
        yield _Segment(latin_text.strip().lower(), is_latin=True, is_code=is_code)
