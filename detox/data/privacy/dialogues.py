"""Changing the texts of a conversation one by one, while it stays whole."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from detox.data.conversations import Conversation, Turn
from detox.data.privacy.secret_patterns import find_secrets

NamedChange = Callable[[str, str], str]  # is given a text, and its key if it is a value inside JSON


def with_named_texts(conversation: Conversation, change: NamedChange, skip_system: bool = False) -> Conversation:
    """`change` is given each message and each piece of reasoning, and each value inside the tools' JSON."""

    def changed(turn: Turn) -> Turn:
        if skip_system and turn.role in ("system", "developer"):
            return turn
        return replace(
            turn,
            content=_inside_json(turn.content, change) if turn.role == "tool" else change(turn.content, ""),
            reasoning=change(turn.reasoning, ""),
            tool_calls=tuple(replace(call, arguments=_inside_json(call.arguments, change)) for call in turn.tool_calls),
        )

    tools = conversation.tools and _inside_json(conversation.tools, change)
    return replace(conversation, turns=tuple(map(changed, conversation.turns)), tools=tools)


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
    """Most keys name a field, but a table may be keyed by addresses, names or secrets."""
    return "@" in key or " " in key or bool(find_secrets(key))


def _inside_json(text: str, change: NamedChange) -> str:
    """JSON stays valid, and stays as it was written if none of its values changes."""

    def changed(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            label = value["name"] if isinstance(value.get("name"), str) else "value"  # as a header or a setting has
            return {
                change(key, "") if _is_data(key) else key: changed(inner, label if key == "value" else key)
                for key, inner in value.items()
            }
        if isinstance(value, list):
            return [changed(inner, name) for inner in value]
        if isinstance(value, str):
            return change(value, name)
        is_long_number = isinstance(value, int) and abs(value) >= 100  # it may be a PIN or a phone number
        return new if is_long_number and (new := change(str(value), name)) != str(value) else value

    try:
        before = json.loads(text)
        after = changed(before, "")
    except (ValueError, RecursionError):
        return change(text, "")
    return text if after == before else json.dumps(after, ensure_ascii=False)
