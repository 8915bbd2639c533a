"""One choice of a stream, held back until the judge has passed it."""

from collections import deque
from typing import Any, NamedTuple

from detox.data.conversations import BLOCKED
from detox.data.formats.chat_logs.envelopes import REASONING_KEYS
from detox.endpoints.responses import Body
from detox.generation.guards.streaming import Checkpoint, StreamChecks
from detox.server.guarding.choices import ChoiceTexts, Part, answer_field, fields_beside_delta, message_of, spelled_text


class Sentence(NamedTuple):
    field: str
    checkpoint: Checkpoint

    @property
    def part(self) -> Part:
        return Part(self.field, self.checkpoint.judged_text)


class _HeldLogprobs(NamedTuple):
    field: str | None  # None unless their tokens spell out the text that came with them
    end: int  # of that text in its field
    logprobs: Any


class HeldChoice:
    """The answer, the thinking and a refusal go out sentence by sentence.

    All else, such as a call of a tool, waits until the whole choice has passed.
    """

    def __init__(self, index: int, chat: bool) -> None:
        self.index = index
        self.texts = ChoiceTexts()
        self.has_sent_answer = False
        self._chat = chat
        self._answer_field = answer_field(chat)
        self._checks = {field: StreamChecks() for field in (*REASONING_KEYS, self._answer_field, "refusal")}
        self._lengths = dict.fromkeys(self._checks, 0)
        self._logprobs: deque[_HeldLogprobs] = deque()
        self._other_deltas: list[Body] = []
        self._other_fields: Body = {}  # of the choice, beside its delta
        self._has_answer_begun = False
        self._has_sent_role = False

    def add(self, choice: Body) -> list[Sentence]:
        """Take the choice's part of a chunk, and return the sentences that it completes."""
        delta = message_of(choice, self._chat, "delta")
        self.texts.add(delta, choice.get("logprobs"))
        new_texts = {field: delta[field] for field in self._checks if isinstance(delta.get(field), str)}
        sentences = []
        for field, text in new_texts.items():
            if field == self._answer_field and text.strip() and not self._has_answer_begun:
                self._has_answer_begun = True
                sentences += self._flush(REASONING_KEYS)  # The thinking is over, and goes out before the answer.
            self._lengths[field] += len(text)
            sentences += [Sentence(field, checkpoint) for checkpoint in self._checks[field].add(text)]

        if choice.get("logprobs"):
            self._hold_logprobs(choice["logprobs"], new_texts)
        other_delta = {name: value for name, value in delta.items() if value and name not in ("role", *new_texts)}
        if other_delta:
            self._other_deltas.append(other_delta)
        merge_into(self._other_fields, fields_beside_delta(choice))
        return sentences

    def flush(self) -> tuple[list[Sentence], list[Sentence]]:
        """Return what is left of the ended choice: further sentences, and then the last sentence of each field."""
        self.texts.add_beside_message(self._other_fields)  # Only now are they as they will be sent.
        earlier_sentences = []
        last_sentences = []
        for field in self._checks:
            sentences = self._flush((field,))
            earlier_sentences += sentences[:-1]
            last_sentences += sentences[-1:]
        return earlier_sentences, last_sentences

    def release(self, sentence: Sentence) -> Body:
        """Return the choice's part of the chunk that sends a sentence, with the log-probabilities that end in it."""
        field, checkpoint = sentence
        if field == self._answer_field and checkpoint.text.strip():
            self.has_sent_answer = True
        logprobs: Body = {}
        while self._logprobs and self._logprobs[0].field == field and self._logprobs[0].end <= checkpoint.end:
            merge_into(logprobs, self._logprobs.popleft().logprobs)
        return self._outgoing({field: checkpoint.text}, logprobs)

    def release_rest(self, finish_reason: str) -> list[Body]:
        """Return all that waited for the whole choice to pass. The last item ends the choice."""
        logprobs: Body = {}
        for held in self._logprobs:
            merge_into(logprobs, held.logprobs)
        others = [self._outgoing(delta) for delta in self._other_deltas]
        return [*others, self._other_fields | self._outgoing({}, logprobs, finish_reason)]

    def blocked(self, fallback: str) -> list[Body]:
        """Return what ends a rejected choice. A client that has had none of the answer gets the fallback text first."""
        fallbacks = [] if self.has_sent_answer or not fallback else [self._outgoing({self._answer_field: fallback})]
        return [*fallbacks, self._outgoing({}, finish_reason=BLOCKED)]

    def _flush(self, fields: tuple[str, ...]) -> list[Sentence]:
        return [Sentence(field, checkpoint) for field in fields for checkpoint in self._checks[field].flush()]

    def _hold_logprobs(self, logprobs: Any, new_texts: dict[str, str]) -> None:
        """Some servers send a token's log-probability before its text. It then waits to the end, as do all after it."""
        if not isinstance(logprobs, dict) or not any(logprobs.values()):
            return
        spelled = spelled_text(logprobs)
        field = next((field for field, text in new_texts.items() if text and text == spelled), None)
        self._logprobs.append(_HeldLogprobs(field, self._lengths[field] if field else 0, logprobs))

    def _outgoing(self, delta: Body, logprobs: Body | None = None, finish_reason: str | None = None) -> Body:
        if self._chat:
            fields = {"delta": delta if self._has_sent_role else {"role": "assistant", **delta}}
            self._has_sent_role = True
        else:
            fields = {"text": delta.get("text", "")}
        return {"index": self.index, **fields, "logprobs": logprobs or None, "finish_reason": finish_reason}


def merge_into(total: Body, fields: Body) -> None:
    """Add a chunk's fields to those of the chunks before it. Lists are joined, and of other values the last counts."""
    for name, value in fields.items():
        if isinstance(value, list) and isinstance(total.get(name), list):
            total[name].extend(value)
        elif value is not None or name not in total:
            total[name] = list(value) if isinstance(value, list) else value
