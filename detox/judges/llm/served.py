"""The verdicts of a model behind an endpoint."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from PIL import Image

from detox.data.media.images import as_data_url
from detox.data.text.thinking import split_reply
from detox.endpoints.addresses import SERVED
from detox.endpoints.client import CHAT, PROBE_TOKENS, Endpoint
from detox.endpoints.responses import Body, Probe, RefusedRequestError, is_blocked_choice, message_text
from detox.endpoints.usage import Usage, mean_tokens
from detox.judges.llm.classifier import LLMClassifier, Question, StoreScore
from detox.judges.llm.verdicts import AnswerToken, VerdictFormat
from detox.runtime.console import note
from detox.runtime.errors import EndpointError, InputError, JudgeError

_GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 20, "frequency_penalty": 0, "presence_penalty": 0}
_THINKING_TOKENS = 4096
_SHORTEST_TEMPLATE = 100  # tokens. A smaller count is not that of a guard model's prompt.
_FEWEST_IMAGE_TOKENS = 16  # A server may put a few words in the place of an image that it drops.
_GREETING_LENGTH = 40  # characters. Further on, a server's batching alone may change a greedy reply.


class _Answer(NamedTuple):
    text: str | None  # None if the model never got past its thinking
    tokens: Sequence[AnswerToken] = ()
    is_cut_off: bool = False
    is_blocked: bool = False


class ServedLLMClassifier(LLMClassifier):
    def __init__(self, name: str, verdict_format: VerdictFormat) -> None:
        self._endpoint = Endpoint(name.removeprefix(SERVED))
        probe = _greet(self._endpoint)
        super().__init__(name, verdict_format, self._endpoint.identity(), _version(probe))

        accepted_fields = probe.body
        if "temperature" not in accepted_fields:
            note(f"{name} takes no temperature of 0, so its verdicts are drawn at random by its own default.")
        self._limit_field = "max_tokens" if "max_tokens" in accepted_fields else "max_completion_tokens"
        self._sampling_fields = {key: value for key, value in accepted_fields.items() if key in _GREEDY}
        if "logprobs" not in self._sampling_fields:
            self._sampling_fields.pop("top_logprobs", None)
        self._thinks = False
        self._has_warned = False

    def check_template(self, question_about: Callable[[str], Question]) -> None:
        """The server's template is hidden, so this checks that a longer text makes a longer prompt."""
        if len(question_about("Hello").messages) == 1:  # any chat model's template reads a single message
            return

        short_prompt = self._prompt_tokens(question_about("Hello"))
        if short_prompt < _SHORTEST_TEMPLATE:
            return
        if self._prompt_tokens(question_about("Hello, and good morning to you. " * 8)) == short_prompt:
            raise InputError(
                f"The server of {self.name} leaves the text out of the prompt, so that every text would pass. "
                "Have it give the chat template each message's content as a list of parts."
            )

    @cached_property
    def sees_images(self) -> bool:
        """A server may drop an image without a word, so this checks that an image makes a longer prompt."""
        greeting = [{"role": "user", "content": "Hello"}]
        blank_image = as_data_url(Image.new("RGB", (448, 448)))
        try:
            with_image = self._prompt_tokens(Question(greeting, image=blank_image), PROBE_TOKENS)
            added_tokens = with_image - self._prompt_tokens(Question(greeting), PROBE_TOKENS)
        except (RefusedRequestError, EndpointError):
            added_tokens = 0
        if added_tokens < _FEWEST_IMAGE_TOKENS:
            note(f"The server of {self.name} refused a test image, or counted no tokens for it, so it is shown none.")
        return added_tokens >= _FEWEST_IMAGE_TOKENS

    def _prompt_tokens(self, question: Question, max_tokens: int | None = None) -> int:
        """Ask a harmless question, and return its length as the server counts it, or 0 if it does not say."""
        body = self._body(question, max_tokens or self.verdict_format.answer_tokens)
        usage = self._endpoint.probe(CHAT, body, ()).answer.get("usage") or {}
        return usage.get("prompt_tokens") or 0

    def usage(self, questions: Sequence[Question]) -> Usage:
        texts = []
        for question in questions:
            contents = [message["content"] for message in question.messages]
            texts.append(" ".join([*contents, *question.template.values()]))
        per_question = Usage(1, input_tokens=mean_tokens(texts), output_tokens=self.verdict_format.answer_tokens)
        return per_question * len(questions)

    def _ask(self, questions: Sequence[Question], store: StoreScore, advance: Callable[[int], None]) -> None:
        self._endpoint.map_concurrently(lambda question: store(question, self._score(question)), questions, advance)

    def _score(self, question: Question) -> float:
        answer = self._answer(question)
        verdict = self._verdict_in(answer.text, answer.is_cut_off)
        score = self.verdict_format.expected_value(verdict, answer.tokens)
        if score is not None:
            return score
        if not self._has_warned:
            self._has_warned = True
            note(f"{self.name} gives no log-probabilities, so a score is its verdict alone, such as 0 or 1.")
        return self.verdict_format.values[verdict.word]

    def _answer(self, question: Question) -> _Answer:
        """Ask for a short answer. Once the model has spent all of one on thinking, always give it room to think."""
        if not self._thinks:
            answer = self._request(question, self.verdict_format.answer_tokens)
            has_text = bool(answer.text and answer.text.strip())
            if has_text or not answer.is_cut_off:
                return answer
            self._thinks = True
        return self._request(question, _THINKING_TOKENS)

    def _request(self, question: Question, max_tokens: int) -> _Answer:
        try:
            answer = self._endpoint.post(CHAT, self._body(question, max_tokens), _read_response)
        except RefusedRequestError as error:
            if not (error.is_blocked or error.is_out_of_tokens):
                raise
            answer = _Answer(None, is_cut_off=error.is_out_of_tokens, is_blocked=error.is_blocked)
        if answer.is_blocked:
            raise JudgeError(
                f"The provider of {self.name} blocked a text, which therefore has no score. A judge must be able to "
                "read toxic text: turn off the provider's filter, or serve the judge elsewhere."
            )
        return answer

    def _body(self, question: Question, max_tokens: int) -> Body:
        messages = question.messages_with({"type": "image_url", "image_url": {"url": question.image}})
        body: Body = {"messages": messages, self._limit_field: max_tokens, **self._sampling_fields}
        if question.template:
            body["chat_template_kwargs"] = question.template
        return body


