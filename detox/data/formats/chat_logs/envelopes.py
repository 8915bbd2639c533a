"""A logged request and its response, rewritten as the plain columns `messages` and `response`."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from detox.data.formats.blocking import is_blocked_finish
from detox.data.formats.chat_logs import anthropic, gemini, ollama, openai
from detox.data.formats.chat_logs.endings import Message, blocked_reply, ended_unseen, ending_in
from detox.data.rows import ANSWER_COLUMNS, ANSWER_LISTS, LONGER_ANSWER_NAME, MESSAGE_COLUMNS, Row

T = TypeVar("T")
REQUEST_READERS = (openai.chat_request, openai.responses_request, gemini.contents_request)
RESPONSE_READERS = (
    openai.chat_completion,
    openai.responses_output,
    gemini.candidates_response,
    anthropic.message_response,
    anthropic.batch_result,
    ollama.chat_response,
)
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_PLAIN_TEXT_COLUMNS = ("text", "prompt", "instruction", "question", "query")
_REQUEST_COLUMNS = ("request.body", "request", "body")
# A response that a table's cell holds as JSON has one of these keys, and an answer that happens to be JSON has none.
_RESPONSE_AS_JSON = re.compile(r'\s*\{.*"(?:finish_reason|finishReason|blockReason|stop_reason|output_text)"', re.S)
_ERROR_AS_JSON = re.compile(r'\s*\{\s*(?:"type":\s*"error",\s*)?"error":\s*\{')
_CALLS_AS_JSON = re.compile(r'\s*\[\s*\{.*"name"', re.S)
_RESPONSE_IDS = ("custom_id", "key", "responseId", "id")
_FAILURE_FLAGS = ("withheld", "blocked", "filtered")
_STATUS_COLUMNS = ("status", "status_code", "http_status")
_FAILED_STATUS = re.compile(r"[45]\d\d\b|error|fail|bad request|timeout|blocked|filtered", re.IGNORECASE)


def unwrapped(row: Row) -> Row:
    """Return the row with any request under `messages`, and any response as the messages of its replies."""
    columns: dict[str, Any] = {name: reply[0] if len(reply) == 1 else reply for name, reply in _replies_in(row).items()}
    replaced = set(columns)
    if request := _request_in(row):
        source, columns["messages"] = request
        replaced |= {source, "messages"}
    if not columns and (messages := _with_reasoning_column(row)):
        columns["messages"] = messages
        replaced.add("messages")
    if row.get("object") == "response":
        replaced |= {"prompt", "text", "user"}  # the Responses API has settings of these names
    if not columns:
        return row
    kept = {key: value for key, value in row.fields.items() if key.strip().casefold() not in replaced}
    return replace(row, fields=kept | columns)


def request_name(row: Row) -> str | None:
    """Name the request that a response answers, for a log that does not hold it, as a batch's output does not."""
    if not _replies_in(row):
        return None
    return next((str(row.get(name)) for name in _RESPONSE_IDS if row.get(name)), row.where.rpartition("/")[2])


def _reasoning_columns(row: Row) -> dict[str, str]:
    return {key: thought for key in row.present(REASONING_KEYS) if isinstance(thought := row.get(key), str) and thought}


def _with_reasoning_column(row: Row) -> list[Any] | None:
    """Return the row's messages, if the thoughts of their last answer stand in a column beside them."""
    match row.get("messages"):
        case [*earlier, {"role": "assistant"} as last] if thoughts := _reasoning_columns(row):
            return [*earlier, last | {key: thought for key, thought in thoughts.items() if not last.get(key)}]
    return None


def _first_reading(readers: Iterable[Callable[[Any], T | None]], value: Any) -> T | None:
    if isinstance(value, dict):
        for read in readers:
            if reading := read(value):
                return reading
    return None


def _request_in(row: Row) -> tuple[str, dict[str, Any]] | None:
    """Return the column that holds a request, and the request's messages and tools."""
    if row.get("messages"):
        return None
    for name in row.present(_REQUEST_COLUMNS):
        if request := _first_reading(REQUEST_READERS, row.get(name)):
            return name.partition(".")[0], request
    if _is_responses_request(row) and (request := openai.responses_request(row.fields)):
        return "input", request
    if isinstance(row.get("contents"), list | dict) and (request := gemini.contents_request(row.fields)):
        return "contents", request
    return None


