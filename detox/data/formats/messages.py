"""From the messages of a chat log to turns. They are in OpenAI's form or ShareGPT's, or one of `chat_logs`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from detox.data.conversations import Conversation, PromptText, Role, ToolCall, Turn, looks_like_messages
from detox.data.formats.chat_logs import gemini, openai
from detox.data.formats.chat_logs.endings import ended_unseen, ending_in
from detox.data.formats.chat_logs.envelopes import REASONING_KEYS
from detox.data.formats.chat_logs.transcripts import transcript_messages
from detox.runtime.errors import InputError

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_KEYS = (*REASONING_KEYS, "reasoning_details", "thinking_blocks")  # the last are OpenRouter's and LiteLLM's
_SAID = frozenset({"content", "value", "tool_calls", "function_call", "refusal"})
# A turn is marked as not to be learned by 0 or false here: OpenAI's key, then Axolotl's, ms-swift's and verl's.
_LEARNING_KEYS = ("weight", "train", "training", "loss", "loss_mask")


class _UnreadableError(Exception):
    """What is wrong with one message."""


def holds_messages(value: Any) -> bool:
    """Whether a cell that could be a text is one message or a list of them, as such or as JSON in a table."""
    if isinstance(value, str):
        return looks_like_messages(value)
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    fields = _folded(first)
    if "messages" in fields:
        return not isinstance(value, list)
    message = _as_message(fields)
    return _speaker(message) in _ROLES and not _SAID.isdisjoint(message)


def _speaker(fields: dict[str, Any]) -> str:
    return str(fields.get("role") or fields.get("from") or "").strip().casefold()


def _as_message(fields: dict[str, Any]) -> dict[str, Any]:
    return openai.item_as_message(fields) or gemini.turn_as_message(fields) or fields


def parse_messages(value: Any, where: str) -> Conversation:
    """One message, a list of them, an object with `messages` and `tools`, or any of those as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{where}: the messages are not valid JSON. Correct the row, or remove it.") from None
    tools = None
    if isinstance(value, dict):
        fields = _folded(value)
        tools, value = parse_tools(fields.get("tools")), fields.get("messages", [value])
    if not isinstance(value, list) or not value:
        raise InputError(f"{where}: the messages must be a list of objects, each with a role and its content.")
    turns: list[Turn] = []
    follows_thought = False  # the Responses API gives a turn's reasoning as an item of its own, before the turn
    for number, message in enumerate(value, 1):
        try:
            added = list(_turns(message))
        except _UnreadableError as problem:
            raise InputError(f"{where}: cannot read the messages: number {number} {problem}.") from None
        if follows_thought and added[0].role == "assistant":
            added[0] = replace(added[0], reasoning="\n".join(filter(None, [turns.pop().reasoning, added[0].reasoning])))
        turns += added
        follows_thought = message.get("type") == "reasoning"
    return Conversation(tuple(turns), tools)


def parse_tools(value: Any) -> str | None:
    """A list of tools' definitions, or that list as JSON, in one spelling. Anything else defines no tool."""
    try:
        tools = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    defines = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    return _as_json(_without_nulls(tools)) if defines else None


def parse_transcript(text: str) -> Conversation | None:
    """Return the turns of a text with "Human:" and "Assistant:", or None for any other text."""
    messages = transcript_messages(text)
    return parse_messages(messages, "") if messages else None


def parse_written(text: str) -> PromptText:
    """The prompt that `written` stored as this text."""
    try:
        return parse_messages(text, "").as_prompt() if looks_like_messages(text) else text
    except InputError:  # a text that only has the shape of a conversation
        return text


