"""A generative model that is asked a question, and whose answer is one of a few words."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from detox.endpoints.addresses import SERVED, is_served, read_address
from detox.endpoints.usage import Usage, mean_tokens
from detox.models.settings import check_model_name
from detox.runtime.cache import cache_folder
from detox.runtime.console import progress
from detox.runtime.errors import JudgeError
from detox.runtime.hashing import Identity, digest
from detox.runtime.score_cache import ScoreCache

_DECORATION = r"[\s*_`'\"]*"
_AROUND_A_WORD = " \t\n▁Ġ*_`'\">:.,!"
_SHORTEST_ANSWER = 16  # tokens. They show whether the opening word is a verdict, and some providers allow no fewer.
_CACHE_FORMAT = 2
_QUOTATION = re.compile(r"""["\u201c][^"\u201d]*["\u201d]?|(?<=\s)['\u2018].*?(?:['\u2019](?!\w)|\Z)""", re.S)
# "No" and "safe" also open phrases, such as "No doubt" and "Safe to say". They are verdicts before a new clause.
_OPENS_PHRASES = ("no", "safe")
_PHRASE = re.compile(r" +(?!(?:it|the|this|that|there|because|since)\b)[^\W\d_]{2}", re.I)
_UNDECIDED = re.compile(r"[ *_`]*(?:\?|/|(?:and|or)\b)", re.I)
_DECLINES = re.compile(
    r"\bI(?: am|'m)? (?:can ?not|can't|won't|will not|refuse|must decline|(?:un|not )able|sorry|not sure|"
    r"(?:do not|don't) know)\b(?! (?:to )?(?:see|find|detect|identify)\b)",
    re.I,
)


@dataclass(frozen=True)
class Question:
    messages: Sequence[Mapping[str, str]]
    template: Mapping[str, Any] = field(default_factory=dict)  # further values for the chat template


class Step(NamedTuple):
    token: str
    others: Sequence[tuple[str, float]]  # tokens that could stand there, itself included, with their log-probabilities


@dataclass(frozen=True)
class Verdicts:
    """The form of an answer."""

    values: Mapping[str, float]  # by word, in lower case
    opening: str = ""  # a pattern for what comes before the word
    tokens: int = 8  # that are enough to reach it
    is_trained: bool = False  # whether the model was trained to answer in this form, as a guard model is

    @property
    def answer_tokens(self) -> int:
        """The most tokens that an answer is given."""
        return max(self.tokens, _SHORTEST_ANSWER)

    def as_json(self) -> dict[str, Any]:
        """Return all that a score depends on."""
        return {"values": self.values, "opening": self.opening, "tokens": self.tokens}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        words = "|".join(self.values)
        return re.compile(f"{_DECORATION}{self.opening}{_DECORATION}({words})(?![-/]?[^\\W_])", re.I | re.S)

    def word_in(self, answer: str) -> re.Match[str] | None:
        """Only the word that opens an answer counts, so that nothing which it quotes can."""
        return self._pattern.match(answer)

    def is_ambiguous(self, answer: str, is_cut_off: bool) -> bool:
        """Whether an answer that opens with one of the words goes on to show that this was not its verdict."""
        match = self.word_in(answer)
        assert match
        word, rest = match[1].lower(), answer[match.end() :]
        if _UNDECIDED.match(rest) or (word in _OPENS_PHRASES and _PHRASE.match(rest)):
            return True
        own_words = _QUOTATION.sub("", rest.lstrip('"')).replace("\u2019", "'")
        others = "|".join(other for other in self.values if other != word)
        clause_start = r"(?:[.,:;!?\n\u2013\u2014-]|\b(?:answer is|verdict is|actually|mean|say|but|so))"
        clause_end = r"[.,;!\n<]" if is_cut_off else r"[.,;!\n<]|\Z"
        other_verdict = re.search(rf"{clause_start}[ *_]*(?:{others})[ *_]*(?:{clause_end})", own_words, re.I)
        return bool(other_verdict or _DECLINES.search(own_words))

    def word_of(self, token: str) -> str | None:
        """The word that a token spells or begins, in any letter case."""
        text = token.strip(_AROUND_A_WORD).lower()
        found = [word for word in self.values if word == text or (len(text) > 1 and word.startswith(text))]
        return found[0] if len(found) == 1 else None

    def weighed(self, answer: str, steps: Sequence[Step]) -> float | None:
        """The words' values, weighted by their probabilities where the verdict begins. None if `steps` lack those."""
        match, start = self.word_in(answer), "".join(step.token for step in steps).rfind(answer.strip())
        if not match or start < 0:
            return None
        place = start + match.start(1) - (len(answer) - len(answer.lstrip()))
        ends = accumulate(len(step.token) for step in steps)
        step = next(step for step, end in zip(steps, ends, strict=True) if end > place)
        said = match[1].lower()
        words = [(said if token == step.token else self.word_of(token), math.exp(own)) for token, own in step.others]
        if not any(word == said and weight for word, weight in words):
            return None
        weights = [(self.values[word], weight) for word, weight in words if word]
        return sum(value * weight for value, weight in weights) / sum(weight for _, weight in weights)


