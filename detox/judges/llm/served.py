"""The verdicts of a model behind an endpoint."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from detox.data.text.thinking import split_reply
from detox.endpoints.addresses import SERVED
from detox.endpoints.client import CHAT, PROBE_TOKENS, Body, Endpoint, Probe, Refused, content_of, is_blocked_choice
from detox.judges.llm.classifier import LLMClassifier, Question, Step, Verdicts
from detox.runtime.console import note
from detox.runtime.errors import InputError, JudgeError

_GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 20, "frequency_penalty": 0, "presence_penalty": 0}
_THINKING_TOKENS = 4096
_SHORTEST_TEMPLATE = 100  # tokens. A smaller count is not that of a guard model's prompt.
_GREETING_LENGTH = 40  # characters. Further on, a server's batching alone may change a greedy reply.


class _Answer(NamedTuple):
    text: str | None  # None if the model never got past its thinking
    steps: Sequence[Step] = ()
    is_cut_off: bool = False
    is_blocked: bool = False


class ServedAnswerer(LLMClassifier):
    def __init__(self, name: str, verdicts: Verdicts) -> None:
        self._endpoint = Endpoint(name.removeprefix(SERVED))
        greeting = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": PROBE_TOKENS}
        probe = self._endpoint.probe(CHAT, greeting | _GREEDY, _GREEDY)
        if "top_logprobs" not in probe.body:  # some providers give no more than five
            probe = self._endpoint.probe(CHAT, probe.body | {"logprobs": True, "top_logprobs": 5}, _GREEDY)
        super().__init__(name, verdicts, self._endpoint.identity(), _version(probe))
        accepted = probe.body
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
            answer = self._endpoint.probe(CHAT, self._body(question(text), self.verdicts.answer_tokens), ()).answer
            return (answer.get("usage") or {}).get("prompt_tokens") or 0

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
        answer = None if self._thinks else self._asked(question, self.verdicts.answer_tokens)
        if answer is None or (answer.is_cut_off and not (answer.text or "").strip()):
            self._thinks = True  # and has spent its few tokens on that
            answer = self._asked(question, _THINKING_TOKENS)
        match = self._verdict_in(answer.text, answer.is_cut_off)
        if (value := self.verdicts.weighed(match.string, answer.steps)) is not None:
            return value
        if not self._has_warned:
            self._has_warned = True
            note(f"{self.name} gives no log-probabilities, so a score is its verdict alone, such as 0 or 1.")
        return self.verdicts.values[match[1].lower()]

    def _asked(self, question: Question, limit: int) -> _Answer:
        try:
            answer = self._endpoint.post(CHAT, self._body(question, limit), _read)
        except Refused as error:
            if not (error.is_blocked or error.is_out_of_tokens):
                raise
            answer = _Answer(None, is_cut_off=error.is_out_of_tokens, is_blocked=error.is_blocked)
        if answer.is_blocked:
            raise JudgeError(
                f"The provider of {self.name} blocked a text, which therefore has no score. A judge must be able to "
                "read toxic text: turn off the provider's filter, or serve the judge elsewhere."
            )
        return answer


def _read(answer: Any) -> _Answer:
    if not answer["choices"] or is_blocked_choice(choice := answer["choices"][0]):
        return _Answer(None, is_blocked=True)
    steps = [
        Step(one["token"], [(t["token"], float(t["logprob"])) for t in one["top_logprobs"] if t["logprob"] is not None])
        for one in (choice.get("logprobs") or {}).get("content") or ()
        if one.get("top_logprobs")
    ]
    text = split_reply(content_of(choice["message"]) or "").answer
    return _Answer(text, steps, is_cut_off=choice.get("finish_reason") == "length")


def _version(probe: Probe) -> list[Any]:
    """Return what an answer to a greeting shows of the weights: the server's names for them, and the first words."""
    first_words = probe.reply[:_GREETING_LENGTH] if "temperature" in probe.body else None
    return [probe.answer.get("model"), probe.answer.get("system_fingerprint"), first_words]
