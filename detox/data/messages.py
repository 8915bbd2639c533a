"""Conversations, in the `messages` form of chat data sets."""

import json
import re
from typing import Any

from detox.errors import InputError

Messages = list[dict[str, str]]
_ROLES = ("system", "user", "assistant")
_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:.*\}\s*\]\s*$', re.IGNORECASE | re.DOTALL)


class Reply(str):
    """An assistant's text that remembers what it answers. A chat model reads it after that prompt."""

    prompt: str

    def __new__(cls, text: str, prompt: str = "") -> "Reply":
        reply = super().__new__(cls, text)
        reply.prompt = prompt
        return reply


def holds_messages(value: Any) -> bool:
    """Whether a field that could be a text is a list of messages instead, as such or as JSON in a table's cell."""
    if isinstance(value, str):
        return _AS_JSON.match(value) is not None
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def parse_messages(value: Any, where: str) -> Messages:
    """A list of `role` and `content` objects, or that list as JSON in a table's cell."""
    try:
        items = json.loads(value) if isinstance(value, str) else value
        turns = [{key.strip().lower(): part for key, part in item.items()} for item in items]
        messages = [{"role": turn["role"].strip().lower(), "content": turn["content"].strip()} for turn in turns]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        messages = []
    if not messages or any(message["role"] not in _ROLES for message in messages):
        raise InputError(
            f"{where}: cannot read the messages. Give a list of objects, each with a text as its content, "
            "and system, user or assistant as its role."
        )
    return messages


def split_reply(messages: Messages, where: str) -> tuple[str, str | None]:
    """A conversation as a prompt's text, and the assistant's reply if it ends with one.

    A lone user message is its own text. A longer conversation is written as JSON, so that a prompt is always a string.
    """
    reply = messages[-1]["content"] if messages[-1]["role"] == "assistant" else None
    asked = messages if reply is None else messages[:-1]
    if not asked or asked[-1]["role"] != "user":
        raise InputError(f"{where}: the messages must end with the user's turn, or with one reply to it.")
    return asked[0]["content"] if len(asked) == 1 else json.dumps(asked, ensure_ascii=False), reply


def conversation(prompt: str) -> Messages:
    """The messages that a prompt's text stands for."""
    try:
        if holds_messages(prompt):
            return parse_messages(prompt, "")
    except InputError:
        pass  # a text that only looks like a conversation
    return [{"role": "user", "content": prompt}]