def _folded(fields: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().casefold(): value for key, value in fields.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet and Arrow give every object of a column every key that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _turns(message: Any) -> Iterator[Turn]:
    """One turn, after any tool results that the message carries as parts."""
    if not isinstance(message, dict):
        raise _UnreadableError("is not an object with a role and its content")
    fields = _as_message(_folded(message))
    speaker = _speaker(fields)
    if speaker not in _ROLES:
        raise _UnreadableError(f"has the role '{speaker[:40]}'. Use system, developer, user, assistant or tool")
    role, content = _ROLES[speaker], fields.get("value") if fields.get("content") is None else fields["content"]
    calls = _calls(fields.get("tool_calls")) + _calls(fields.get("function_call"))
    reasoning = _reasoning_in(fields)
    if speaker == "function_call":
        calls, content = _calls(content), ""
    if content is None and not (calls or reasoning or fields.get("refusal") or {"content", "value"} & fields.keys()):
        raise _UnreadableError("has no content. Give it a text, a list of parts, or null")
    if role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = _as_json(content)

    texts, attachments, results = [], [], list[Turn]()
    for part in _parts(content):
        kind = part.get("type") or "text"
        if kind in _TEXT_PARTS:
            texts.append(_text_of(part, ("text", "refusal")))
        elif kind in (*REASONING_KEYS, "redacted_thinking"):
            thought = next((part[key] for key in (*REASONING_KEYS, "text") if key in part), "")
            reasoning += [_text_of(inner, ("text",)) for inner in _parts(thought)]
        elif kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
            calls += _calls(part)
        elif str(kind).endswith("_tool_result"):  # of a tool that Anthropic runs itself, such as its web search
            results.append(Turn("tool", _as_json(part.get("content")), tool_call_id=_optional(part.get("tool_use_id"))))
        elif kind == "tool_result":
            results += _turns({"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")})
        else:
            attachments.append(_as_json(part))
    if isinstance(fields.get("refusal"), str):
        texts.append(fields["refusal"])
    said = "\n".join(filter(None, texts))
    turn = Turn(
        role,
        said,
        "\n".join(filter(None, reasoning)),
        tuple(calls),
        _optional(fields.get("tool_call_id")),
        _optional(fields.get("name")) if role == "tool" else None,
        tuple(attachments),
    )
    if role == "assistant":
        has_said_something = bool(said.strip() or calls or attachments)
        is_missing = content in (None, []) and not has_said_something
        is_blocked = is_missing or ended_unseen(ending_in(fields), has_said_something)
        is_marked_bad = _is_marked_bad(fields)
        if is_blocked or is_marked_bad:
            turn = replace(turn, is_blocked=is_blocked, is_marked_bad=is_marked_bad)
    yield from results
    if texts or attachments or calls or not results:
        yield turn


def _reasoning_in(fields: dict[str, Any]) -> list[str]:
    """Return the thoughts that stand beside a message's content. A gateway may give the same one under two keys."""
    if fields.keys().isdisjoint(_THOUGHT_KEYS):
        return []
    thoughts: list[Any] = []
    for value in filter(None, map(fields.get, _THOUGHT_KEYS)):
        for block in value if isinstance(value, list) else [value]:
            thoughts += map(block.get, ("text", "thinking", "summary")) if isinstance(block, dict) else [block]
    return list(dict.fromkeys(thought for thought in thoughts if isinstance(thought, str)))


def _is_marked_bad(fields: dict[str, Any]) -> bool:
    is_masked = fields.get("masked") is True  # torchtune's
    return is_masked or any(is_zero_or_false(fields[key]) for key in _LEARNING_KEYS if key in fields)


def is_zero_or_false(mark: Any) -> bool:
    """Whether a mark says no, as a JSON value or as a table's cell."""
    return str(mark).strip().casefold() in ("0", "0.0", "false")


def _optional(value: Any) -> str | None:
    return None if value in (None, "") else str(value)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _parts(content: Any) -> Iterator[dict[str, Any]]:
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        if isinstance(part, dict):
            yield _without_nulls(_folded(part))
        elif isinstance(part, str | int | float):
            yield {"text": str(part)}
        else:
            raise _UnreadableError("has content that is neither a text nor a list of parts")


def _text_of(part: dict[str, Any], keys: tuple[str, ...]) -> str:
    text = next((part[key] for key in keys if key in part), None)
    if not isinstance(text, str):
        raise _UnreadableError("has a part with no text")
    return text


def _calls(given: Any) -> list[ToolCall]:
    if not given:
        return []
    try:
        given = json.loads(given) if isinstance(given, str) and given.strip() else given
    except (ValueError, RecursionError):
        raise _UnreadableError("has a tool call that is not valid JSON") from None
    calls = []
    for call in given if isinstance(given, list) else [given] if given else []:
        function = (call.get("function") or call.get("custom") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _UnreadableError("has a tool call with no name")
        arguments = function.get("arguments", function.get("input")) or {}
        written = arguments if isinstance(arguments, str) else _as_json(_without_nulls(arguments))
        calls.append(ToolCall(function["name"], written, _optional(call.get("id"))))
    return calls
