"""Anthropic's Messages API, and the results of its batches."""

from typing import Any

from detox.data.formats.chat_logs.endings import Message, blocked_reply


def message_response(response: Any) -> list[list[Message]] | None:
    """Read a response, which is itself the assistant's message."""
    match response:
        case {"type": "message", "role": "assistant", "content": list()}:
            return [[response]]
    return None


def batch_result(response: Any) -> list[list[Message]] | None:
    match response:
        case {"result": {"type": "succeeded", "message": dict(message)}}:
            return [[message]]
        case {"result": {"type": "errored" | "canceled" | "expired"}}:
            return [blocked_reply()]
    return None
