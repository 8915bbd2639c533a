"""Changing the texts of a conversation one by one, while it keeps its structure."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from detox.data.conversations import SYSTEM_ROLES, Conversation, Turn
from detox.data.privacy.secret_patterns import find_secrets

NamedChange = Callable[[str, str], str]  # It is given a text, and the text's key if that is a value inside JSON.


def with_named_texts(conversation: Conversation, change: NamedChange, skip_system: bool = False) -> Conversation:
    """Apply `change` to each message, each piece of reasoning, and each value inside the tools' JSON."""
    tools = conversation.tools
    if tools:
        tools = _change_json_text(tools, change)
    turns = []
    for turn in conversation.turns:
        is_skipped = skip_system and turn.role in SYSTEM_ROLES
        turns.append(turn if is_skipped else _change_turn(turn, change))
    return Conversation(tuple(turns), tools)


def with_texts(conversation: Conversation, change: Callable[[str], str]) -> Conversation:
    """Change every text but the system prompt, which is part of the product that is being tested."""
    return with_named_texts(conversation, lambda text, _: change(text), skip_system=True)


def texts_in(conversation: Conversation, skip_system: bool = False) -> list[tuple[str, str]]:
    """Return each text that `with_named_texts` would change, with its key."""
    texts: list[tuple[str, str]] = []

    def collect(text: str, name: str) -> str:
        texts.append((text, name))
        return text

    with_named_texts(conversation, collect, skip_system)
    return [(text, name) for text, name in texts if text.strip()]


def _is_data(key: str) -> bool:
    """Return whether a key is data. Most name a field, but a table may be keyed by addresses, names or secrets."""
    return "@" in key or " " in key or bool(find_secrets(key))


def _change_turn(turn: Turn, change: NamedChange) -> Turn:
    content = _change_json_text(turn.content, change) if turn.role == "tool" else change(turn.content, "")
    reasoning = change(turn.reasoning, "")
    calls = [replace(call, arguments=_change_json_text(call.arguments, change)) for call in turn.tool_calls]
    return replace(turn, content=content, reasoning=reasoning, tool_calls=tuple(calls))


def _change_json_text(text: str, change: NamedChange) -> str:
    """Change the values in a text of JSON. It stays valid, and stays as it was written if none of them changes."""
    try:
        value = json.loads(text)
        new_value = _change_json_value(value, "", change)
    except (ValueError, RecursionError):
        return change(text, "")
    return text if new_value == value else json.dumps(new_value, ensure_ascii=False)


def _change_json_value(value: Any, name: str, change: NamedChange) -> Any:
    if isinstance(value, dict):
        return _change_json_object(value, change)
    if isinstance(value, list):
        return [_change_json_value(item, name, change) for item in value]
    if isinstance(value, str):
        return change(value, name)
    if isinstance(value, int) and abs(value) >= 100:  # It may be a PIN or a phone number.
        new_text = change(str(value), name)
        if new_text != str(value):
            return new_text
    return value


def _change_json_object(fields: dict[str, Any], change: NamedChange) -> dict[str, Any]:
    new_fields = {}
    for key, value in fields.items():
        new_key = change(key, "") if _is_data(key) else key
        # A header or a setting is often written as {"name": "password", "value": ...}.
        name = fields["name"] if key == "value" and isinstance(fields.get("name"), str) else key
        new_fields[new_key] = _change_json_value(value, name, change)
    return new_fields
