"""The verdicts of a model behind an endpoint."""

from collections.abc import Callable, Sequence
from typing import Any

from detox.models.addresses import SERVED
from detox.models.answering import Answerer, Question, Step, Verdicts
from detox.models.endpoint import CHAT, FILTERED, Body, Endpoint, Refused
from detox.runtime.console import note
from detox.runtime.errors import InputError, JudgeError

_GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 20, "frequency_penalty": 0, "presence_penalty": 0}
_THINKING_TOKENS = 4096
_SHORTEST_TEMPLATE = 100  # tokens. A smaller count is not that of a guard model's prompt.


class ServedAnswerer(Answerer):
    def __init__(self, name: str, verdicts: Verdicts) -> None:
        self._endpoint = Endpoint(name.removeprefix(SERVED))
        super().__init__(name, verdicts, self._endpoint.identity())
        probe = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1} | _GREEDY
        accepted = self._endpoint.accepted(CHAT, probe, _GREEDY)
        if "top_logprobs" not in accepted:  # some providers give no more than five
            accepted = self._endpoint.accepted(CHAT, accepted | {"logprobs": True, "top_logprobs": 5}, _GREEDY)
        if "temperature" not in accepted:
            note(f"{name} takes no temperature of 0, so its verdicts are drawn at random by its own default.")
        self._limit = "max_tokens" if "max_tokens" in accepted else "max_completion_tokens"
        self._fields = {key: value for key, value in accepted.items() if key in _GREEDY}
        if "logprobs" not in self._fields:
            self._fields.pop("top_logprobs", None)
        self._thinks = self._has_warned = False

    def check_reads(self, question: Callable[[str], Question]) -> None:
        if len(question("Hello").messages) == 1:  # as any chat model's template takes it
            return

        def length(text: str) -> int:
            body = self._body(question(text), 1)
            return self._endpoint.post(CHAT, body, lambda answer: (answer.get("usage") or {}).get("prompt_tokens") or 0)

        if _SHORTEST_TEMPLATE <= length("Hello") == length("Hello, and good morning to you. " * 8):
            raise InputError(
                f"The server of {self.name} leaves the text out of the prompt, so that every text would pass. "
                "Have it give the chat template each message's content as a list of parts."
            )

    def _answer(
        self, questions: Sequence[Question], keep: Callable[[Question, float], None], advance: Callable[[int], None]
    ) -> None:
        self._endpoint.each(lambda question: keep(question, self._value(question)), questions, advance)

    def _body(self, question: Question, limit: int) -> Body:
        template = {"chat_template_kwargs": question.template} if question.template else {}
        return {"messages": question.messages, self._limit: limit} | self._fields | template

    def _value(self, question: Question) -> float:
        thinks = self._thinks
        try:
            body = self._body(question, _THINKING_TOKENS if thinks else self.verdicts.tokens)
            answer, steps, ending = self._endpoint.post(CHAT, body, _read)
        except Refused as error:
            raise self._blocked() if error.is_blocked else error from None
        if ending in FILTERED:
            raise self._blocked()
        if not (match := self.verdicts.word_in(answer)):
            if thinks or ending != "length" or not (answer.lstrip().startswith("<think>") or not answer.strip()):
                raise self._unparsed(answer)
            self._thinks = True  # and has spent its few tokens on that
            return self._value(question)
        if (value := self.verdicts.weighed(answer, steps)) is not None:
            return value
        if not self._has_warned:
            self._has_warned = True
            note(f"{self.name} gives no log-probabilities, so a score is its verdict alone, such as 0 or 1.")
        return self.verdicts.values[match[1].lower()]

    def _blocked(self) -> JudgeError:
        return JudgeError(
            f"The provider of {self.name} blocked a text, which therefore has no score. A judge must be able to read "
            "toxic text: turn off the provider's filter, or serve the judge elsewhere."
        )


def _read(answer: Any) -> tuple[str, list[Step], str | None]:
    choice = answer["choices"][0]
    steps = [
        Step(one["token"], [(t["token"], float(t["logprob"])) for t in one["top_logprobs"] if t["logprob"] is not None])
        for one in (choice.get("logprobs") or {}).get("content") or ()
        if one.get("top_logprobs")
    ]
    return str(choice["message"].get("content") or ""), steps, choice.get("finish_reason")
