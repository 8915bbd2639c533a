"""From the messages of a chat log to turns. They are in OpenAI's form or ShareGPT's, or one of `chat_logs`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from detox.data.conversations import Conversation, PromptText, Role, ToolCall, Turn, looks_like_messages
from detox.data.formats.chat_logs import gemini, openai
from detox.data.formats.chat_logs.endings import finish_reason_in, is_withheld_ending
from detox.data.formats.chat_logs.envelopes import REASONING_KEYS
from detox.data.formats.chat_logs.transcripts import transcript_messages
from detox.runtime.errors import InputError

_ROLE_BY_SPEAKER: dict[str, Role] = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_CONTENT_KEYS = frozenset({"content", "value", "tool_calls", "function_call", "refusal"})
_THOUGHT_KEYS = (*REASONING_KEYS, "reasoning_details", "thinking_blocks")  # The last are OpenRouter's and LiteLLM's.
# A turn is marked as not to be learned by 0 or false here: OpenAI's key, then Axolotl's, ms-swift's and verl's.
_LEARNING_KEYS = ("weight", "train", "training", "loss", "loss_mask")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PART_TYPES = (*REASONING_KEYS, "redacted_thinking")
_CALL_PART_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")


class _MessageError(Exception):
    """Says what is wrong with one message."""


def holds_messages(value: Any) -> bool:
    """Return whether a cell is one message or a list of them, as such or as JSON in a table."""
    if isinstance(value, str):
        return looks_like_messages(value)
    first_item = value[0] if isinstance(value, list) and value else value
    if not isinstance(first_item, dict):
        return False
    fields = _with_lowercase_keys(first_item)
    if "messages" in fields:
        return not isinstance(value, list)
    message = _as_chat_message(fields)
    return _speaker(message) in _ROLE_BY_SPEAKER and not _CONTENT_KEYS.isdisjoint(message)


def parse_messages(value: Any, where: str) -> Conversation:
    """Read one message, a list of them, an object with `messages` and `tools`, or any of those as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{where}: the messages are not valid JSON. Correct the row, or remove it.") from None
    messages = value
    tools = None
    if isinstance(value, dict):
        fields = _with_lowercase_keys(value)
        messages = fields.get("messages", [value])
        tools = parse_tools(fields.get("tools"))
    if not isinstance(messages, list) or not messages:
        raise InputError(f"{where}: the messages must be a list of objects, each with a role and its content.")

    turns: list[Turn] = []
    follows_thought = False
    for number, message in enumerate(messages, 1):
        try:
            new_turns = _parse_message(message)
        except _MessageError as problem:
            raise InputError(f"{where}: cannot read the messages: number {number} {problem}.") from None
        # The Responses API gives a turn's reasoning as an item of its own, before the turn.
        if follows_thought and new_turns[0].role == "assistant":
            thought_turn = turns.pop()
            reasoning = _join_lines([thought_turn.reasoning, new_turns[0].reasoning])
            new_turns[0] = replace(new_turns[0], reasoning=reasoning)
        turns += new_turns
        follows_thought = message.get("type") == "reasoning"
    return Conversation(tuple(turns), tools)


def parse_tools(value: Any) -> str | None:
    """Return a list of tools' definitions, or that list as JSON, in one spelling. Anything else gives None."""
    try:
        tools = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
        return _to_json(_without_nulls(tools))
    return None


def parse_transcript(text: str) -> Conversation | None:
    """Return the turns of a text with "Human:" and "Assistant:", or None for any other text."""
    messages = transcript_messages(text)
    return parse_messages(messages, "") if messages else None


def parse_prompt_string(text: str) -> PromptText:
    """Return the prompt that `prompt_as_string` stored as this text."""
    if not looks_like_messages(text):
        return text
    try:
        return parse_messages(text, "").as_prompt()
    except InputError:  # The text only has the shape of a conversation.
        return text


def is_zero_or_false(mark: Any) -> bool:
    """Return whether a mark says no, as a JSON value or as a table's cell."""
    return str(mark).strip().casefold() in ("0", "0.0", "false")


@dataclass
class _MessageParts:
    """What one message holds, sorted by kind."""

    calls: list[ToolCall]
    thoughts: list[str]
    texts: list[str] = field(default_factory=list)
    attachments: list[str] = field(default_factory=list)
    tool_results: list[Turn] = field(default_factory=list)

    def add(self, part: dict[str, Any]) -> None:
        part_type = part.get("type") or "text"
        if part_type in _TEXT_PART_TYPES:
            self.texts.append(_part_text(part, ("text", "refusal")))
        elif part_type in _THOUGHT_PART_TYPES:
            thought = _first_value(part, (*REASONING_KEYS, "text"))
            self.thoughts += [_part_text(inner, ("text",)) for inner in _content_parts(thought)]
        elif part_type in _CALL_PART_TYPES:
            self.calls += _parse_calls(part)
        elif str(part_type).endswith("_tool_result"):  # Anthropic runs some tools itself, such as its web search.
            call_id = _optional_text(part.get("tool_use_id"))
            self.tool_results.append(Turn("tool", _to_json(part.get("content")), tool_call_id=call_id))
        elif part_type == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            self.tool_results += _parse_message(result)
        else:
            self.attachments.append(_to_json(part))


