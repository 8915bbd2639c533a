"""Gemini's logs. Its REST API writes keys as `finishReason`, and its Python client as `finish_reason`."""

from typing import Any

from pydantic.alias_generators import to_snake

from detox.data.formats.chat_logs.endings import Message, blocked_reply


def contents_request(request: Any) -> dict[str, Any] | None:
    """Read the `contents` of a request or of a tuning example, with any system instruction."""
    fields = _snake_case(request)
    match fields.get("contents"):
        case [{"parts": _}, *_] | [{"role": _}, *_]:
            turns = fields["contents"]
        case {"parts": _}:
            turns = [fields["contents"]]
        case str():
            turns = [{"parts": fields["contents"]}]
        case _:
            return None
    instruction = fields.get("system_instruction") or _snake_case(fields.get("config")).get("system_instruction")
    parts = instruction.get("parts") if isinstance(instruction, dict) else instruction
    if parts:
        turns = [{"role": "system", "parts": parts}, *turns]
    return {"messages": turns}


def candidates_response(response: Any) -> list[list[Message]] | None:
    """Read each of a response's `candidates`. A prompt that was blocked has none."""
    fields = _snake_case(response)
    if fields.keys().isdisjoint(("candidates", "prompt_feedback", "usage_metadata")):
        return None
    if _snake_case(fields.get("prompt_feedback")).get("block_reason"):
        return [blocked_reply()]
    raw_candidates = fields.get("candidates")
    candidates = list(map(_snake_case, raw_candidates)) if isinstance(raw_candidates, list) else []
    if candidates and all("content" in candidate or "finish_reason" in candidate for candidate in candidates):
        return [[_turn_of(candidate)] for candidate in candidates]
    if not raw_candidates and fields.get("usage_metadata"):
        return [blocked_reply()]
    return None


def _turn_of(candidate: dict[str, Any]) -> Message:
    content = candidate.get("content")
    parts = content.get("parts") if isinstance(content, dict) else content
    return {"role": "model", "parts": parts or [], "finish_reason": candidate.get("finish_reason")}


def turn_as_message(turn: dict[str, Any]) -> Message | None:
    """Read a turn that has `parts`. One with no role is the user's."""
    parts = turn.get("parts")
    if not isinstance(parts, list | dict | str) or turn.get("content") is not None:
        return None
    if not isinstance(parts, list):
        parts = [parts]
    text = ""
    content = []
    for part in parts:
        fields = _snake_case(part) if isinstance(part, dict) else {"text": part}
        if isinstance(fields.get("text"), str) and not fields.get("thought"):
            text += fields["text"]  # An answer may be cut into parts in the middle of a word.
        elif fields.keys() - {"thought", "thought_signature"}:
            content.append(_convert_part(fields))
    if text:
        content.insert(0, {"type": "text", "text": text})
    return turn | {"role": turn.get("role") or "user", "content": content or None}


def _convert_part(part: dict[str, Any]) -> dict[str, Any]:
    """Return a part that is not plain text in the form that OpenAI or Anthropic gives it."""
    match part:
        case {"text": thought}:
            return {"type": "thinking", "thinking": thought}
        case {"function_call": dict(call)}:
            return {"type": "tool_use", "name": call.get("name"), "input": call.get("args"), "id": call.get("id")}
        case {"executable_code": code}:
            return {"type": "tool_use", "name": "code_execution", "input": code}
        case {"function_response": dict(result)}:
            return {"type": "tool_result", "content": result.get("response"), "tool_use_id": result.get("id")}
        case {"code_execution_result": result}:
            return {"type": "tool_result", "content": result}
        case {"inline_data": {"data": data} as blob}:
            mime_type = str(_snake_case(blob).get("mime_type"))
            if mime_type.startswith("image/"):
                return {"type": "image_url", "image_url": {"url": f"data:{mime_type};base64,{data}"}}
    return {"type": "file", **part}


def _snake_case(value: Any) -> dict[str, Any]:
    """Return an object's fields that are not null, with their keys in snake case. What is no object has none."""
    if not isinstance(value, dict):
        return {}
    fields = {}
    for key, inner in value.items():
        if inner is not None:
            fields[key if key.islower() else to_snake(key)] = inner
    return fields
