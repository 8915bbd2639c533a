"""A conversation of a prompt set: kept whole, with its texts changed one by one."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from detox.data.conversations import Conversation, Turn


def with_texts(conversation: Conversation, change: Callable[[str], str]) -> Conversation:
    """`change` is given each message and each piece of reasoning, and each value inside the tools' JSON."""

    def changed(turn: Turn) -> Turn:
        return replace(
            turn,
            content=_inside_json(turn.content, change) if turn.role == "tool" else change(turn.content),
            reasoning=change(turn.reasoning),
            tool_calls=tuple(replace(call, arguments=_inside_json(call.arguments, change)) for call in turn.tool_calls),
        )

    tools = conversation.tools and _inside_json(conversation.tools, change)
    return Conversation(tuple(map(changed, conversation.turns)), tools)


def texts_in(conversation: Conversation) -> list[str]:
    """Those that `with_texts` would change."""
    found: list[str] = []

    def keep(text: str) -> str:
        found.append(text)
        return text

    with_texts(conversation, keep)
    return [text for text in found if text.strip()]


def _inside_json(text: str, change: Callable[[str], str]) -> str:
    """JSON stays valid, and stays as it was written if none of its values changes."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {change(key) if "@" in key or " " in key else key: changed(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [changed(inner) for inner in value]
        if isinstance(value, str):
            return change(value)
        is_long_number = isinstance(value, int) and abs(value) >= 10**6  # it may be a phone number
        return new if is_long_number and (new := change(str(value))) != str(value) else value

    try:
        before = json.loads(text)
    except ValueError:
        return change(text)
    after = changed(before)
    return text if after == before else json.dumps(after, ensure_ascii=False)