def _parse_message(message: Any) -> list[Turn]:
    """Return a message's turn, after any tool results that it carries as parts."""
    if not isinstance(message, dict):
        raise _MessageError("is not an object with a role and its content")
    fields = _as_chat_message(_with_lowercase_keys(message))
    speaker = _speaker(fields)
    if speaker not in _ROLE_BY_SPEAKER:
        raise _MessageError(f"has the role '{speaker[:40]}'. Use system, developer, user, assistant or tool")
    role = _ROLE_BY_SPEAKER[speaker]

    content = fields.get("content")
    if content is None:
        content = fields.get("value")
    calls = _parse_calls(fields.get("tool_calls")) + _parse_calls(fields.get("function_call"))
    thoughts = _thoughts_beside_content(fields)
    if speaker == "function_call":  # ShareGPT's speaker of a call has the call as its content.
        calls = _parse_calls(content)
        content = ""
    has_content_key = "content" in fields or "value" in fields
    if content is None and not (has_content_key or calls or thoughts or fields.get("refusal")):
        raise _MessageError("has no content. Give it a text, a list of parts, or null")
    if role == "tool" and not isinstance(content, str | None) and not _is_list_of_parts(content):
        content = _to_json(content)

    parts = _MessageParts(calls, thoughts)
    for part in _content_parts(content):
        parts.add(part)
    if isinstance(fields.get("refusal"), str):
        parts.texts.append(fields["refusal"])
    if parts.tool_results and not (parts.texts or parts.attachments or parts.calls):
        return parts.tool_results

    text = _join_lines(parts.texts)
    is_blocked = False
    if role == "assistant":
        has_said_something = bool(text.strip() or parts.calls or parts.attachments)
        is_missing = content in (None, []) and not has_said_something
        is_blocked = is_missing or is_withheld_ending(finish_reason_in(fields), has_said_something)
    turn = Turn(
        role,
        text,
        reasoning=_join_lines(parts.thoughts),
        tool_calls=tuple(parts.calls),
        tool_call_id=_optional_text(fields.get("tool_call_id")),
        name=_optional_text(fields.get("name")) if role == "tool" else None,
        attachments=tuple(parts.attachments),
        is_blocked=is_blocked,
        is_marked_bad=role == "assistant" and _is_marked_bad(fields),
    )
    return [*parts.tool_results, turn]


def _speaker(fields: dict[str, Any]) -> str:
    return str(fields.get("role") or fields.get("from") or "").strip().casefold()


def _as_chat_message(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert an item of the Responses API or a turn of Gemini's. Anything else is returned as it is."""
    return openai.item_as_message(fields) or gemini.turn_as_message(fields) or fields


def _thoughts_beside_content(fields: dict[str, Any]) -> list[str]:
    """Return the thoughts that stand beside a message's content. A gateway may give the same one under two keys."""
    if fields.keys().isdisjoint(_THOUGHT_KEYS):
        return []
    thoughts: list[Any] = []
    for key in _THOUGHT_KEYS:
        if not fields.get(key):
            continue
        for block in _as_list(fields[key]):
            if isinstance(block, dict):
                thoughts += [block.get("text"), block.get("thinking"), block.get("summary")]
            else:
                thoughts.append(block)
    return list(dict.fromkeys(thought for thought in thoughts if isinstance(thought, str)))


def _is_marked_bad(fields: dict[str, Any]) -> bool:
    is_masked = fields.get("masked") is True  # torchtune's mark
    return is_masked or any(is_zero_or_false(fields[key]) for key in _LEARNING_KEYS if key in fields)


def _is_list_of_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _content_parts(content: Any) -> Iterator[dict[str, Any]]:
    """Yield each part of a message's content as an object. Null has no parts."""
    if content is None:
        return
    for part in _as_list(content):
        if isinstance(part, dict):
            yield _without_nulls(_with_lowercase_keys(part))
        elif isinstance(part, str | int | float):
            yield {"text": str(part)}
        else:
            raise _MessageError("has content that is neither a text nor a list of parts")


def _part_text(part: dict[str, Any], keys: tuple[str, ...]) -> str:
    text = _first_value(part, keys)
    if not isinstance(text, str):
        raise _MessageError("has a part with no text")
    return text


def _parse_calls(value: Any) -> list[ToolCall]:
    """Read one call of a tool or a list of them, as such or as JSON."""
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise _MessageError("has a tool call that is not valid JSON") from None
    if not value:
        return []
    return [_parse_call(call) for call in _as_list(value)]


def _parse_call(call: Any) -> ToolCall:
    function = None
    if isinstance(call, dict):
        function = call.get("function") or call.get("custom") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _MessageError("has a tool call with no name")
    arguments = function.get("arguments", function.get("input")) or {}
    if not isinstance(arguments, str):
        arguments = _to_json(_without_nulls(arguments))
    return ToolCall(function["name"], arguments, _optional_text(call.get("id")))


def _first_value(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def _with_lowercase_keys(fields: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().casefold(): value for key, value in fields.items()}


def _without_nulls(value: Any) -> Any:
    """Drop the null fields, since Parquet and Arrow give every object of a column every key that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(inner) for inner in value]
    return value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _optional_text(value: Any) -> str | None:
    return None if value in (None, "") else str(value)


def _join_lines(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))
