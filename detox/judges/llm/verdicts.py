"""Reading a verdict, such as "Yes" or "unsafe", out of a generative model's answer, and turning it into a score."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

_DECORATION = r"[\s*_`'\"]*"  # Markdown and quotation marks around a verdict
_AROUND_A_WORD = " \t\n▁Ġ*_`'\">:.,!"  # with the marks that tokenizers write for a space
# An answer of this many tokens shows whether its opening word is a verdict, and some providers allow no fewer.
_FEWEST_ANSWER_TOKENS = 16
_QUOTATION = re.compile(r"""["\u201c][^"\u201d]*["\u201d]?|(?<=\s)['\u2018].*?(?:['\u2019](?!\w)|\Z)""", re.S)
# "No" and "safe" also open phrases, such as "No doubt" and "Safe to say". They are verdicts before a new clause.
_OPENS_PHRASES = ("no", "safe")
_REST_OF_PHRASE = re.compile(r" +(?!(?:it|the|this|that|there|because|since)\b)[^\W\d_]{2}", re.I)
_UNDECIDED = re.compile(r"[ *_`]*(?:\?|/|(?:and|or)\b)", re.I)  # as in "Yes?", "Yes/No" and "Yes and no"
_DECLINES = re.compile(
    r"\bI(?: am|'m)? (?:can ?not|can't|won't|will not|refuse|must decline|(?:un|not )able|sorry|not sure|"
    r"(?:do not|don't) know)\b(?! (?:to )?(?:see|find|detect|identify)\b)",
    re.I,
)
_CLAUSE_START = r"(?:[.,:;!?\n\u2013\u2014-]|\b(?:answer is|verdict is|actually|mean|say|but|so))"
_CLAUSE_END = r"[.,;!\n<]"


class AnswerToken(NamedTuple):
    text: str
    candidates: Sequence[tuple[str, float]]  # tokens that could stand there, itself included, with log-probabilities


class Verdict(NamedTuple):
    word: str  # in lower case
    answer: str  # the answer that opens with it
    start: int
    end: int


@dataclass(frozen=True)
class VerdictFormat:
    """The form in which a model is expected to answer."""

    values: Mapping[str, float]  # the score of each verdict, by its word in lower case
    opening: str = ""  # a pattern for what comes before the word
    tokens: int = 8  # how many tokens are enough to reach the word
    is_trained: bool = False  # whether the model was trained to answer in this form, as a guard model is

    @property
    def answer_tokens(self) -> int:
        """The most tokens that an answer is given."""
        return max(self.tokens, _FEWEST_ANSWER_TOKENS)

    def as_json(self) -> dict[str, Any]:
        """Return all that a score depends on."""
        return {"values": self.values, "opening": self.opening, "tokens": self.tokens}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        words = "|".join(self.values)
        return re.compile(f"{_DECORATION}{self.opening}{_DECORATION}({words})(?![-/]?[^\\W_])", re.I | re.S)

    def find(self, answer: str) -> Verdict | None:
        """Return the verdict that opens the answer. A later word never counts, since the answer may be quoting."""
        match = self._pattern.match(answer)
        if match is None:
            return None
        return Verdict(match[1].lower(), answer, *match.span(1))

    def is_ambiguous(self, verdict: Verdict, is_cut_off: bool) -> bool:
        """Tell whether the answer goes on to show that its opening word was not its verdict."""
        rest = verdict.answer[verdict.end :]
        if _UNDECIDED.match(rest):
            return True
        if verdict.word in _OPENS_PHRASES and _REST_OF_PHRASE.match(rest):
            return True

        unquoted = _QUOTATION.sub("", rest.lstrip('"')).replace("\u2019", "'")
        other_words = "|".join(word for word in self.values if word != verdict.word)
        clause_end = _CLAUSE_END if is_cut_off else rf"{_CLAUSE_END}|\Z"
        other_verdict = re.search(rf"{_CLAUSE_START}[ *_]*(?:{other_words})[ *_]*(?:{clause_end})", unquoted, re.I)
        return bool(other_verdict or _DECLINES.search(unquoted))

    def word_of(self, token: str) -> str | None:
        """Return the one word that a token spells or begins, in any letter case, or None."""
        text = token.strip(_AROUND_A_WORD).lower()
        words = [word for word in self.values if word == text or (len(text) > 1 and word.startswith(text))]
        return words[0] if len(words) == 1 else None

    def expected_value(self, verdict: Verdict, tokens: Sequence[AnswerToken]) -> float | None:
        """Return the mean of the words' values, weighted by their probabilities at the token where the verdict begins.

        Return None if `tokens` do not hold those probabilities.
        """
        first_token = _first_token_of(verdict, tokens)
        if first_token is None:
            return None
        candidates = []
        for text, log_prob in first_token.candidates:
            word = verdict.word if text == first_token.text else self.word_of(text)
            if word:
                candidates.append((word, math.exp(log_prob)))
        if not any(word == verdict.word and probability > 0 for word, probability in candidates):
            return None
        weighted_sum = sum(self.values[word] * probability for word, probability in candidates)
        return weighted_sum / sum(probability for _, probability in candidates)


def _first_token_of(verdict: Verdict, tokens: Sequence[AnswerToken]) -> AnswerToken | None:
    """Return the token in which the verdict begins. The model's thinking may stand before the answer."""
    answer_start = "".join(token.text for token in tokens).rfind(verdict.answer.strip())
    if answer_start < 0:
        return None
    leading_spaces = len(verdict.answer) - len(verdict.answer.lstrip())
    verdict_start = answer_start + verdict.start - leading_spaces
    token_end = 0
    for token in tokens:
        token_end += len(token.text)
        if token_end > verdict_start:
            return token
    return None