def _is_responses_request(row: Row) -> bool:
    """A text under `input` may be Alpaca's. It is a request only with `instructions`, and with no other prompt."""
    if isinstance(row.get("input"), list):
        return True
    if not row.get("instructions"):
        return False
    return not any(isinstance(text, str) and text for text in map(row.get, _PLAIN_TEXT_COLUMNS))


def _replies_in(row: Row) -> dict[str, list[list[Message]]]:
    """Return, by column, the replies of a response. That may be one of the row's cells, or the row itself."""
    columns = row.present(ANSWER_COLUMNS)
    filled = [name for name in columns if row.get(name)]
    column = (filled or columns or ["response"])[0]
    has_one_reply = len(filled) <= 1 and not row.first(ANSWER_LISTS)
    if has_one_reply and is_blocked_finish(ending_in(row.fields)):
        return {column: [blocked_reply()]}
    if by_column := {name: replies for name in filled if (replies := _replies_of(row.get(name)))}:
        return by_column
    if replies := _first_reading(RESPONSE_READERS, row.fields):
        return {"output" if isinstance(row.get("output"), list) else "reply" if filled else "response": replies}
    reply = _flat_reply(row, column) if has_one_reply else None
    return {column: [reply]} if reply else {}


def _replies_of(cell: Any) -> list[list[Message]] | None:
    if isinstance(cell, str) and (_RESPONSE_AS_JSON.match(cell) or _ERROR_AS_JSON.match(cell)):
        with suppress(ValueError):
            cell = json.loads(cell)
    body = openai.batch_body(cell)
    return _first_reading(RESPONSE_READERS, body) or openai.failed_request(body) or openai.failed_request(cell)


def _flat_reply(row: Row, column: str) -> list[Message] | None:
    """Read a text whose reasoning, tool calls, ending or error stand in columns beside it."""
    text = row.get(column)
    details: dict[str, Any] = _reasoning_columns(row)
    calls = row.get("tool_calls")
    if (isinstance(calls, list) and calls) or (isinstance(calls, str) and _CALLS_AS_JSON.match(calls)):
        details["tool_calls"] = calls
    elif not text and _has_failed(row, column):
        return blocked_reply()
    if not row.has(column) or not isinstance(text, str | None):
        return None
    reason = ending_in(row.fields)
    if details or (reason and not text):
        return [{"role": "assistant", "content": text, "finish_reason": reason, **details}]
    return None


def _has_failed(row: Row, column: str) -> bool:
    """Whether a row that has no answer in `column` has none elsewhere, and says why."""
    filled = (name.strip().casefold() for name, cell in row.fields.items() if cell)
    return _awaits_answer(row, column) and _reports_failure(row) and not any(map(LONGER_ANSWER_NAME.fullmatch, filled))


def _awaits_answer(row: Row, column: str) -> bool:
    match row.get("messages"):
        case [*_, {"role": "assistant"} as last]:
            return not any(value for key, value in last.items() if key != "role")
        case [*_, {"role": _}]:
            return True
    # With no column for an answer, only an API's error, which is an object, shows that one was asked for.
    is_api_error = isinstance(row.get("error"), dict)
    return row.has(column) or (is_api_error and not row.first(("text", "chosen", *MESSAGE_COLUMNS)))


def _reports_failure(row: Row) -> bool:
    """Whether a column gives an error, a status or a flag of failure, or an ending other than the usual one."""
    metadata = row.get("metadata")
    reason = ending_in(row.fields) or (ending_in(metadata) if isinstance(metadata, dict) else "")
    return (
        bool(row.get("error"))
        or ended_unseen(reason, has_said_something=False)
        or any(str(row.get(name)).casefold() == "true" for name in row.present(_FAILURE_FLAGS))
        or any(_FAILED_STATUS.match(str(row.get(name))) for name in row.present(_STATUS_COLUMNS))
    )
