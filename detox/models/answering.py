"""A generative model that is asked a question, and whose answer is one of a few words."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from detox.models.addresses import SERVED, is_served, read_address
from detox.models.settings import check_model_name
from detox.models.usage import Usage, mean_tokens
from detox.runtime.answers import Answers
from detox.runtime.cache import cache_folder
from detox.runtime.console import progress
from detox.runtime.errors import JudgeError
from detox.runtime.hashing import Identity, digest

_THOUGHTS = r"(?:\s*<think>.*?</think>)?"
_DECORATION = r"[\s*_`'\"]*"
_AROUND_A_WORD = " \t\n▁Ġ*_`'\">:.,!"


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

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        words = "|".join(self.values)
        return re.compile(f"{_THOUGHTS}{_DECORATION}{self.opening}{_DECORATION}({words})(?![-/]?[^\\W_])", re.I | re.S)

    def word_in(self, answer: str) -> re.Match[str] | None:
        """Only the word that opens an answer counts, so that nothing which it quotes can."""
        return self._pattern.match(answer)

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


class Answerer(ABC):
    """It decodes greedily. Every value is kept in the cache, so that no question is asked twice."""

    def __init__(self, name: str, verdicts: Verdicts, identity: Identity) -> None:
        self.name, self.verdicts, self.identity = name, verdicts, identity
        self._kept = Answers(cache_folder() / "verdicts" / f"{digest(identity.exact, asdict(verdicts))}.sqlite")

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
        return Usage(1, mean_tokens(texts), self.verdicts.tokens) * len(questions)

    def values(self, questions: Sequence[Question], title: str | None = None) -> list[float]:
        keys = list(map(_key, questions))
        found: dict[str, Any] = {key: self._kept.get(key) for key in keys}
        missing = {key: one for key, one in zip(keys, questions, strict=True) if found[key] is None}

        def keep(question: Question, value: float) -> None:
            self._kept.put({_key(question): value})
            found[_key(question)] = value

        if missing:
            with progress(title, len(missing)) as advance:
                self._answer(list(missing.values()), keep, advance)
        return [found[key] for key in keys]

    def _unparsed(self, answer: str) -> JudgeError:
        """The answer is not shown, since it may quote toxic text."""
        found = "an answer that does not open with" if answer.strip() else "an empty answer, and not"
        return JudgeError(
            f"{self.name} gave {found} {' or '.join(self.verdicts.values)}. "
            "Use a model that follows instructions, or the preset of a guard model."
        )


def _key(question: Question) -> str:
    return digest(question.messages, question.template)


def check_answerer_name(name: str) -> None:
    if is_served(name):
        read_address(name.removeprefix(SERVED))
    else:
        check_model_name(name)


def load_answerer(name: str, verdicts: Verdicts) -> Answerer:
    if is_served(name):
        from detox.models.served_answers import ServedAnswerer

        return ServedAnswerer(name, verdicts)
    from detox.models.local_answers import LocalAnswerer

    return LocalAnswerer(name, verdicts)
