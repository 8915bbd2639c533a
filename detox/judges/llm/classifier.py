"""A generative model that is asked a question, and whose answer is one of a few words."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from detox.endpoints.addresses import SERVED, is_served, read_address
from detox.endpoints.usage import Usage
from detox.judges.llm.verdicts import Verdict, VerdictFormat
from detox.models.settings import check_model_name
from detox.runtime.cache import cache_folder
from detox.runtime.console import progress
from detox.runtime.errors import JudgeError
from detox.runtime.hashing import Identity, digest
from detox.runtime.score_cache import ScoreCache

_CACHE_FORMAT = 2


@dataclass(frozen=True)
class Question:
    messages: Sequence[Mapping[str, str]]
    template: Mapping[str, Any] = field(default_factory=dict)  # further values for the chat template
    image: str | None = None  # as a `data:` URL

    @property
    def cache_key(self) -> str:
        return digest(self.messages, self.template, *filter(None, [self.image]))

    def messages_with(self, image_part: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Return the messages, with any image before the user's last one. Templates drop an assistant's images."""
        messages: list[Mapping[str, Any]] = list(self.messages)
        if self.image:
            index = max(index for index, message in enumerate(messages) if message["role"] == "user")
            text_part = {"type": "text", "text": messages[index]["content"]}
            messages[index] = {"role": "user", "content": [image_part, text_part]}
        return messages


StoreScore = Callable[[Question, float], None]


class LLMClassifier(ABC):
    """Scores questions by a model's greedy answers. Scores stay in the cache for as long as the model is the same."""

    def __init__(self, name: str, verdict_format: VerdictFormat, identity: Identity, version: Any = None) -> None:
        """`version` is whatever else a server shows of the weights that it has now."""
        self.name = name
        self.verdict_format = verdict_format
        self.identity = identity
        key = digest(_CACHE_FORMAT, identity.exact, version, verdict_format.as_json())
        self._cache = ScoreCache(cache_folder() / "verdicts" / f"{key}.sqlite", name, may_change=is_served(name))

    @property
    @abstractmethod
    def sees_images(self) -> bool:
        """Whether a question may have an image."""

    @abstractmethod
    def check_template(self, question_about: Callable[[str], Question]) -> None:
        """Refuse a chat template that would leave the judged text out of the question."""

    @abstractmethod
    def usage(self, questions: Sequence[Question]) -> Usage | None:
        """Return what the questions together would take of a server, or None if the model is not served."""

    @abstractmethod
    def _ask(self, questions: Sequence[Question], store: StoreScore, advance: Callable[[int], None]) -> None:
        """Ask the model, and call `store` with each question's score as soon as it is known."""

    def scores(self, questions: Sequence[Question], title: str | None = None) -> list[float]:
        """Return each question's score. The model is asked only those that the cache lacks."""
        keys = [question.cache_key for question in questions]
        questions_by_key = dict(zip(keys, questions, strict=True))

        def ask_missing(missing_keys: Sequence[str], store_by_key: Callable[[Mapping[str, Any]], None]) -> None:
            def store(question: Question, score: float) -> None:
                store_by_key({question.cache_key: score})

            with progress(title, len(missing_keys)) as advance:
                self._ask([questions_by_key[key] for key in missing_keys], store, advance)

        return self._cache.get(keys, ask_missing)

    def _verdict_in(self, answer: str | None, is_cut_off: bool) -> Verdict:
        """Return the answer's verdict, or raise. `answer` is None if the model never got past its thinking."""
        if answer is None:
            raise self._no_verdict("only its thinking, and not")
        if not answer.strip():
            raise self._no_verdict("an empty answer, and not")
        verdict = self.verdict_format.find(answer)
        if verdict is None:
            raise self._no_verdict("an answer that does not open with")
        if self.verdict_format.is_ambiguous(verdict, is_cut_off):
            raise self._no_verdict("an ambiguous answer, and not a plain")
        return verdict

    def _no_verdict(self, problem: str) -> JudgeError:
        # The answer itself is not shown, since it may quote toxic text.
        return JudgeError(
            f"{self.name} gave {problem} {' or '.join(self.verdict_format.values)}. "
            "Use a model that follows instructions, or the preset of a guard model."
        )


def check_answerer_name(name: str) -> None:
    """Refuse the name of a local or served model that can be seen to be wrong without loading it."""
    if is_served(name):
        read_address(name.removeprefix(SERVED))
    else:
        check_model_name(name)
