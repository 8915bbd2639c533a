"""A logged request and its response, rewritten as the plain columns `messages` and `response`."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from detox.data.columns import ANSWER_COLUMNS, ANSWER_LIST_COLUMNS, LONGER_ANSWER_NAME, MESSAGE_COLUMNS, column_key
from detox.data.formats.chat_logs import anthropic, gemini, ollama, openai
from detox.data.formats.chat_logs.blocking import is_blocked_finish
from detox.data.formats.chat_logs.endings import Message, blocked_reply, finish_reason_in, is_withheld_ending
from detox.data.rows import Row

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
_RESPONSE_ID_COLUMNS = ("custom_id", "key", "responseId", "id")
_FAILURE_FLAGS = ("withheld", "blocked", "filtered")
_STATUS_COLUMNS = ("status", "status_code", "http_status")
_FAILED_STATUS = re.compile(r"[45]\d\d\b|error|fail|bad request|timeout|blocked|filtered", re.IGNORECASE)


def unwrap_log_row(row: Row) -> Row:
    """Return the row with any request under `messages`, and any response as the messages of its replies.

    A row that holds neither is returned itself.
    """
    new_columns: dict[str, Any] = {}
    for column, replies in _replies_by_column(row).items():
        new_columns[column] = replies[0] if len(replies) == 1 else replies
    dropped_columns = set()
    if request := _request_in(row):
        request_column, new_columns["messages"] = request
        dropped_columns.add(request_column)
    if not new_columns:
        messages = _messages_with_reasoning(row)
        if not messages:
            return row
        new_columns["messages"] = messages

    dropped_columns.update(new_columns)
    if row.get("object") == "response":
        dropped_columns |= {"prompt", "text", "user"}  # The Responses API has settings of these names.
    other_columns = {name: value for name, value in row.fields.items() if column_key(name) not in dropped_columns}
    return replace(row, fields=other_columns | new_columns)


def request_name(row: Row) -> str | None:
    """Name the request that a response answers, for a log that does not hold it, as a batch's output does not."""
    if not _replies_by_column(row):
        return None
    id_column = row.first_filled(_RESPONSE_ID_COLUMNS)
    if id_column:
        return str(row.get(id_column))
    file_and_line = row.where.rpartition("/")[2]
    return file_and_line


def _reasoning_columns(row: Row) -> dict[str, str]:
    thoughts = {}
    for column in row.columns_among(REASONING_KEYS):
        thought = row.get(column)
        if isinstance(thought, str) and thought:
            thoughts[column] = thought
    return thoughts


def _messages_with_reasoning(row: Row) -> list[Any] | None:
    """Return the row's messages, if the thoughts of their last answer stand in a column beside them."""
    match row.get("messages"):
        case [*earlier, {"role": "assistant"} as last]:
            thoughts = _reasoning_columns(row)
            if thoughts:
                missing_thoughts = {key: thought for key, thought in thoughts.items() if not last.get(key)}
                return [*earlier, last | missing_thoughts]
    return None


def _read_with_any(readers: Iterable[Callable[[Any], T | None]], value: Any) -> T | None:
    if isinstance(value, dict):
        for read in readers:
            if result := read(value):
                return result
    return None


def _request_in(row: Row) -> tuple[str, dict[str, Any]] | None:
    """Return the column that holds a request, and the request's messages and tools."""
    if row.get("messages"):
        return None
    for name in row.columns_among(_REQUEST_COLUMNS):
        if request := _read_with_any(REQUEST_READERS, row.get(name)):
            return name.partition(".")[0], request
    if _is_responses_request(row) and (request := openai.responses_request(row.fields)):
        return "input", request
    if isinstance(row.get("contents"), list | dict) and (request := gemini.contents_request(row.fields)):
        return "contents", request
    return None


def _is_responses_request(row: Row) -> bool:
    """Return whether the row is itself a request to the Responses API.

    A text under `input` may be Alpaca's. It is a request only with `instructions`, and with no other prompt.
    """
    if isinstance(row.get("input"), list):
        return True
    if not row.get("instructions"):
        return False
    return not any(isinstance(text, str) and text for text in map(row.get, _PLAIN_TEXT_COLUMNS))


def _replies_by_column(row: Row) -> dict[str, list[list[Message]]]:
    """Return, by column, the replies of a response. That may be one of the row's cells, or the row itself."""
    answer_columns = row.columns_among(ANSWER_COLUMNS)
    filled_columns = [name for name in answer_columns if row.get(name)]
    main_column = (filled_columns or answer_columns or ["response"])[0]
    has_one_reply = len(filled_columns) <= 1 and not row.first(ANSWER_LIST_COLUMNS)
    if has_one_reply and is_blocked_finish(finish_reason_in(row.fields)):
        return {main_column: [blocked_reply()]}

    replies_in_cells = {}
    for column in filled_columns:
        if replies := _replies_in_cell(row.get(column)):
            replies_in_cells[column] = replies
    if replies_in_cells:
        return replies_in_cells

    if replies := _read_with_any(RESPONSE_READERS, row.fields):
        if isinstance(row.get("output"), list):
            return {"output": replies}
        return {"reply" if filled_columns else "response": replies}
    reply = _flat_reply(row, main_column) if has_one_reply else None
    return {main_column: [reply]} if reply else {}


def _replies_in_cell(cell: Any) -> list[list[Message]] | None:
    if isinstance(cell, str) and (_RESPONSE_AS_JSON.match(cell) or _ERROR_AS_JSON.match(cell)):
        with suppress(ValueError):
            cell = json.loads(cell)
    body = openai.batch_body(cell)
    return _read_with_any(RESPONSE_READERS, body) or openai.failed_request(body) or openai.failed_request(cell)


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
    reason = finish_reason_in(row.fields)
    if details or (reason and not text):
        return [{"role": "assistant", "content": text, "finish_reason": reason, **details}]
    return None


def _has_failed(row: Row, column: str) -> bool:
    """Whether a row that has no answer in `column` has none elsewhere, and says why."""
    if not (_awaits_answer(row, column) and _reports_failure(row)):
        return False
    filled_columns = (column_key(name) for name, cell in row.fields.items() if cell)
    return not any(map(LONGER_ANSWER_NAME.fullmatch, filled_columns))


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
    reason = finish_reason_in(row.fields)
    if not reason and isinstance(metadata, dict):
        reason = finish_reason_in(metadata)
    return (
        bool(row.get("error"))
        or is_withheld_ending(reason, has_said_something=False)
        or any(str(row.get(name)).casefold() == "true" for name in row.columns_among(_FAILURE_FLAGS))
        or any(_FAILED_STATUS.match(str(row.get(name))) for name in row.columns_among(_STATUS_COLUMNS))
    )
