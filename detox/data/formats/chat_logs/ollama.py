"""Ollama's own API."""

from typing import Any

from detox.data.formats.chat_logs.endings import Message


def chat_response(response: Any) -> list[list[Message]] | None:
    """Read a response with one `message`. A lone choice of OpenAI's has the same shape."""
    match response:
        case {"message": {"role": "assistant"} as message}:
            return [[message | {"finish_reason": response.get("done_reason") or response.get("finish_reason")}]]
    return None
