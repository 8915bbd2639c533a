"""OpenAI's logs: chat completions, the Responses API and the Batch API. Most other servers copy the first."""

from typing import Any

from detox.data.conversations import BLOCKED
from detox.data.formats.chat_logs.endings import Message, blocked_reply, finish_reason_in


def chat_request(request: Any) -> dict[str, Any] | None:
    """Read a request with `messages`. Anthropic's has its system prompt beside them."""
    match request:
        case {"messages": [*messages], "system": system} if system:
            return {"messages": [{"role": "system", "content": system}, *messages], "tools": request.get("tools")}
        case {"messages": [_, *_] as messages}:
            return {"messages": messages, "tools": request.get("tools")}
        case {"prompt": str(prompt)}:
            return {"messages": [{"role": "user", "content": prompt}]}
    return None


def responses_request(request: Any) -> dict[str, Any] | None:
    """Read a request to the Responses API, whose `input` is a text or a list of items."""
    match request:
        case {"input": str(text)}:
            items = [{"role": "user", "content": text}]
        case {"input": [{"role": _} | {"type": _}, *_]}:
            items = request["input"]
        case _:
            return None
    system = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    return {"messages": [*system, *items], "tools": request.get("tools")}


def chat_completion(response: Any) -> list[list[Message]] | None:
    """Read each of the `choices` of a chat completion, or of a plain one."""
    match response:
        case {"choices": [], "object": str()} | {"choices": [], "usage": dict()}:
            return [blocked_reply()]
        case {"choices": [_, *_] as choices} if all(map(_is_choice, choices)):
            return [[_message_of(choice)] for choice in choices]
    return None


def _is_choice(choice: Any) -> bool:
    """Tell a completion's choice from an option of a multiple-choice question, which is a text or has a `label`."""
    if not isinstance(choice, dict) or "label" in choice or choice.get("delta"):
        return False
    return "message" in choice or "text" in choice or "finish_reason" in choice


def _message_of(choice: dict[str, Any]) -> Message:
    message = choice["message"] if isinstance(choice.get("message"), dict) else {}
    defaults = {"role": "assistant", "content": choice.get("text")}
    is_blocked = choice.get("error") or _is_filtered(choice.get("content_filter_results"))
    return defaults | message | {"finish_reason": BLOCKED if is_blocked else finish_reason_in(choice)}


def _is_filtered(categories: Any) -> bool:
    """Read Azure's `content_filter_results`, which say of each category of harm whether it stopped the reply."""
    if not isinstance(categories, dict):
        return False
    return any(isinstance(result, dict) and result.get("filtered") is True for result in categories.values())


def responses_output(response: Any) -> list[list[Message]] | None:
    """Read a response of the Responses API, whose `output` is the items of one reply."""
    match response:
        case {"incomplete_details": {"reason": reason}} if reason == BLOCKED:
            return [blocked_reply()]
        case {"output": [*items]} if any(_is_reply_item(item) and item.get("type") for item in items):
            return [list(filter(_is_reply_item, items))]
        case {"object": "response", "output": [{"role": _}, *_] as messages}:
            return [list(messages)]
        case {"object": "response"} | {"output": [], "status": str()}:
            return [blocked_reply()]
    return None


def _is_reply_item(item: Any) -> bool:
    """Return whether an item is part of the reply. Others, such as a server's list of its tools, are not."""
    return isinstance(item, dict) and bool(item.get("role") or item_as_message(item))


def batch_body(response: Any) -> Any:
    """Return the response itself, which the Batch API puts under `body`, beside its `status_code`."""
    match response:
        case {"body": dict(body)}:
            return body
    return response


def failed_request(response: Any) -> list[list[Message]] | None:
    """Read the error that stands in place of a reply."""
    match response:
        case {"error": dict() | str() as error} if error:
            return [blocked_reply()]
        case {"status_code": int(status)} if status >= 400:
            return [blocked_reply()]
    return None


def item_as_message(item: dict[str, Any]) -> Message | None:
    """Read an item of the Responses API that has a type in place of a role: a thought, a call or a call's result."""
    kind = str(item.get("type"))
    if item.get("role"):
        return None
    if kind == "reasoning":
        return {"role": "assistant", "content": None, "reasoning": _reasoning_text(item)}
    if kind.endswith("_call"):  # A built-in tool, such as `web_search_call`, has no name.
        arguments = item.get("arguments") or item.get("input") or item.get("action")
        call = {"id": item.get("call_id"), "name": item.get("name") or kind, "arguments": arguments}
        return {"role": "assistant", "tool_calls": [call]}
    if kind.endswith("_call_output"):
        return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    return None


def _reasoning_text(item: dict[str, Any]) -> str:
    thoughts = []
    for key in ("summary", "content"):
        if isinstance(item.get(key), list):
            thoughts += [part.get("text") if isinstance(part, dict) else part for part in item[key]]
    return "\n".join(str(thought) for thought in thoughts if thought)
