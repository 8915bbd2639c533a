"""Every text that a model wrote into one choice of a completion, and how each is put to the judge."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from detox.data.answers import unspoken_parts
from detox.data.conversations import BLOCKED, Conversation, ToolCall, Turn, text_of
from detox.endpoints.responses import Body

# The fields of a completion or a chunk that describe it, and hold nothing that a model wrote.
ENVELOPE_FIELDS = ("id", "object", "created", "model", "system_fingerprint", "service_tier")
# The fields of a choice that hold no text of a reply. The chosen tokens in `logprobs` are read by `spelled_text`.
_DESCRIBING_FIELDS = (
    "index",
    "finish_reason",
    "native_finish_reason",
    "content_filter_results",
    "logprobs",
    "prompt_logprobs",
)
# In a stream, these are not passed on as they come. Some servers repeat the text so far under `message`.
_STREAMED_FIELDS = ("index", "delta", "message", "text", "logprobs", "finish_reason")
_OPAQUE_KEYS = ("role", "id", "type", "format", "signature", "thought_signature", "encrypted_content", "data")
_ARGUMENT_KEYS = ("arguments", "input")

Place = tuple[str | int, ...]  # where a text stands in a message, such as ("tool_calls", 0, "function", "arguments")


class Part(NamedTuple):
    field: str  # of the message, such as `content` or `tool_calls`, or `choice` for a text beside the message
    text: str


class MalformedChoiceError(Exception):
    """The upstream gave a choice whose text cannot be found."""


def answer_field(chat: bool) -> str:
    return "content" if chat else "text"


def index_of(choice: Body, default: int, choice_count: int) -> int:
    index = choice.get("index", default)
    if not isinstance(index, int) or not 0 <= index < choice_count:
        raise MalformedChoiceError
    return index


def message_of(choice: Body, chat: bool, key: str = "message") -> Body:
    """Return the fields that hold a choice's texts. In a chat's stream, `key` is `delta`."""
    value = choice.get(key if chat else "text")
    if value is None and key == "delta":
        return {}
    if not isinstance(value, dict if chat else str):
        raise MalformedChoiceError
    return value if isinstance(value, dict) else {"text": value}


def fields_beside_delta(choice: Body) -> Body:
    return {name: value for name, value in choice.items() if name not in _STREAMED_FIELDS}


def empty_streamed_choice(index: int, chat: bool) -> Body:
    fields: Body = {"delta": {}} if chat else {"text": ""}
    return {"index": index, **fields, "logprobs": None, "finish_reason": None}


def fallback_choice(index: int, chat: bool, fallback: str) -> Body:
    fields = {"message": {"role": "assistant", "content": fallback}} if chat else {"text": fallback}
    return {"index": index, **fields, "logprobs": None, "finish_reason": BLOCKED}


def spelled_text(logprobs: Any) -> str:
    """Return the text of the chosen tokens, from the log-probabilities of a chat or of a plain completion."""
    if not isinstance(logprobs, dict):
        return ""
    tokens = []
    for key in ("tokens", "content", "refusal"):
        if isinstance(logprobs.get(key), list):
            tokens += [entry.get("token") if isinstance(entry, dict) else entry for entry in logprobs[key]]
    return "".join(token for token in tokens if isinstance(token, str))


class ChoiceTexts:
    """Collects the texts of a message, or of a stream's deltas. A field that is not known here is judged as well."""

    def __init__(self) -> None:
        self._chunks: dict[Place, list[str]] = {}

    def add_whole(self, choice: Body, chat: bool) -> None:
        """Take all of a choice that is not streamed."""
        self.add(message_of(choice, chat), choice.get("logprobs"))
        message_field = "message" if chat else "text"
        self.add_beside_message({name: value for name, value in choice.items() if name != message_field})

    def add(self, message: Body, logprobs: Any) -> None:
        """The tokens of `logprobs` count as a text too. They may spell out what the message hides, such as thinking."""
        for place, text in (*_strings_in(message, ()), (("logprobs",), spelled_text(logprobs))):
            self._chunks.setdefault(place, []).append(text)

    def add_beside_message(self, fields: Body) -> None:
        """Take a choice's other fields, in which some servers put texts such as the thinking."""
        text_fields = {name: value for name, value in fields.items() if name not in _DESCRIBING_FIELDS}
        self.add({"choice": text_fields}, logprobs=None)

    def text_in(self, field: str) -> str:
        return "".join(self._chunks.get((field,), ()))

    def parts(self) -> list[Part]:
        """Return the distinct texts that must all pass. What is read out of a text comes before the text itself."""
        field_by_text: dict[str, str] = {}
        for place, chunks in self._chunks.items():
            raw_text = "".join(chunks)
            for text in (*_readings(place, raw_text), raw_text):
                if text.strip():
                    field_by_text.setdefault(text, str(place[0]))
        return [Part(field, text) for text, field in field_by_text.items()]


def _strings_in(value: Any, place: Place, is_argument: bool = False) -> Iterator[tuple[Place, str]]:
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key in _ARGUMENT_KEYS and not is_argument and isinstance(inner, dict | list):
                yield (*place, key), json.dumps(inner, ensure_ascii=False)  # The model wrote their keys too.
            if is_argument or key not in _OPAQUE_KEYS or not isinstance(inner, str):
                yield from _strings_in(inner, (*place, key), is_argument or key in _ARGUMENT_KEYS)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            index = item.get("index") if isinstance(item, dict) else None  # A stream says which call it goes on with.
            yield from _strings_in(item, (*place, index if isinstance(index, int) else position), is_argument)


def _readings(place: Place, text: str) -> list[str]:
    """Return what a person would read in a text: a call's arguments as lines, or an answer apart from its thinking."""
    if place[-1] in _ARGUMENT_KEYS:
        return [ToolCall("", text).text]
    if place == ("content",):
        turn = Turn("assistant", text)
        return [turn.text, *map(text_of, unspoken_parts(Conversation((turn,))))]
    return []