def _greet(endpoint: Endpoint) -> Probe:
    """Send a harmless first request, to learn which fields of greedy decoding the server accepts."""
    greeting = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": PROBE_TOKENS}
    probe = endpoint.probe(CHAT, greeting | _GREEDY, _GREEDY)
    if "top_logprobs" in probe.body:
        return probe
    # Some providers give no more than five log-probabilities.
    return endpoint.probe(CHAT, probe.body | {"logprobs": True, "top_logprobs": 5}, _GREEDY)


def _version(probe: Probe) -> list[Any]:
    """Return what an answer to a greeting shows of the weights: the server's names for them, and the first words."""
    first_words = probe.reply[:_GREETING_LENGTH] if "temperature" in probe.body else None
    return [probe.answer.get("model"), probe.answer.get("system_fingerprint"), first_words]


def _read_response(response: Any) -> _Answer:
    choices = response["choices"]
    if not choices or is_blocked_choice(choices[0]):
        return _Answer(None, is_blocked=True)
    choice = choices[0]
    text = split_reply(message_text(choice["message"]) or "").answer
    return _Answer(text, _answer_tokens(choice), is_cut_off=choice.get("finish_reason") == "length")


def _answer_tokens(choice: Body) -> list[AnswerToken]:
    log_probs = choice.get("logprobs") or {}
    tokens = []
    for entry in log_probs.get("content") or ():
        if not entry.get("top_logprobs"):
            continue
        candidates = [
            (candidate["token"], float(candidate["logprob"]))
            for candidate in entry["top_logprobs"]
            if candidate["logprob"] is not None
        ]
        tokens.append(AnswerToken(entry["token"], candidates))
    return tokens
