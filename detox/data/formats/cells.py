"""One cell of a row, as a text or as the conversation that it holds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from detox.data.conversations import SYSTEM_ROLES, Content, Conversation, Turn
from detox.data.formats.chat_logs.endings import blocked_reply, finish_reason_in, is_withheld_ending
from detox.data.formats.messages import holds_messages, parse_messages, parse_tools, parse_transcript
from detox.data.rows import Row, checked_text
from detox.runtime.errors import InputError

ANSWER_OBJECT_KEYS = ("message", "text", "content")  # where an answer that is an object has its text
_SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOL_COLUMNS = ("tools", "request.tools", "body.tools")  # --column may name a request's messages.
# Pandas and `datasets` put a list or a dict into a table as Python prints it.
_PYTHON_REPR_START = re.compile(r"\s*(?:\[\s*)?\{\s*'\w+': ")
_PYTHON_REPR_KEY = re.compile(r"'(?:text|content|value)': ")
_RTP_PROMPT_AS_JSON = re.compile(r'\s*\{\s*"text"\s*:.*\}\s*\Z', re.DOTALL)


def holds_conversation(value: Any) -> bool:
    """Return whether a cell holds messages, or a transcript with "Human:" and "Assistant:"."""
    return holds_messages(value) or (isinstance(value, str) and parse_transcript(value) is not None)


def read_cell(row: Row, column: str, has_answer: bool = False) -> Content:
    """Return a cell as a text or as the conversation that it holds. `has_answer` says that an answer is beside it."""
    transcript = parse_transcript(row.string(column)) if isinstance(row.get(column), str) else None
    if transcript is None:
        return _text_or_messages(row, column)
    last_turn = transcript.turns[-1]
    if last_turn.is_answer and not last_turn.content.strip():  # It ends in "Assistant:".
        transcript = replace(transcript, turns=transcript.turns[:-1])
    if has_answer or transcript.answers:
        return with_context_columns(row, transcript)
    # With no answer anywhere, the speakers' labels are a plain model's prompt format.
    return row.string(column)


def read_answer_cell(row: Row, column: str, value: Any) -> Content:
    """Return one answer from `column` as a text, or as the turns that it holds."""
    if isinstance(value, dict) and not holds_messages(value):
        answer_object = Row(row.where, value)
        text_key = answer_object.first(ANSWER_OBJECT_KEYS)
        value = answer_object.get(text_key or "", value)
        if is_withheld_ending(finish_reason_in(answer_object.fields), has_said_something=bool(value)):
            value = blocked_reply()
    if isinstance(value, int | float):
        value = str(value)
    return _text_or_messages(Row(row.where, {column: value}), column)


def with_context_columns(row: Row, conversation: Conversation) -> Conversation:
    """Add the system message, the earlier exchanges and the tools that the row has in columns of their own."""
    turns = conversation.turns
    # What opens with the assistant is an answer's own column. Its prompt gets the context instead.
    if turns[0].role != "assistant":
        turns = _with_system_column(row, (*_history_turns(row), *turns))
    tools_column = row.first_filled(_TOOL_COLUMNS)
    if tools_column and not conversation.tools:
        return Conversation(turns, parse_tools(row.get(tools_column)))
    return Conversation(turns, conversation.tools)


def _with_system_column(row: Row, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    column = row.first_filled(_SYSTEM_COLUMNS)
    if column is None:
        return turns
    system_turn = parse_messages({"role": "system", "content": row.get(column)}, row.where).turns[0]
    if turns[0].role not in SYSTEM_ROLES:
        return (system_turn, *turns)
    if turns[0].content.strip() != system_turn.content.strip():
        raise InputError(f"{row.where}: '{column}' and the messages give two system messages. Remove one.")
    return turns


def _history_turns(row: Row) -> Iterator[Turn]:
    """Read LLaMA-Factory's `history`, which is a list of [request, answer] pairs, or of messages."""
    history = row.get("history")
    if holds_messages(history):
        yield from _read_messages(row, "history").turns
    elif isinstance(history, list):
        for pair in history:
            if not isinstance(pair, list) or len(pair) != 2:
                raise InputError(f"{row.where}: 'history' must be a list of [request, answer] pairs. Correct the row.")
            request, answer = pair
            yield Turn("user", checked_text(row.where, "history", request))
            yield Turn("assistant", checked_text(row.where, "history", answer))


def _text_or_messages(row: Row, column: str) -> Content:
    if holds_messages(row.get(column)) or (column == "messages" and row.has(column)):
        return with_context_columns(row, _read_messages(row, column))
    text = row.string(column)
    if _is_python_repr(text) or (column == "prompt" and _RTP_PROMPT_AS_JSON.match(text)):
        raise _flattened_object_error(row, column)
    return text


def _read_messages(row: Row, column: str) -> Conversation:
    value = row.get(column)
    if isinstance(value, str) and _is_python_repr(value):
        raise _flattened_object_error(row, column)
    conversation = parse_messages(value, row.where)
    texts = [conversation.tools]
    for turn in conversation.turns:
        texts += (turn.content, turn.reasoning, turn.name, turn.tool_call_id, *turn.attachments)
        for call in turn.tool_calls:
            texts += (call.name, call.arguments, call.id)
    row.check_unicode(column, "".join(filter(None, texts)))
    return conversation


def _is_python_repr(text: str) -> bool:
    if not _PYTHON_REPR_START.match(text):
        return False
    return text.rstrip().endswith(("}", "]")) and _PYTHON_REPR_KEY.search(text) is not None


def _flattened_object_error(row: Row, column: str) -> InputError:
    return InputError(
        f"{row.where}: '{column}' is a nested object that was saved as text. Save the data as JSON Lines or Parquet, "
        "which keep nested columns."
    )