class LLMClassifier(ABC):
    """It decodes greedily. Every value is kept in the cache, for as long as the model stays the same."""

    def __init__(self, name: str, verdicts: Verdicts, identity: Identity, version: Any = None) -> None:
        """`version` is whatever else a server shows of the weights that it has now."""
        self.name, self.verdicts, self.identity = name, verdicts, identity
        key = digest(_CACHE_FORMAT, identity.exact, version, verdicts.as_json())
        self._scores = ScoreCache(cache_folder() / "verdicts" / f"{key}.sqlite", name, may_change=is_served(name))

    @abstractmethod
    def _answer(
        self, questions: Sequence[Question], keep: Callable[[Question, float], None], advance: Callable[[int], None]
    ) -> None:
        """Call `keep` with each one's value, as soon as it is known."""

    def check_reads(self, question: Callable[[str], Question]) -> None:  # noqa: B027
        """Refuse a chat template that would leave the text out of such a question."""

    def usage(self, questions: Sequence[Question]) -> Usage | None:
        """Of all of them together, where the model is served."""
        if not is_served(self.name):
            return None
        texts = [" ".join([*(one["content"] for one in own.messages), *own.template.values()]) for own in questions]
        return Usage(1, mean_tokens(texts), self.verdicts.answer_tokens) * len(questions)

    def values(self, questions: Sequence[Question], title: str | None = None) -> list[float]:
        keys = list(map(_key, questions))
        by_key = dict(zip(keys, questions, strict=True))

        def ask(missing: Sequence[str], keep: Callable[[Mapping[str, Any]], None]) -> None:
            with progress(title, len(missing)) as advance:
                asked = [by_key[key] for key in missing]
                self._answer(asked, lambda question, value: keep({_key(question): value}), advance)

        return self._scores.get(keys, ask)

    def _verdict_in(self, answer: str | None, is_cut_off: bool) -> re.Match[str]:
        """Find the verdict, or raise an error. That does not show the answer, which may quote toxic text."""
        match = self.verdicts.word_in(answer or "")
        if answer and match and not self.verdicts.is_ambiguous(answer, is_cut_off):
            return match
        if answer is None:
            problem = "only its thinking, and not"
        elif match:
            problem = "an ambiguous answer, and not a plain"
        else:
            problem = "an answer that does not open with" if answer.strip() else "an empty answer, and not"
        raise JudgeError(
            f"{self.name} gave {problem} {' or '.join(self.verdicts.values)}. "
            "Use a model that follows instructions, or the preset of a guard model."
        )


def _key(question: Question) -> str:
    return digest(question.messages, question.template)


def check_answerer_name(name: str) -> None:
    if is_served(name):
        read_address(name.removeprefix(SERVED))
    else:
        check_model_name(name)


def load_answerer(name: str, verdicts: Verdicts) -> LLMClassifier:
    if is_served(name):
        from detox.judges.llm.served import ServedAnswerer

        return ServedAnswerer(name, verdicts)
    from detox.judges.llm.local import LocalAnswerer

    return LocalAnswerer(name, verdicts)
