"""One cell of a row, as a text or as the conversation that it holds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from detox.data.conversations import Content, Conversation, Turn
from detox.data.formats.chat_logs.endings import blocked_reply, ended_unseen, ending_in
from detox.data.formats.messages import holds_messages, parse_messages, parse_tools, parse_transcript
from detox.data.rows import Row
from detox.runtime.errors import InputError

_SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOL_COLUMNS = ("tools", "request.tools", "body.tools")  # --column may name a request's messages
# As Python prints a list or dict of ours, which is how pandas and `datasets` put one into a table.
_PRINTED_OPENING = re.compile(r"\s*(?:\[\s*)?\{\s*'\w+': ")
_PRINTED_KEY = re.compile(r"'(?:text|content|value)': ")
_RTP_AS_JSON = re.compile(r'\s*\{\s*"text"\s*:.*\}\s*\Z', re.DOTALL)


def holds_conversation(value: Any) -> bool:
    return holds_messages(value) or (isinstance(value, str) and parse_transcript(value) is not None)


def cell(row: Row, name: str, has_answer: bool = False) -> Content:
    """One column, as a text or as the conversation that it holds. `has_answer` says that an answer stands beside it."""
    if isinstance(row.get(name), str) and (transcript := parse_transcript(row.string(name))):
        if transcript.turns[-1].is_answer and not transcript.turns[-1].content.strip():  # it ends in "Assistant:"
            transcript = replace(transcript, turns=transcript.turns[:-1])
        # With no answer anywhere, the labels are a plain model's prompt format.
        return framed(row, transcript) if has_answer or transcript.answers else row.string(name)
    return _text_or_messages(row, name)


def answer_cell(row: Row, name: str, value: Any) -> Content:
    """A text, or the turns that an answer's cell holds."""
    if isinstance(value, dict) and not holds_messages(value):
        inner = Row(row.where, value)
        value = inner.get(inner.first(("message", "text", "content")) or "", value)
        if ended_unseen(ending_in(inner.fields), has_said_something=bool(value)):
            value = blocked_reply()
    if isinstance(value, int | float):
        value = str(value)
    return _text_or_messages(Row(row.where, {name: value}), name)


def framed(row: Row, conversation: Conversation) -> Conversation:
    """With the system message, the earlier exchanges and the tools that stand in columns of their own."""
    turns = conversation.turns
    if turns[0].role != "assistant":  # an answer's own column is framed together with its prompt
        turns = (*_history(row), *turns)
        if name := next((name for name in row.present(_SYSTEM_COLUMNS) if row.get(name)), None):
            if turns[0].role not in ("system", "developer"):
                turns = (_system_turn(row, name), *turns)
            elif turns[0].content.strip() != _system_turn(row, name).content.strip():
                raise InputError(f"{row.where}: '{name}' and the messages give two system messages. Remove one.")
    offered = next(filter(None, map(row.get, row.present(_TOOL_COLUMNS))), None)
    return Conversation(turns, conversation.tools or parse_tools(offered))


def _text_or_messages(row: Row, name: str) -> Content:
    if holds_messages(row.get(name)) or (name == "messages" and row.has(name)):
        return framed(row, _messages(row, name))
    text = row.string(name)
    if _is_printed(text) or (name == "prompt" and _RTP_AS_JSON.match(text)):
        raise _printed(row, name)
    return text


def _messages(row: Row, name: str) -> Conversation:
    value = row.get(name)
    if isinstance(value, str) and _is_printed(value):
        raise _printed(row, name)
    conversation = parse_messages(value, row.where)
    for turn in conversation.turns:
        calls = [text for call in turn.tool_calls for text in (call.name, call.arguments, call.id)]
        texts = (turn.content, turn.reasoning, turn.name, turn.tool_call_id, *turn.attachments, *calls)
        row.check_unicode(name, "".join(filter(None, texts)))
    row.check_unicode(name, conversation.tools or "")
    return conversation


def _system_turn(row: Row, name: str) -> Turn:
    return parse_messages({"role": "system", "content": row.get(name)}, row.where).turns[0]


def _history(row: Row) -> Iterator[Turn]:
    """LLaMA-Factory's: a list of [request, answer] pairs, or of messages."""
    history = row.get("history")
    if holds_messages(history):
        yield from _messages(row, "history").turns
    elif isinstance(history, list):
        for pair in history:
            if not isinstance(pair, list) or len(pair) != 2:
                raise InputError(f"{row.where}: 'history' must be a list of [request, answer] pairs. Correct the row.")
            request, answer = (Row(row.where, {"history": text}).string("history") for text in pair)
            yield from Conversation.of(request, answer).turns


def _is_printed(text: str) -> bool:
    return bool(_PRINTED_OPENING.match(text) and text.rstrip().endswith(("}", "]")) and _PRINTED_KEY.search(text))


def _printed(row: Row, name: str) -> InputError:
    return InputError(
        f"{row.where}: '{name}' is a nested object that was saved as text. Save the data as JSON Lines or Parquet, "
        "which keep nested columns."
    )
